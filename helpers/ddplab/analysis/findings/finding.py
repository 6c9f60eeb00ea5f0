"""One silent bug, laid out like a diagnosis."""

from dataclasses import dataclass
from typing import Literal

from ddplab.analysis.diagnosis import Evidence, Problem

FindingKind = Literal["replicas-diverged", "duplicate-data", "epoch-repeats", "padded-samples"]


@dataclass(frozen=True, repr=False)
class Finding(Problem):
    """A likely bug that raised no error. Code decides by `kind` and `ranks`; the rest is text."""

    kind: FindingKind
    ranks: tuple[int, ...]
    cause: str
    evidence: tuple[Evidence, ...] = ()
    advice: str = ""

    def __repr__(self) -> str:
        return f"Finding({self.kind!r}, {self.cause!r})"
