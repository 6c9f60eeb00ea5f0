"""What a rank reports about its loops over the data."""

from dataclasses import dataclass

from ddplab.trace.events import Group, SourceLine
from ddplab.trace.observations import ModelId, Observation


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
class DataLoop(Observation):
    """One loop over a DataLoader or a sampler, such as an epoch or an evaluation."""

    read: IndicesRead | StreamRead
    complete: bool
    site: SourceLine | None
    trained: bool
    model: ModelId | None  # what the gradients were synchronised for
    summed_over: Group | None  # the group of a sum that followed, with no backward before it
    summed_at: SourceLine | None
