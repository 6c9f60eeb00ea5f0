"""A spare rank: an interpreter that loads PyTorch ahead, and then serves one launch."""

import contextlib
import os
import threading
from collections.abc import Iterable

import psutil

from ddplab.launcher.spawned import WATCHDOG, Watchdog


class Spare:
    """It is `loaded` when its imports are done, or have failed. `read_ends` are its two pipes."""

    def __init__(self) -> None:
        pipes = os.pipe(), os.pipe()
        self.read_ends = [read_end for read_end, _ in pipes]
        self.loaded = threading.Event()
        self._interpreter: psutil.Process | None = None
        self._paused: list[psutil.Process] = []
        events, output = (write_end for _, write_end in pipes)
        # It stands in the root, so that it keeps no folder of the student's from being removed.
        environment, root = {"OMP_NUM_THREADS": "1", **os.environ}, os.path.abspath(os.sep)
        try:
            self.watchdog = Watchdog("run_spare", events, output, environment, root)
        except BaseException:
            self._close_pipes()
            raise
        finally:
            os.close(events)
            os.close(output)
        threading.Thread(target=self._await_pid, daemon=True).start()

    def _await_pid(self) -> None:
        """The interpreter says its pid when it has loaded, and then nothing until it is a rank."""
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            self._interpreter = psutil.Process(int(os.read(self.read_ends[0], 32)))
        self.loaded.set()

    def is_dead(self) -> bool:
        if not self.loaded.is_set():
            return False
        with contextlib.suppress(psutil.Error):
            if self._interpreter and self._interpreter.is_running():
                return self._interpreter.status() == psutil.STATUS_ZOMBIE
        return True

    def pause(self) -> None:
        """Stop its loading. The watchdog runs on, so a caller's death still ends both."""
        if not (self.loaded.is_set() or self._paused):
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(self.watchdog.process.pid).children(recursive=True):
                    # On Windows a venv's python.exe runs the real one as its child.
                    if WATCHDOG not in process.cmdline():
                        process.suspend()
                        self._paused.append(process)

    def resume(self) -> None:
        while self._paused:
            with contextlib.suppress(psutil.Error):
                self._paused.pop().resume()

    def _close_pipes(self) -> None:
        while self.read_ends:
            os.close(self.read_ends.pop())


def end(spares: Iterable[Spare]) -> None:
    """End these, and close the pipes that no launch has taken over."""
    spares = list(spares)
    for spare in spares:
        spare.watchdog.dismiss()
    for spare in spares:
        spare.watchdog.wait()
        spare.loaded.wait()
        spare._close_pipes()
