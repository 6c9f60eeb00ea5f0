"""When each call ends on the emulated links, which the ranks of a launch book through one file.

A call books its links at the moment that its last rank makes it. Booking in each rank's own order
would let a call that still waits for a peer hold up a later one, and so invent deadlocks.
"""

import os
import pickle
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ddplab.link import Link
from ddplab.link.traffic import Flow, Share

# One direction of a rank's link, or of a node's.
Port = tuple[Literal["rank", "node"], int, Literal["out", "in"]]


class Network(NamedTuple):
    """The links of one launch."""

    link: Link
    ranks_per_node: int

    def cost(self, rounds: int, flows: list[Flow]) -> tuple[float, list[Port]]:
        """The seconds that a call takes, which its busiest link decides, and the ports it uses."""
        outer = self.link.between_nodes
        loads: Counter[Port] = Counter()
        latency = 0.0
        for source, destination, size in flows:
            if source == destination:
                continue
            nodes = source // self.ranks_per_node, destination // self.ranks_per_node
            ports: tuple[Port, Port] = ("rank", source, "out"), ("rank", destination, "in")
            link = self.link
            if outer and nodes[0] != nodes[1]:
                link, ports = outer, (("node", nodes[0], "out"), ("node", nodes[1], "in"))
            latency = max(latency, link.latency)
            loads.update(dict.fromkeys(ports, size / link.bandwidth))
        return rounds * latency + max(loads.values(), default=0), list(loads)


@dataclass
class Bookings:
    """The calls that are under way. A call's `key` is the same on all of its ranks."""

    free_at: dict[Port, float] = field(default_factory=dict)
    # For each rank that has made a call: when it did, and its flows.
    begun: dict[Hashable, list[tuple[float, list[Flow]]]] = field(default_factory=dict)
    ends: dict[Hashable, float] = field(default_factory=dict)
    unread: dict[Hashable, int] = field(default_factory=dict)

    def arrive(self, network: Network, key: Hashable, ranks: int, own: Share, now: float) -> None:
        """One of a call's `ranks` has made it."""
        self.unread.setdefault(key, ranks)
        self.begun.setdefault(key, []).append((now, own.flows))
        if len(self.begun[key]) < ranks:
            return
        seconds, ports = network.cost(own.rounds, self._flows(key))
        latest = max(made for made, _ in self.begun[key])
        start = max([latest, *(self.free_at.get(port, latest) for port in ports)])
        self.ends[key] = start + seconds
        self.free_at.update(dict.fromkeys(ports, start + seconds))

    def withdraw(self, key: Hashable, own: Share, made: float) -> None:
        """Take back an arrival. The other ranks' call then waits for this rank's next one."""
        self.begun[key].remove((made, own.flows))
        self.ends.pop(key, None)
        if not self.begun[key]:
            del self.begun[key], self.unread[key]

    def leave(self, network: Network, key: Hashable, own: Share, now: float) -> float:
        """When the call ends, for a rank whose real transfer is over."""
        if (end := self.ends.get(key)) is None:
            # A broadcast's root can be done before the last rank has come. It isn't made to wait.
            end = now + network.cost(own.rounds, self._flows(key))[0]
        self.unread[key] -= 1
        if not self.unread[key]:
            del self.unread[key], self.begun[key], self.ends[key]
        return end

    def _flows(self, key: Hashable) -> list[Flow]:
        return [flow for _, flows in self.begun[key] for flow in flows]


class SharedBookings:
    """The `Bookings` of all ranks, in a file."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._threads = threading.Lock()  # a lock on a file keeps out only other processes

    @contextmanager
    def locked(self) -> Iterator[Bookings]:
        with self._threads:
            os.lockf(self._fd, os.F_LOCK, 0)
            try:
                # What an earlier, longer pickle has left after the end of this one is never read.
                stored = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
                yield (bookings := pickle.loads(stored) if stored else Bookings())
                os.pwrite(self._fd, pickle.dumps(bookings), 0)
            finally:
                os.lockf(self._fd, os.F_ULOCK, 0)
