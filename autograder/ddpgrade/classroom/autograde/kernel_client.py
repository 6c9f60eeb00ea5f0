"""The grader's end of a grading kernel: run cells in it, and collect their output.

jupyter_client carries the messages. Its own waiting loops aren't used, since they can't check the
limits while they wait, and end at the first garbled message.
"""

import contextlib
import queue
import time
from collections.abc import Iterator
from typing import Any

import zmq
from jupyter_client import BlockingKernelClient

from ddpgrade.classroom.autograde.grading_kernel import PORTS
from ddpgrade.classroom.autograde.outputs import Outputs
from ddpgrade.classroom.autograde.sandbox import MB
from ddpgrade.classroom.autograde.sandboxed_process import KernelLost, SandboxedProcess
from ddpgrade.classroom.course import NotGraded

_LARGEST_MESSAGE = 16 * MB  # ZeroMQ drops a larger one unread
_QUEUED_MESSAGES = 16
_GRACE = 10  # seconds for an interrupt to work, or for a finished cell's output to arrive


@contextlib.contextmanager
def connected(process: SandboxedProcess) -> Iterator["KernelClient"]:
    """A client of the kernel that `process` is starting."""
    context: zmq.Context[Any] = zmq.Context()
    try:
        try:
            client = KernelClient(process, context)
        except KernelLost as lost:
            raise NotGraded(f"the kernel did not start ({process.last_words() or lost})") from None
        yield client
    finally:
        context.destroy(linger=0)


class KernelClient:
    """Talks to the kernel in `process`. It is connected as soon as it is made."""

    def __init__(self, process: SandboxedProcess, context: "zmq.Context[Any]") -> None:
        self.process = process
        self._connect(context)

    def run(
        self, code: str, timeout: float, outputs: Outputs, *, secret: bool = False, **request: Any
    ) -> dict[str, Any]:
        """The kernel's reply. It holds `timed_out` if the cell had to be interrupted."""
        options = {"allow_stdin": False, "stop_on_error": False, "store_history": not secret}
        sent = self._send(
            self.client.shell_channel,
            "execute_request",
            request,
            code=code,
            silent=False,
            **options,
        )
        reply, idle, interrupted = None, False, False
        patience = time.monotonic() + timeout
        while reply is None or not idle:
            for kind, content in self._receive(sent, idle):
                if kind == "execute_reply":
                    reply, patience = content, time.monotonic() + _GRACE
                elif kind == "status":
                    idle = content.get("execution_state") == "idle"
                else:
                    outputs.add(kind, content)
            if time.monotonic() > patience:
                if reply is not None:
                    break
                if interrupted:
                    raise KernelLost(f"ran for more than {timeout:g} s and ignored an interrupt")
                self._send(self.client.control_channel, "interrupt_request", {})
                interrupted, patience = True, time.monotonic() + _GRACE
        return reply | {"timed_out": interrupted}

    def _connect(self, context: "zmq.Context[Any]") -> None:
        inbox = self.process.inbox
        while not (inbox / f"k-{PORTS['hb_port']}").exists():  # the last to be bound
            time.sleep(0.02)
            self.process.watch()
        context.setsockopt(zmq.MAXMSGSIZE, _LARGEST_MESSAGE)
        context.setsockopt(zmq.RCVHWM, _QUEUED_MESSAGES)
        client = self.client = BlockingKernelClient(context=context)
        connection: Any = {"transport": "ipc", "ip": str(inbox / "k"), "key": b"", **PORTS}
        client.load_connection_info(connection)
        client.start_channels(stdin=False, hb=False)
        self._send(client.control_channel, "kernel_info_request", {})
        # A subscription takes effect unannounced, so ask until something is heard on it.
        heard: list[str] = []
        while "status" not in heard or not client.control_channel.msg_ready():
            sent, heard = client.kernel_info(), []
            while "kernel_info_reply" not in heard:
                heard += [kind for kind, _ in self._receive(sent, "status" in heard)]

    def _send(self, channel: Any, kind: str, metadata: dict[str, Any], **content: Any) -> str:
        message = self.client.session.msg(kind, content, metadata=metadata)
        channel.send(message)
        return message["header"]["msg_id"]

    def _receive(self, request: str, idle: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """The next answers to a request. It waits for output or, once `idle`, for the reply."""
        self.process.watch()
        channels: list[Any] = [self.client.iopub_channel, self.client.shell_channel]
        for channel, seconds in zip(channels, (0, 0.1) if idle else (0.1, 0), strict=True):
            try:
                message = channel.get_msg(timeout=seconds)
            except queue.Empty:
                continue
            except (ValueError, TypeError):
                continue  # a process that the student forked has garbled the message
            if message["parent_header"].get("msg_id") == request:
                yield message["msg_type"], message["content"]
