"""The pool of spare ranks, which stands in for the fork server where forking isn't safe.

A thread fills it between launches. Only the user's notebook that launched last keeps its spares,
so that the memory that they take doesn't grow with the number of open notebooks.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ddplab.launcher import spare
from ddplab.launcher.capacity import capacity
from ddplab.launcher.spare import Spare

SIZE_VARIABLE = "DDPLAB_SPARE_RANKS"
BYTES_EACH = 260_000_000  # with its watchdog
_SHARE_OF_MEMORY = 1 / 4
_MOST = 14  # what the hungriest check of the first lessons uses
_BYTES_LEFT_FREE = 1_000_000_000
# A check's launches follow each other closely, and loading between them would slow them down.
_QUIET_SECONDS = 0.5
_LOOK_SECONDS = 0.1
IDLE_SECONDS = 30 * 60


def size() -> int:
    """How many spares to keep: what the variable says, or as many as fit in the budget."""
    if not (chosen := os.environ.get(SIZE_VARIABLE, "").strip()):
        return min(int(capacity().memory * _SHARE_OF_MEMORY) // BYTES_EACH, _MOST)
    if not chosen.isdecimal() or int(chosen) > 32:
        raise ValueError(f"{SIZE_VARIABLE} must be a whole number from 0 to 32, not {chosen!r}.")
    return int(chosen)


class Pool:
    def __init__(self, size: int) -> None:
        from jupyter_core.paths import jupyter_runtime_dir

        self.size = size
        self.spares: list[Spare] = []  # oldest first
        self._owner = Path(jupyter_runtime_dir(), "ddplab-spare-ranks.pid")
        self._lock = threading.Lock()
        self._launches = 0
        self._last_used = time.monotonic()
        self._is_wanted = threading.Event()
        self._claim()
        threading.Thread(target=self._keep, name="ddplab spare ranks", daemon=True).start()

    @contextlib.contextmanager
    def lend(self, count: int) -> Iterator[list[Spare]]:
        """Up to `count` loaded spares, for one launch. The others load no further meanwhile."""
        taken: list[Spare] = []
        with self._lock:
            self._launches += 1
        try:
            with self._lock:
                dead = [each for each in self.spares if each.is_dead()]
                alive = [each for each in self.spares if each not in dead]
                alive.sort(key=lambda each: not each.loaded.is_set())
                taken, self.spares = alive[:count], alive[count:]
                for each in self.spares:
                    each.pause()
            spare.end(dead)
            for each in taken:
                each.resume()
            for each in taken:
                while not each.loaded.wait(_LOOK_SECONDS):  # Windows can't interrupt a long wait
                    pass
            yield [each for each in taken if not each.is_dead()]
        finally:
            with self._lock:
                self._launches -= 1
                self._last_used = time.monotonic()
                self._claim()
            spare.end(taken)

    def empty(self) -> None:
        """End the spares. The next launch has the pool filled again."""
        with self._lock:
            self._is_wanted.clear()
            spare.end(self.spares)
            self.spares = []

    def _claim(self) -> None:
        with contextlib.suppress(OSError):  # each notebook then keeps its own spares
            self._owner.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._owner.write_text(str(os.getpid()))
        self._is_wanted.set()

    def _is_claimed_by_another(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return int(self._owner.read_text()) != os.getpid()
        return False

    def _keep(self) -> None:
        while self._is_wanted.wait():
            time.sleep(_LOOK_SECONDS if self._is_filling() else 1)
            with self._lock:
                idle = time.monotonic() - self._last_used
                if self._launches or idle < _QUIET_SECONDS or not self._is_wanted.is_set():
                    continue
                if idle < IDLE_SECONDS and not self._is_claimed_by_another():
                    with contextlib.suppress(OSError):  # a launch starts its own, and says why not
                        self._fill()
                    continue
            self.empty()

    def _is_filling(self) -> bool:
        return len(self.spares) < self.size or not all(s.loaded.is_set() for s in self.spares)

    def _fill(self) -> None:
        """Start one more, if a core and memory are free. A dead one stays until the next launch,
        so that a broken install isn't started again and again."""
        for each in self.spares:
            each.resume()
        loading = sum(not each.loaded.is_set() for each in self.spares)
        if len(self.spares) < self.size and loading < capacity().cores:
            free = psutil.virtual_memory().available - (loading + 1) * BYTES_EACH
            if free > _BYTES_LEFT_FREE:
                self.spares.append(Spare())


_pool: Pool | None = None


def warm_up() -> Pool:
    """Keep spare ranks from now on."""
    global _pool
    _pool = _pool or Pool(size())
    return _pool


def lend(count: int) -> contextlib.AbstractContextManager[list[Spare]]:
    """The spares for a launch: none in a process that keeps none."""
    return _pool.lend(count) if _pool else contextlib.nullcontext([])


@atexit.register
def _empty() -> None:
    if _pool:
        _pool.empty()


def _forget_in_child() -> None:
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
