"""The description of one launch, and the temporary folder from which its ranks read it."""

import os
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ddplab.launcher.debugging import Debugging, lift_group_timeouts
from ddplab.link import Link
from ddplab.link.network import Network
from ddplab.trace.events import Rank
from ddplab.trace.sites import Source


@dataclass(frozen=True)
class LaunchSpec:
    """What the ranks of a launch run, and with which settings.

    It holds the caller's environment, folder and paths, since the fork server's may be older.
    """

    code: bytes
    environments: list[dict[str, str]]  # by rank
    nodes: int
    init: bool
    timeout: float | None
    sources: dict[str, Source] = field(default_factory=dict)
    backend: str = "gloo"
    simulated_gpus: int | None = None
    link: Link | None = None
    diagnose: bool = True
    findings: bool = True
    debug: Debugging | None = None
    is_script: bool = False
    own_ranks: bool = False  # the one process is a script's main process, which starts the ranks
    has_breakpoint: bool = False
    in_outline: bool = False  # nobody will look at the times of DDP's buckets
    cwd: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    began: float = 0.0

    @property
    def world_size(self) -> int:
        return len(self.environments)

    @property
    def network(self) -> Network | None:
        return Network(self.link, self.world_size // self.nodes) if self.link else None

    def prepare_debugging(self, rank: Rank) -> None:
        """In a rank: see to it that it can be stopped, and can wait for one that is."""
        if self.debug or self.has_breakpoint:
            lift_group_timeouts()
        if self.debug:
            self.debug.prepare(rank)


@dataclass(frozen=True)
class LaunchFolder:
    """A launch's private temporary folder."""

    path: Path

    def save(self, spec: LaunchSpec) -> None:
        (self.path / "spec").write_bytes(pickle.dumps(spec))

    def load(self) -> LaunchSpec:
        return pickle.loads((self.path / "spec").read_bytes())

    @property
    def port(self) -> Path:
        """Rank 0 writes the store's port here."""
        return self.path / "port"

    @property
    def console(self) -> Path:
        """The socket on which a rank's pdb reaches the terminal."""
        return self.path / "console"

    @property
    def roster(self) -> Path:
        """The socket on which the processes that a script starts become its ranks."""
        return self.path / "roster"

    @property
    def bookings(self) -> Path:
        """The ranks keep the queues of their emulated links here."""
        return self.path / "bookings"

    def stack(self, rank: Rank) -> Path:
        """A rank's stack is dumped here when it crashes, or on request."""
        return self.path / f"stack{rank}"

    def exit_code(self, rank: Rank) -> Path:
        return self.path / f"exit{rank}"
