"""What a rank reports besides its communication: its phases and its training."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ddplab.trace.events import Group, Shape, SourceLine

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
class Unfrozen(Observation):
    """These parameters were frozen when the model was wrapped, and now get gradients."""

    model: ModelId
    parameter_names: tuple[str, ...]


@dataclass(frozen=True)
class Averaged(Observation):
    """The program averages this model's parameters itself, as local SGD does."""

    model: ModelId


@dataclass(frozen=True)
class StateTensor:
    """A parameter or a buffer that is trained, and that DDP doesn't look after."""

    name: str
    shape: Shape
    site: SourceLine | None  # where its module is called, or else where it is stepped
    may_be_local: bool  # there is a sign that each rank is meant to have its own


@dataclass(frozen=True)
class Unwrapped(Observation):
    """The state that trains along with one optimizer outside DDP, with its first checksums.

    Its later `Checksums` have this `model`, whose position is negative.
    """

    model: ModelId
    tensors: tuple[StateTensor, ...]
    values: tuple[int, ...]
    beside_synced_model: bool


@dataclass(frozen=True)
class Checksums(Observation):
    """One replica's parameters, at a moment that every rank of its group can name."""

    model: ModelId
    moment: tuple[int, int] | None  # the group's position, and steps since; None at the very end
    values: tuple[int, ...]
    steps: int  # updates so far
    after_step: bool = False
    synced: bool = True  # DDP synchronised the gradients for every step since the last report
    site: SourceLine | None = None


@dataclass(frozen=True)
class NotFinite(Observation):
    """The first NaN or infinity that a rank saw."""

    step: int
    what: Literal["loss", "gradient", "parameters"]
    site: SourceLine | None
    lasting: bool  # training didn't recover


@dataclass(frozen=True)
class OptimizerUse(Observation):
    """How one optimizer has been used so far. A later report replaces an earlier one."""

    number: int
    site: SourceLine | None  # where it was made
    tensors: int
    steps: int = 0
    step_site: SourceLine | None = None
    passes_before_step: int = 0  # backward passes that left gradients for its first step
    stale: int = 0  # its tensors that have had no gradient, and are in no model that runs
    left_out: str | None = None  # a parameter that gets gradients, and is in no optimizer
    steps_not_zeroed: int = 0  # all of its watched steps after the first, or 0


@dataclass(frozen=True)
class RandomStates(Observation):
    """Checksums of the global generators that were drawn from in each of a few steps."""

    model: ModelId
    states: dict[str, tuple[int, ...]]
    site: SourceLine | None


@dataclass(frozen=True)
class Inputs(Observation):
    """A checksum of what went into one of a replica's first training passes."""

    model: ModelId
    value: int | None  # None where it can't be told from other inputs
    site: SourceLine | None
