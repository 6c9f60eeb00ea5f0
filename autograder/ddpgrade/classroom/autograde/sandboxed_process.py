"""The process that a submission runs in: start it in its sandbox, hold it to its limits, end it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ddpgrade.classroom.autograde.sandbox import INBOX, MB, SCRATCH, Sandbox
from ddpgrade.classroom.autograde.separate_user import can_have_own_network
from ddpgrade.classroom.course import NotGraded
from ddplab.launcher.processes import kill_tree

_WATCH_EVERY = 0.25
_THREADS_A_PROCESS = 32


class KernelLost(Exception):
    """A cell ended the kernel, or made us end it. The text says how, as in "ended the kernel"."""


class SandboxedProcess:
    """Runs `sandbox_main.py`, which starts the kernel and the ranks, and listens in `inbox`.

    It loads the checks of `exercises` ahead. `observe` is shown its processes at every look.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        deadline: float,
        stop: threading.Event,
        exercises: Sequence[str] = (),
        observe: Callable[[list[psutil.Process]], None] = lambda processes: None,
    ) -> None:
        self.sandbox, self.deadline, self.stop = sandbox, deadline, stop
        self.exercises, self.observe = exercises, observe
        self.watched = 0.0

    @contextlib.contextmanager
    def started(self, files: Mapping[Path, Path], private: Sequence[Path]) -> Iterator[None]:
        """Its working folder holds a copy of `files`, which are given by their names there."""
        temp = "/tmp" if self.sandbox.uses_separate_user else None  # root's own may be closed
        with (
            tempfile.TemporaryDirectory("", "ddpgrade-", temp, ignore_cleanup_errors=True) as name,
            self.sandbox.user(private) as self.user,
            tempfile.TemporaryFile() as self.log,
        ):
            self.inbox = Path(name, "in")
            (self.inbox / "files").mkdir(parents=True)
            for relative, source in files.items():
                (self.inbox / "files" / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, self.inbox / "files" / relative)
            self._spawn(private)
            try:
                yield
            finally:
                self._kill()

    def seal(self) -> None:
        """Remove the inbox, once its sockets are connected and before any student's code runs.

        Without it, a process in bubblewrap can write nowhere outside its sandbox.
        """
        shutil.rmtree(self.inbox.parent if self.sandbox.uses_bubblewrap else self.inbox)

    def last_words(self) -> str:
        """The last line that it wrote to stderr, which says why it didn't start."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def watch(self) -> None:
        """Raise if the process has ended or passed a limit."""
        if time.monotonic() < self.watched + _WATCH_EVERY:
            return
        self.watched = time.monotonic()
        if self.stop.is_set():
            raise NotGraded("grading was stopped")
        if self.watched > self.deadline:
            raise NotGraded(f"it ran for more than {self.sandbox.seconds} s (c.Sandbox.seconds)")
        if self.process.poll() is not None:
            raise KernelLost("ended the kernel")
        processes = self.processes()
        self.observe(processes)
        if len(processes) > self.sandbox.processes:
            raise KernelLost(f"started more than {self.sandbox.processes} processes")
        # Forked ranks share most of their pages. The exact count is slow, so it comes second.
        limit = self.sandbox.memory_mb * MB
        if _memory(processes, exact=False) > limit:
            with self.user.reading_proc() if self.user else contextlib.nullcontext():
                if _memory(processes, exact=True) > limit:
                    raise KernelLost(f"used more than {self.sandbox.memory_mb} MB of memory")
        if self.user and self.user.fills(self.sandbox.disk_mb * MB, processes):
            raise KernelLost(f"wrote more than {self.sandbox.disk_mb} MB of files")

    def was_killed(self) -> bool:
        """Whether a signal such as `kill` sends has ended it. A parent reports that as 128 more."""
        code = self.process.poll() or 0
        return (-code if code < 0 else code - 128) in (signal.SIGKILL, signal.SIGTERM)

    def processes(self) -> list[psutil.Process]:
        """The process that we started, and then its descendants."""
        # Once it has been waited for, its number may be another process's.
        if self.process.returncode is None:
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(self.process.pid)
                return [leader, *leader.children(recursive=True)]
        return []

    def _spawn(self, private: Sequence[Path]) -> None:
        sandbox, mounted, inbox = self.sandbox, self.sandbox.uses_bubblewrap, self.inbox
        # Without a namespace or a user of its own, a limit on tasks would count yours too.
        tasks = sandbox.processes * _THREADS_A_PROCESS * sandbox.enabled
        arguments = [
            *(sys.executable, "-P", Path(__file__).with_name("sandbox_main.py")),
            *((INBOX, SCRATCH) if mounted else (inbox, inbox.parent / "work")),
            *(sandbox.memory_mb * MB, sandbox.disk_mb * MB, tasks),
            *self.exercises,
        ]
        command = list(map(str, arguments))
        environment = sandbox.environment(Path("/tmp") if mounted else inbox.parent)
        if mounted:
            command = sandbox.wrap(command, inbox, private)
        elif self.user:
            self.user.give(inbox.parent)
            command = self.user.wrap(command, own_network=can_have_own_network())
        else:
            environment["DDPGRADE_GRADER"] = str(os.getpid())  # it exits if we are killed
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self.log,
            cwd="/",
            env=environment,
            start_new_session=True,
        )

    def _kill(self) -> None:
        if self.user:
            self.process.terminate()  # it kills and reaps all of the user's processes
        else:
            kill_tree(self.processes()[:1])
        self.process.wait()


def _memory(processes: Sequence[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            used: Any = process.memory_info()
            with contextlib.suppress(psutil.AccessDenied):  # a process may hide its memory map
                used = process.memory_full_info() if exact else used
            total += getattr(used, "pss", getattr(used, "uss", used.rss))
    return total
