"""One kernel in its sandbox: start it, run cells in it, and hold it to its limits.

jupyter_client carries the messages. Its own waiting loops aren't used, since they can't check the
limits while they wait, and end at the first garbled message.
"""

import contextlib
import os
import queue
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import zmq
from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from ddpgrade.classroom.autograde.outputs import Outputs
from ddpgrade.classroom.autograde.sandbox import INBOX, MB, SCRATCH, Sandbox
from ddpgrade.classroom.course import NotGraded
from ddplab.launcher.processes import kill_tree

# Each is the last part of a socket file's name.
_PORTS: dict[str, Any] = dict(shell_port=1, iopub_port=2, control_port=3, stdin_port=4, hb_port=5)
_LARGEST_MESSAGE = 16 * MB  # ZeroMQ drops a larger one unread
_QUEUED_MESSAGES = 16
_WATCH_EVERY = 0.25
_GRACE = 10  # seconds for an interrupt to work, or for a finished cell's output to arrive
_THREADS_A_PROCESS = 32


class KernelLost(Exception):
    """A cell ended the kernel, or made us end it. The text says how, as in "ended the kernel"."""


class SandboxedKernel:
    """A grading kernel's process, and the client that talks to it."""

    def __init__(self, sandbox: Sandbox, deadline: float, stop: threading.Event) -> None:
        self.sandbox, self.deadline, self.stop = sandbox, deadline, stop
        self.key = secrets.token_hex(32).encode()
        self.watched = 0.0

    @contextlib.contextmanager
    def started(self, files: Mapping[Path, Path], private: Sequence[Path]) -> Iterator[None]:
        """Its working folder holds a copy of `files`, which are given by their names there."""
        with (
            tempfile.TemporaryDirectory(prefix="ddpgrade-", ignore_cleanup_errors=True) as name,
            tempfile.TemporaryFile() as log,
            zmq.Context() as context,
        ):
            inbox = Path(name, "in")
            (inbox / "files").mkdir(parents=True)
            for relative, source in files.items():
                (inbox / "files" / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, inbox / "files" / relative)
            self._spawn(inbox, private, log)
            try:
                try:
                    self._connect(context, inbox)
                except KernelLost as lost:
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise NotGraded(f"the kernel did not start ({said or lost})") from None
                # Connected sockets need no files, and without this folder the kernel can
                # write nowhere outside its sandbox.
                shutil.rmtree(name if self.sandbox.enabled else inbox)
                yield
            finally:
                self._kill()
                context.destroy(linger=0)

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

    def _spawn(self, inbox: Path, private: Sequence[Path], log: Any) -> None:
        sandbox, isolated = self.sandbox, self.sandbox.enabled
        seen = INBOX if isolated else inbox
        write_connection_file(
            str(inbox / "kernel.json"),
            ip=str(seen / "k"),
            transport="ipc",
            key=self.key,
            **_PORTS,
        )
        # Outside a namespace of its own, a limit on tasks would count the instructor's too.
        tasks = sandbox.processes * _THREADS_A_PROCESS * isolated
        arguments = [
            *(sys.executable, "-P", Path(__file__).with_name("grading_kernel.py")),
            *(seen / "kernel.json", seen / "files", SCRATCH if isolated else inbox.parent / "work"),
            *(sandbox.memory_mb * MB, sandbox.disk_mb * MB, tasks),
        ]
        command = list(map(str, arguments))
        environment = sandbox.environment(Path("/tmp") if isolated else inbox.parent)
        if isolated:
            command = sandbox.wrap(command, inbox, private)
        else:
            environment["JPY_PARENT_PID"] = str(os.getpid())  # it exits if we are killed
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            cwd="/",
            env=environment,
            start_new_session=True,
        )

    def _connect(self, context: "zmq.Context[Any]", inbox: Path) -> None:
        while not (inbox / f"k-{_PORTS['hb_port']}").exists():  # the last to be bound
            time.sleep(0.02)
            self._watch()
        context.setsockopt(zmq.MAXMSGSIZE, _LARGEST_MESSAGE)
        context.setsockopt(zmq.RCVHWM, _QUEUED_MESSAGES)
        client = self.client = BlockingKernelClient(context=context)
        connection: Any = {"transport": "ipc", "ip": str(inbox / "k"), "key": self.key, **_PORTS}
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
        self._watch()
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

    def _watch(self) -> None:
        """Raise if the kernel has ended or passed a limit."""
        if time.monotonic() < self.watched + _WATCH_EVERY:
            return
        self.watched = time.monotonic()
        if self.stop.is_set():
            raise NotGraded("grading was stopped")
        if self.watched > self.deadline:
            raise NotGraded(f"it ran for more than {self.sandbox.seconds} s (c.Sandbox.seconds)")
        if self.process.poll() is not None:
            raise KernelLost("ended the kernel")
        processes = self._processes()
        if len(processes) > self.sandbox.processes:
            raise KernelLost(f"started more than {self.sandbox.processes} processes")
        # Forked ranks share most of their pages. The exact count is slow, so it comes second.
        limit = self.sandbox.memory_mb * MB
        if _memory(processes, exact=False) > limit and _memory(processes, exact=True) > limit:
            raise KernelLost(f"used more than {self.sandbox.memory_mb} MB of memory")

    def _processes(self) -> list[psutil.Process]:
        """The process that we started, and then its descendants."""
        # Once it has been waited for, its number may be another process's.
        if self.process.returncode is None:
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(self.process.pid)
                return [leader, *leader.children(recursive=True)]
        return []

    def _kill(self) -> None:
        kill_tree(self._processes()[:1])
        self.process.wait()


def _memory(processes: Sequence[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            used = process.memory_full_info() if exact else process.memory_info()
            total += getattr(used, "pss", getattr(used, "uss", used.rss))
    return total
