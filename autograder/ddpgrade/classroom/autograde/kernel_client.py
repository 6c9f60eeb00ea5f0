"""One kernel in its sandbox: start it, run cells in it, and hold it to its limits."""

import contextlib
import os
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
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

from ddpgrade.classroom.autograde.outputs import Outputs
from ddpgrade.classroom.autograde.sandbox import INBOX, MB, SCRATCH, Sandbox
from ddpgrade.classroom.course import NotGraded

_PORTS = {"shell": 1, "iopub": 2, "control": 3, "stdin": 4, "hb": 5}
_WATCH_EVERY = 0.25
_GRACE = 10  # seconds for an interrupt to work, or for a finished cell's output to arrive
_THREADS_A_PROCESS = 32


class KernelLost(Exception):
    """The cell took its kernel with it. The text says how, as in "ended the kernel"."""


class SandboxedKernel:
    def __init__(self, sandbox: Sandbox, deadline: float, stop: threading.Event) -> None:
        self.sandbox, self.deadline, self.stop = sandbox, deadline, stop
        self.session = Session(key=secrets.token_hex(32).encode())
        self.sockets: dict[str, zmq.Socket[bytes]] = {}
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
                # The sockets outlive their names, and now no folder of this machine is writable.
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
        sent = self._send("shell", "execute_request", request, code=code, silent=False, **options)
        reply, idle, interrupted = None, False, False
        patience = time.monotonic() + timeout
        while reply is None or not idle:
            for kind, content in self._receive(sent):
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
                self._send("control", "interrupt_request", {})
                interrupted, patience = True, time.monotonic() + _GRACE
        return reply | {"timed_out": interrupted}

    def _spawn(self, inbox: Path, private: Sequence[Path], log: Any) -> None:
        sandbox, isolated = self.sandbox, self.sandbox.enabled
        seen = INBOX if isolated else inbox
        ports: dict[str, Any] = {f"{name}_port": port for name, port in _PORTS.items()}
        write_connection_file(
            str(inbox / "kernel.json"),
            ip=str(seen / "k"),
            transport="ipc",
            key=self.session.key,
            **ports,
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
        while not (inbox / f"k-{_PORTS['hb']}").exists():  # the last to be bound
            time.sleep(0.02)
            self._watch()
        for name, kind in (("shell", zmq.DEALER), ("control", zmq.DEALER), ("iopub", zmq.SUB)):
            socket = self.sockets[name] = context.socket(kind)
            socket.setsockopt(zmq.MAXMSGSIZE, 16 * MB)
            socket.setsockopt(zmq.RCVHWM, 16)
            socket.connect(f"ipc://{inbox}/k-{_PORTS[name]}")
        self.sockets["iopub"].subscribe(b"")
        self._send("control", "kernel_info_request", {})
        # A subscription takes effect unannounced, so ask until something is heard on it.
        heard: list[str] = []
        while "status" not in heard or not self.sockets["control"].poll(0):
            sent, heard = self._send("shell", "kernel_info_request", {}), []
            while "kernel_info_reply" not in heard:
                heard += [kind for kind, _ in self._receive(sent)]

    def _send(self, channel: str, kind: str, metadata: dict[str, Any], **content: Any) -> str:
        message = self.session.msg(kind, content, metadata=metadata)
        self.session.send(self.sockets[channel], message)
        return message["header"]["msg_id"]

    def _receive(self, request: str) -> Iterator[tuple[str, dict[str, Any]]]:
        self._watch()
        ready, _, _ = zmq.select([self.sockets["iopub"], self.sockets["shell"]], [], [], 0.1)
        for socket in ready:
            try:
                _, frames = self.session.feed_identities(socket.recv_multipart())
                message = self.session.deserialize(frames)
            except (ValueError, TypeError):
                continue  # a process that the student forked has written over the kernel's words
            if message["parent_header"].get("msg_id") == request:
                yield message["msg_type"], message["content"]

    def _watch(self) -> None:
        if time.monotonic() < self.watched + _WATCH_EVERY:
            return
        self.watched = time.monotonic()
        if self.stop.is_set():
            raise NotGraded("grading was stopped")
        if self.watched > self.deadline:
            raise NotGraded(f"it ran for more than {self.sandbox.seconds} s (c.Sandbox.seconds)")
        if self.process.poll() is not None:
            raise KernelLost("ended the kernel")
        family = self._family()
        if len(family) > self.sandbox.processes:
            raise KernelLost(f"started more than {self.sandbox.processes} processes")
        # Forked ranks share most of their pages. The exact count is slow, so it comes second.
        limit = self.sandbox.memory_mb * MB
        if _memory(family, exact=False) > limit and _memory(family, exact=True) > limit:
            raise KernelLost(f"used more than {self.sandbox.memory_mb} MB of memory")

    def _family(self) -> list[psutil.Process]:
        # Once it has been waited for, its number may be another process's.
        if self.process.returncode is None:
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(self.process.pid)
                return [leader, *leader.children(recursive=True)]
        return []

    def _kill(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


def _memory(processes: Sequence[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            used = process.memory_full_info() if exact else process.memory_info()
            total += getattr(used, "pss", getattr(used, "uss", used.rss))
    return total
