"""Which of a script's own processes is which rank, from what they tell the launcher.

A child is known for a rank when it calls `init_process_group`. One that ends before that is taken
for a rank if the children that were started with it are ranks, and it is needed to fill the group.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ddplab.trace.events import Ending, Rank

Batch = tuple[int, int]  # the pid that started these children together, and a number of its own


@dataclass(frozen=True)
class Child:
    """One process. The script's main process has no `index`, and the batch that it last started."""

    batch: Batch
    index: int | None
    by_spawn: bool = False  # by torch.multiprocessing.spawn, which fails if any child does
    at_most: int | None = None  # the processes that there can be, where that is known


@dataclass(frozen=True)
class Starting:
    """The child is about to be started."""

    child: Child


@dataclass(frozen=True)
class Joining:
    """The child is in `init_process_group`. It has a `port` unless it uses a file or a store."""

    child: Child
    pid: int
    rank: Rank
    world_size: int
    port: int | None


@dataclass(frozen=True)
class Seat:
    """The answer to `Joining`. The pipes for the rank's events and output follow it."""

    rank: Rank
    folder: Path
    port: int | None  # that of the group's first rank to arrive
    is_first: bool  # that rank serves the store, since rank 0 may never come


@dataclass(frozen=True)
class Left:
    """The child ended without joining a group, or its parent has `reaped` it after a failure."""

    child: Child
    pid: int
    ending: Ending
    reaped: bool = False


@dataclass(eq=False)
class World:
    """The ranks of one default group. A script may start several, one after another or at once."""

    size: int
    port: int | None
    seats: dict[Child, Rank] = field(default_factory=dict)

    @property
    def has_main_process(self) -> bool:
        return any(child.index is None for child in self.seats)

    def seat(self, child: Child, *wishes: int | None) -> Rank:
        """Give the child the first of these ranks that is free, or else any that is."""
        free = [rank for rank in range(self.size) if rank not in self.seats.values()]
        self.seats[child] = next(rank for rank in (*wishes, *free) if rank in free)
        return self.seats[child]


class Roster:
    """The worlds so far, and the children that ended outside them."""

    def __init__(self) -> None:
        self.worlds: list[World] = []
        self._started: Counter[Batch] = Counter()
        self._left: dict[Child, Left] = {}

    def start(self, child: Child) -> None:
        self._started[child.batch] += 1

    def join(self, joining: Joining) -> tuple[World, Rank]:
        """The child's world, and its rank there: the one that it claims, unless that is taken."""
        child = joining.child
        alike = [world for world in self._unfilled() if world.port == joining.port]
        world = self._needing(child) or next(iter(alike), None)
        world = world or self._add(joining.world_size, joining.port)
        return world, world.seat(child, joining.rank, child.index)

    def leave(self, left: Left) -> None:
        child = left.child
        if self.world_of(child):
            return
        self._left.setdefault(child, left)
        if left.reaped and child.by_spawn and not self._needing(child):
            # The script is lost, and the children were most likely meant for ranks.
            self._add(self._started[child.batch], None).seat(child, child.index)

    def absentees(self) -> list[tuple[World, Rank, Left]]:
        """The children that have left and are now known for ranks. Each is given once."""
        found = []
        for child, left in list(self._left.items()):
            if world := self.world_of(child) or self._needing(child):
                if child not in world.seats:
                    world.seat(child, (child.index or 0) + world.has_main_process)
                found.append((world, world.seats[child], left))
                del self._left[child]
        return found

    def world_of(self, child: Child) -> World | None:
        return next((world for world in self.worlds if child in world.seats), None)

    def _unfilled(self) -> list[World]:
        return [world for world in self.worlds if len(world.seats) < world.size]

    def _needing(self, child: Child) -> World | None:
        """The world that can't be filled unless every child of this one's batch is in it."""
        for world in self._unfilled():
            batches = {seated.batch for seated in world.seats}
            count = sum(self._started[batch] for batch in batches) + world.has_main_process
            if child.batch in batches and count <= world.size:
                return world
        return None

    def _add(self, size: int, port: int | None) -> World:
        self.worlds.append(World(size, port))
        return self.worlds[-1]
