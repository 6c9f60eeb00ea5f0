"""One silent bug, laid out like a diagnosis, and the base of what looks for them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ddplab.analysis.diagnosis import Diagnosis, Evidence, Problem
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Rank

Level = Literal["bug", "caution"]
FindingKind = Literal[
    # Training.
    "replicas-diverged",
    "unsynced-state",
    "not-finite",
    "stale-optimizer",
    "never-zeroed",
    "never-stepped",
    "same-random-numbers",
    # Data.
    "duplicate-data",
    "datasets-differ",
    "epoch-repeats",
    "padded-samples",
    "uncombined-evaluation",
    # Communication and files.
    "used-before-wait",
    "collective-in-graph",
    "late-rank",
    "file-overwritten",
    # Simulated GPUs.
    "shared-gpu",
    "wrong-device",
]


@dataclass(frozen=True, repr=False)
class Finding(Problem):
    """A problem that raised no error: a `bug`, or a `caution` about something that may be meant.

    Code decides by `kind`, `level` and `ranks`; the rest is text.
    """

    kind: FindingKind
    ranks: tuple[int, ...]
    cause: str
    evidence: tuple[Evidence, ...] = ()
    advice: str = ""
    level: Level = "bug"

    def __repr__(self) -> str:
        return f"Finding({self.kind!r}, {self.cause!r})"


class Detector:
    """Looks for some kinds of finding, in bounded memory.

    Each rank's observations come in their own order, but one rank may be far ahead of another.
    """

    reads: ClassVar[tuple[type, ...]] = ()

    def add(self, rank: Rank, event: Any) -> None:
        """Take in an observation of one of the types in `reads`."""

    def findings(self, history: RunHistory) -> Iterable[Finding]:
        return ()

    def checked(self, history: RunHistory) -> Iterable[str]:
        """What was really compared in this run, such as "the replicas, at 12 steps"."""
        return ()

    def explain(self, diagnosis: Diagnosis, history: RunHistory) -> Diagnosis:
        """The diagnosis of a failure, with whatever this detector knows of its cause."""
        return diagnosis
