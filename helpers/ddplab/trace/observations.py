"""What a rank reports besides its communication: its phases and its training."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ddplab.trace.events import Group, SourceLine

Phase = Literal["forward", "backward", "step"]
# A model in DDP, named alike on every rank: its group, and that group's position when it was made.
ModelId = tuple[Group, int]


class Span(NamedTuple):
    """One forward pass, backward pass or optimizer step. It has no `end` while it goes on."""

    phase: Phase
    start: float
    end: float | None = None


class Observation:
    """The base of the frozen dataclasses from which findings are made."""


@dataclass(frozen=True)
class Wrapped(Observation):
    """A model was wrapped in DDP."""

    model: ModelId
    parameter_names: tuple[str, ...]


@dataclass(frozen=True)
class Checksums(Observation):
    """One replica's parameters, at a moment that every rank of its group can name."""

    model: ModelId
    moment: tuple[int, int] | None  # the group's position, and steps since; None at the very end
    values: tuple[int, ...]
    steps: int  # updates so far
    after_step: bool = False
    synced: bool = True  # DDP synchronised the gradients for that step
    site: SourceLine | None = None


@dataclass(frozen=True)
class Inputs(Observation):
    """A checksum of what went into one of a replica's first training passes."""

    model: ModelId
    value: int | None  # None where it can't be told from other inputs
    site: SourceLine | None
