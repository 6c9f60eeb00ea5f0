"""Ranks that are fresh interpreters, for systems where forking is unsafe, and on request."""

import contextlib
import os
import subprocess

from ddplab.launcher import processes
from ddplab.launcher.job import Folder

_keepers: set["subprocess.Popen[bytes]"] = set()


def _forget_in_child() -> None:
    # A forked child that held a keeper's stdin would keep it from seeing the caller's death.
    while _keepers:
        if stdin := _keepers.pop().stdin:
            stdin.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class SpawnedRanks:
    """One launch's ranks. Each gets a pair of pipes: for events, and for output."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._keepers: list[subprocess.Popen[bytes]] = []

    def start(self, pipes: list[list[int]]) -> None:
        environments = self._folder.load().environments
        for rank, (events, output) in enumerate(pipes):
            keeper = subprocess.Popen(
                processes.python_running(
                    "ddplab.launcher.watchdog", str(self._folder.path), str(rank)
                ),
                stdin=subprocess.PIPE,
                stdout=events,
                stderr=output,
                bufsize=0,
                env=environments[rank],
                start_new_session=True,
            )
            self._keepers.append(keeper)
            _keepers.add(keeper)

    def stop(self) -> list[int | None]:
        """End the ranks and all that they started, and return their exit codes."""
        for keeper in self._keepers:
            assert keeper.stdin
            with contextlib.suppress(OSError), keeper.stdin:
                keeper.stdin.write(b"x")
        for keeper in self._keepers:
            keeper.wait()
            _keepers.discard(keeper)
        files = map(self._folder.exit_code, range(len(self._keepers)))
        return [int(file.read_text()) if file.exists() else None for file in files]
