"""Telling the machine's faults from a student's, by what the processes got and by a second try."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum

import psutil

from ddpgrade.classroom.autograde.sandboxed_process import SandboxedProcess

# Exceptions that a full, busy or failing machine causes as readily as a wrong answer does.
MACHINE_ERRORS = frozenset(
    {
        *("MemoryError", "OSError", "BlockingIOError", "TimeoutError", "LaunchError"),
        *("DistError", "DistNetworkError", "DistStoreError", "DistBackendError"),
    }
)
_HELD = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_DISK_SLEEP)
_HELD_SECONDS = 2  # as long as this is a stall
_PAUSE_SECONDS = 5  # between two looks, which means that the grader didn't run either
_STARVED_SECONDS = 3  # of wanting a core, before the share that it got says anything
_FAIR_SHARE = 1 / 3  # of one core


class Doubt(IntEnum):
    """How far a failure may be the machine's. Any doubt leads to a second try, alone."""

    NONE = 0
    COULD_BE_CHANCE = 1  # it is the student's if it happens again
    STALLED = 2  # these two are never held against the student
    KILLED = 3


class StallWatch:
    """What a sandbox's processes got from the machine, since `restart`."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.looked = time.monotonic()
        self.held: Counter[int] = Counter()  # milliseconds in one stretch, by process
        self.longest_hold = self.wanted = self.got = 0.0  # seconds
        self.cpu: float | None = None
        self.stopped = False

    def look(self, processes: list[psutil.Process]) -> None:
        elapsed, self.looked = time.monotonic() - self.looked, time.monotonic()
        states, cpu = {}, 0.0
        for process in processes:
            with contextlib.suppress(psutil.Error), process.oneshot():
                states[process.pid] = process.status()
                cpu += sum(process.cpu_times()[:4])  # with that of its ended children
        held = (pid for pid, state in states.items() if state in _HELD)
        self.held = Counter({pid: self.held[pid] + round(elapsed * 1000) for pid in held})
        paused = elapsed if elapsed > _PAUSE_SECONDS else 0
        self.longest_hold = max(
            self.longest_hold, paused, *(ms / 1000 for ms in self.held.values())
        )
        self.stopped |= psutil.STATUS_STOPPED in states.values()
        if self.cpu is not None and psutil.STATUS_RUNNING in states.values():
            self.wanted += elapsed
            self.got += max(cpu - self.cpu, 0)
        self.cpu = cpu

    def doubt(self, timed_out: bool) -> Doubt:
        """For a step that failed. An endless loop gets its CPU time, or doesn't ask for any."""
        starved = self.wanted > _STARVED_SECONDS and self.got < _FAIR_SHARE * self.wanted
        if self.longest_hold >= _HELD_SECONDS or (timed_out and starved):
            return Doubt.STALLED
        return Doubt.COULD_BE_CHANCE if self.stopped else Doubt.NONE

    def doubt_on_loss(self, process: SandboxedProcess) -> Doubt:
        """For a step that ended the sandbox, or that we have to end."""
        return Doubt.KILLED if process.was_killed() else self.doubt(timed_out=True)


class Turns:
    """Lets submissions run side by side, or one of them alone."""

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._changed = threading.Condition()
        self._running = 0

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._door, self._changed:
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: not self._running)
            yield
