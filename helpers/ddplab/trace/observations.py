"""What a rank reports besides its communication: its phases, its replicas and its data."""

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


@dataclass(frozen=True)
class Wrapped:
    """A model was wrapped in DDP."""

    model: ModelId
    parameter_names: tuple[str, ...]


@dataclass(frozen=True)
class Checksums:
    """One replica's parameters, at a moment that every rank of its group can name."""

    model: ModelId
    moment: tuple[int, int] | None  # the group's position, and steps since; None at the very end
    values: tuple[int, ...]
    steps: int  # updates so far
    after_step: bool = False
    synced: bool = True  # DDP synchronised the gradients for that step
    site: SourceLine | None = None


@dataclass(frozen=True)
class Inputs:
    """A checksum of what went into one of a replica's first training passes."""

    model: ModelId
    value: int | None  # None where it can't be told from other inputs
    site: SourceLine | None


@dataclass(frozen=True)
class IndicesRead:
    """The indices that one loop read from a map-style dataset."""

    size: int  # of the dataset
    reads: int
    seen: bytes  # a bit for each index
    order: int  # a checksum of the sequence
    # For a few indices: checksums of the sample, and of its label where the rest may be augmented.
    samples: dict[int, tuple[int, int | None]]
    distributed: bool  # by torch's DistributedSampler itself
    shuffled: bool
    shuffle_key: tuple[int, int] | None  # the sampler's seed and epoch, where it has them
    may_drop: int  # how many samples all ranks' drop_last options could account for


@dataclass(frozen=True)
class StreamRead:
    """Checksums of the samples in the first batches of a loop over an `IterableDataset`."""

    batches: tuple[tuple[int, ...], ...]
    workers: int


@dataclass(frozen=True)
class DataLoop:
    """One loop over a DataLoader or a sampler, such as an epoch or an evaluation."""

    read: IndicesRead | StreamRead
    complete: bool
    site: SourceLine | None
    trained: bool
    model: ModelId | None  # what the gradients were synchronised for
    summed_over: Group | None  # the group of a sum that followed, with no backward before it
    summed_at: SourceLine | None


Observation = Span | Wrapped | Checksums | Inputs | DataLoop
