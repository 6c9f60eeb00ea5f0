"""Ranks that are fresh interpreters, for systems where forking is unsafe, and on request."""

import contextlib
import os
import subprocess

from ddplab.launcher import processes
from ddplab.launcher.spec import LaunchFolder

_watchdogs: set["subprocess.Popen[bytes]"] = set()


def _forget_in_child() -> None:
    # A forked child that held a watchdog's stdin would keep it from seeing the caller's death.
    while _watchdogs:
        if stdin := _watchdogs.pop().stdin:
            stdin.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class SpawnedRanks:
    """One launch's ranks, each under a watchdog, with a pipe for events and one for output."""

    def __init__(self, folder: LaunchFolder) -> None:
        self._folder = folder
        self._watchdogs: list[subprocess.Popen[bytes]] = []

    def start(self, pipes: list[list[int]]) -> None:
        environments = self._folder.load().environments
        for rank, (events, output) in enumerate(pipes):
            watchdog = subprocess.Popen(
                processes.python_running(
                    "ddplab.launcher.watchdog:main", str(self._folder.path), str(rank)
                ),
                stdin=subprocess.PIPE,
                stdout=events,
                stderr=output,
                bufsize=0,
                env=environments[rank],
                start_new_session=True,
            )
            self._watchdogs.append(watchdog)
            _watchdogs.add(watchdog)

    def stop(self) -> list[int | None]:
        """End the ranks and all that they started, and return their exit codes."""
        for watchdog in self._watchdogs:
            assert watchdog.stdin
            with contextlib.suppress(OSError), watchdog.stdin:
                watchdog.stdin.write(b"x")
        for watchdog in self._watchdogs:
            watchdog.wait()
            _watchdogs.discard(watchdog)
        files = map(self._folder.exit_code, range(len(self._watchdogs)))
        return [int(file.read_text()) if file.exists() else None for file in files]
