"""Ranks that are fresh interpreters, for systems where forking is unsafe, and on request."""

import contextlib
import json
import os
import subprocess
from collections.abc import Mapping, Sequence

from ddplab.launcher import processes
from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.events import Rank

WATCHDOG = "ddplab.launcher.watchdog:main"

_watchdogs: set["Watchdog"] = set()


def _forget_in_child() -> None:
    # A forked child that held a watchdog's stdin would keep it from seeing the caller's death.
    while _watchdogs:
        _watchdogs.pop().stdin.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class Watchdog:
    """A watchdog whose interpreter runs `entry` of `worker`, and writes to these descriptors."""

    def __init__(
        self,
        entry: str,
        events: int,
        output: int,
        environment: Mapping[str, str],
        cwd: str | None = None,
    ) -> None:
        command, environment = processes.without_venv_launcher(
            processes.python_running(WATCHDOG, f"ddplab.launcher.worker:{entry}"), environment
        )
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=events,
            stderr=output,
            bufsize=0,
            cwd=cwd,
            env=environment,
            **processes.out_of_reach_of_ctrl_c(),
        )
        assert self.process.stdin
        self.stdin = self.process.stdin
        self._is_assigned = False
        _watchdogs.add(self)

    def assign(self, folder: LaunchFolder, rank: Rank) -> None:
        """Make its interpreter that rank of the launch."""
        with contextlib.suppress(OSError):  # the closed pipe of events tells of its death
            self.stdin.write(json.dumps([str(folder.path), rank]).encode() + b"\n")
        self._is_assigned = True

    def dismiss(self) -> None:
        """Have it kill the interpreter, and exit."""
        with contextlib.suppress(OSError, ValueError), self.stdin:
            if self._is_assigned:
                self.stdin.write(b"x")

    def wait(self) -> None:
        self.process.wait()
        _watchdogs.discard(self)


class SpawnedRanks:
    """One launch's ranks, each under a watchdog. The first are those that were `started` ahead."""

    def __init__(
        self, folder: LaunchFolder, started: Sequence[Watchdog] = (), entry: str = "run_spawned"
    ) -> None:
        self._entry = entry
        self._folder = folder
        self._watchdogs = list(started)

    def start(self, pipes: list[list[int]]) -> None:
        """`pipes` has a pair, for events and for output, for each rank that is yet to start."""
        environments = self._folder.load().environments[len(self._watchdogs) :]
        for (events, output), environment in zip(pipes, environments, strict=True):
            self._watchdogs.append(Watchdog(self._entry, events, output, environment))
        for rank, watchdog in enumerate(self._watchdogs):
            watchdog.assign(self._folder, rank)

    def stop(self) -> list[int | None]:
        """End the ranks and all that they started, and return their exit codes."""
        for watchdog in self._watchdogs:
            watchdog.dismiss()
        for watchdog in self._watchdogs:
            watchdog.wait()
        files = map(self._folder.exit_code, range(len(self._watchdogs)))
        return [int(file.read_text()) if file.exists() else None for file in files]
