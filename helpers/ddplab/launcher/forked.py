"""The fork server's client: it starts the server, and asks it to fork and stop processes."""

import atexit
import os
import signal
import socket
import subprocess
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ddplab.launcher import forkserver, processes


class _Forked:
    """A fork server that is a fork of this process, with what is needed of `Popen`."""

    def __init__(self, ours: socket.socket, theirs: socket.socket) -> None:
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            try:
                ours.close()
                os.setsid()
                forkserver.run(Connection(theirs.detach()))
            finally:
                os._exit(1)

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def wait(self, options: int = 0) -> int | None:
        if self.returncode is None:
            ended, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if ended else None
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class ForkServer:
    """A running fork server, and the socket to it."""

    process: "subprocess.Popen[bytes] | _Forked"

    def __init__(self, from_this_process: bool) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the server)
        self._ready = False
        with theirs:
            self.process = _Forked(ours, theirs) if from_this_process else self._spawn(theirs)
        self.connection = Connection(ours.detach())

    def _spawn(self, theirs: socket.socket) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            processes.python_running("ddplab.launcher.forkserver:main", str(theirs.fileno())),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            cwd="/",
            # A process with thread pools can't be forked safely.
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # interrupting a kernel signals its whole process group
        )

    def wait_until_ready(self) -> None:
        try:
            self._ready = self._ready or bool(self.connection.recv())
        except (EOFError, ConnectionError):
            self._log.seek(0)
            reason = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise RuntimeError(
                f"The process that forks the ranks couldn't start. {reason}"
            ) from None

    def ask(self, request: tuple[Any, ...], descriptors: list[list[int]]) -> list[Any]:
        """Send a request, and then each list of file descriptors. Return the reply."""
        try:
            self.connection.send(request)
            with socket.socket(fileno=os.dup(self.connection.fileno())) as channel:
                for fds in descriptors:
                    socket.send_fds(channel, [b"+"], fds)
            return self.connection.recv()
        except BaseException:
            self.close()  # an interrupted exchange can't be resumed; closing ends every rank
            raise

    def is_alive(self) -> bool:
        return not self.connection.closed and self.process.poll() is None

    def close(self) -> None:
        self.connection.close()
        self._log.close()
        if not self._ready:
            self.process.kill()
        self.process.wait()


_server: ForkServer | None = None
_lock = threading.RLock()
_preloaded: set[str] = set()


def preload(*modules: str) -> None:
    """Have the fork server import these before it next forks, so that no rank has to.

    They must start no threads, and they are not imported again after an edit.
    """
    with _lock:
        _preloaded.update(modules)


def warm_up(from_this_process: bool = False) -> ForkServer:
    """Start the fork server if it isn't running, without waiting for it.

    A process that has called `forkserver.preload`, and has neither computed nor started a thread,
    can have it forked `from_this_process`, which saves importing PyTorch again.
    """
    global _server
    with _lock:
        if _server is None or not _server.is_alive():
            shut_down()
            _server = ForkServer(from_this_process)
        return _server


@atexit.register
def shut_down() -> None:
    """End the fork server. The next launch starts another."""
    if _server:
        _server.close()


def _forget_in_child() -> None:
    # A forked child that held the socket would keep the server from seeing its owner's death.
    global _server, _lock
    if _server:
        _server.connection.close()
        _server.process.returncode = 0  # it is not this process's child to wait for
    _server, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class ForkedProcesses:
    """Processes that the fork server forks to call `run(folder, index, *descriptors)` of a module.

    Each leads a process group, which is killed with it. With `whole_trees` its descendants in
    other groups are killed first, which costs a search of the machine's processes. Otherwise the
    server adopts those, and kills them afterwards.
    """

    def __init__(self, module: str, folder: Path, whole_trees: bool = False) -> None:
        self._module = module
        self._folder = folder
        self._whole_trees = whole_trees
        self.pids: list[int] = []
        with _lock:
            self.server = warm_up()
            self.server.wait_until_ready()

    def start(self, descriptors: list[list[int]]) -> None:
        """Fork a process for each list of file descriptors. The last of a list is for output."""
        with _lock:
            modules = [self._module, *_preloaded]
            request = ("start", self._folder, modules, len(descriptors), self._whole_trees)
            self.pids = self.server.ask(request, descriptors)

    def poll(self) -> list[int | None]:
        """Each process's exit code, or None while it runs."""
        try:
            with _lock:
                return self.server.ask(("poll", self._folder), [])
        except (EOFError, OSError):  # the fork server is gone, and they end with it
            return [1] * len(self.pids)

    def stop(self) -> list[int | None]:
        """End the processes and all that they started, and return their exit codes."""
        if not self.pids:
            return []
        try:
            with _lock:
                return self.server.ask(("stop", self._folder), [])
        except (EOFError, OSError):  # the fork server is gone, and left their children behind
            for pid in self.pids:
                processes.kill_group(pid)
            return [None] * len(self.pids)
