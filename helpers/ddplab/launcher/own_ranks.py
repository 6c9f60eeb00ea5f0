"""Watching the ranks that a script starts itself: the launcher's side.

The script's main process runs once, under a supervisor of its own. Each group that its children
form gets another, whose pipes are handed to them as they call `init_process_group`.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

from ddplab.analysis import Analysis
from ddplab.launcher import processes
from ddplab.launcher.channel import Channel
from ddplab.launcher.roster import Joining, Left, Roster, Seat, Starting, World
from ddplab.launcher.spawned import SpawnedRanks
from ddplab.launcher.spec import LaunchFolder, LaunchSpec
from ddplab.launcher.supervisor import Supervisor
from ddplab.trace.events import Died, Rank, Started
from ddplab.trace.pipe import PipeSender

# Once the main process has ended, its ranks' last reports get this long to arrive.
_LAST_REPORTS_SECONDS = 3.0
_EXIT_CODE_SECONDS = 1.0

MakeSupervisor = Callable[[LaunchSpec, LaunchFolder], Supervisor]


class JoinedRanks:
    """One group of the script's children, and the thread that supervises it."""

    analysis: Analysis

    def __init__(self, world: World, supervisor: Supervisor, on_failure: Callable[[], None]):
        self.supervisor = supervisor
        self.exit_codes: dict[Rank, int | None] = {}
        self.decided = threading.Event()
        self._world = world
        self._on_failure = on_failure
        self._failed = self._has_server = False
        self._pipes: dict[Rank, list[int]] = {}
        self._held: list[Connection] = []
        self._lock = threading.RLock()
        self._ready = threading.Event()
        self.thread = threading.Thread(target=self._supervise, daemon=True)
        self.thread.start()
        self._ready.wait()

    def _supervise(self) -> None:
        try:
            self.analysis = self.supervisor.run(self)
        finally:
            self._ready.set()
            self.decided.set()

    def start(self, pipes: list[list[int]]) -> None:
        self._pipes = {rank: list(map(os.dup, pair)) for rank, pair in enumerate(pipes)}
        self._ready.set()

    def admit(self, rank: Rank, pid: int, connection: Connection) -> None:
        with self._lock:
            self.hold(connection)
            if pair := self._pipes.pop(rank, None):  # else the group has failed already
                try:
                    folder = self.supervisor.folder.path
                    connection.send(Seat(rank, folder, self._world.port, not self._has_server))
                    self._has_server = True
                    for fd in pair:
                        send_handle(connection, fd, pid)
                finally:
                    for fd in pair:
                        os.close(fd)
            if self._world.has_main_process:  # it is a rank, and may wait for its children to exit
                self._release()

    def report_absent(self, rank: Rank, left: Left) -> None:
        with self._lock:
            if pair := self._pipes.pop(rank, None):
                os.close(pair[1])
                with contextlib.closing(PipeSender(pair[0])) as send:
                    send(Started(left.pid))
                    send(left.ending)

    def hold(self, connection: Connection) -> None:
        """Keep the process at the other end waiting, until every rank has returned."""
        with self._lock:
            self._held.append(connection)
            if self.decided.is_set() and not self._failed:
                self._release()

    def stop(self) -> list[int | None]:
        codes = [self._exit_code(rank) for rank in range(self._world.size)]
        with self._lock:
            self._failed = self.supervisor.analyzer.diagnosis() is not None
            while self._pipes:
                for fd in self._pipes.popitem()[1]:
                    os.close(fd)
            self.decided.set()
            if self._failed:
                self._on_failure()
            else:
                self._release()
        return codes

    def _release(self) -> None:
        while self._held:
            self._held.pop().close()

    def _exit_code(self, rank: Rank) -> int | None:
        """A dead rank's code, which its parent reports if it reaps it."""
        known = self.supervisor.analyzer.history.ranks[rank]
        deadline = time.monotonic() + _EXIT_CODE_SECONDS
        while known.ending == Died() and known.pid and time.monotonic() < deadline:
            if (code := self.exit_codes.get(rank, processes.zombie_code(known.pid))) is not None:
                return code
            time.sleep(0.01)
        return None


class OwnRanks:
    """The script's main process, and every group that it and its children form."""

    def __init__(self, main: Supervisor, make_supervisor: MakeSupervisor) -> None:
        self.groups: dict[World, JoinedRanks] = {}
        self._main = main
        self._make_supervisor = make_supervisor
        self._process = SpawnedRanks(main.folder)
        self._roster = Roster()
        try:
            self._channel = Channel(main.folder.roster, self._receive)
        except OSError as error:
            raise ValueError(f"A script's own ranks can't be watched here: {error}.") from None

    def start(self, pipes: list[list[int]]) -> None:
        self._process.start(pipes)

    def stop(self) -> list[int | None]:
        known = self._main.analyzer.history.ranks[0]
        groups = list(self.groups.values())
        for group in groups:
            if not group.decided.wait(_LAST_REPORTS_SECONDS if known.ending else 0):
                group.supervisor.interrupt(known.stopped.seconds if known.stopped else None)
        for group in groups:
            group.decided.wait()
        codes = self._process.stop()
        self._channel.close()
        for group in self.groups.values():
            group.supervisor.interrupt()  # of one that has only just begun
            group.thread.join()
        return codes

    def _receive(self, message: Starting | Joining | Left, connection: Connection) -> None:
        match message:
            case Starting():
                self._roster.start(message.child)
                connection.close()
            case Joining():
                world, rank = self._roster.join(message)
                self._group(world).admit(rank, message.pid, connection)
            case Left():
                self._roster.leave(message)
        for world, rank, left in self._roster.absentees():
            self._group(world).report_absent(rank, left)
        if isinstance(message, Left):
            self._note_exit(message, connection)

    def _note_exit(self, left: Left, connection: Connection) -> None:
        world = self._roster.world_of(left.child)
        if world and isinstance(left.ending, Died):
            self._group(world).exit_codes[world.seats[left.child]] = left.ending.code
        if world and left.reaped and left.child.by_spawn:
            self._group(world).hold(connection)  # or it would kill the peers, and blur the cause
        else:
            connection.close()

    def _group(self, world: World) -> JoinedRanks:
        if world not in self.groups:
            folder = LaunchFolder(self._main.folder.path / f"group{len(self.groups)}")
            folder.path.mkdir()
            spec = replace(self._main.spec, environments=[{}] * world.size, timeout=None)
            supervisor = self._make_supervisor(spec, folder)
            self.groups[world] = JoinedRanks(world, supervisor, self._main.abandoned.set)
        return self.groups[world]
