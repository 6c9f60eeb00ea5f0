"""What a rank reports about its loops over the data."""

from dataclasses import dataclass
from typing import Literal

from ddplab.trace.events import Group, SourceLine
from ddplab.trace.observations import ModelId, Observation

# Reads are counted index by index only below this, so that a report stays small.
TRACKED_INDICES = 1 << 18

# torch's DistributedSampler itself, another of torch's samplers, or one from anywhere else.
SamplerKind = Literal["distributed", "plain", "custom"]


@dataclass(frozen=True)
class Contents:
    """What some of a dataset's indices stand for. Checksums are `array("I")`s, as bytes."""

    stored: bytes  # of the first entries of the lists and tensors that the dataset holds
    only_positions: bool  # those entries are a `Subset`'s indices into data that can't be seen
    delivered: bytes  # of the first samples that the loader delivered
    delivered_indices: tuple[int, ...]


@dataclass(frozen=True)
class IndicesRead:
    """The indices that one loop read from a map-style dataset."""

    size: int  # of the dataset
    reads: int
    seen: bytes  # a bit for each tracked index
    rereads: bool  # some tracked index was read twice
    order: int  # a checksum of the sequence
    batch_size: int
    # For a few indices: checksums of the sample, and of its label where the rest may be augmented.
    samples: dict[int, tuple[int, int | None]]
    contents: Contents | None  # only in the first loop over a dataset
    sampler: SamplerKind
    replicas: int  # how many ranks the sampler says that it shares the data among
    shuffled: bool
    shuffle_key: tuple[int, int] | None  # the sampler's seed and epoch, where it has them
    may_drop: int  # how many samples all ranks' drop_last options could account for

    @property
    def tracked(self) -> int:
        return min(self.size, TRACKED_INDICES)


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
    number: int  # among the loops at this line over data of this size, from 1
    skipped: int  # how many of those were not watched
    times: tuple[float, float]  # of its start and its end
    trained: bool
    without_grad: bool
    model: ModelId | None  # what the gradients were synchronised for
    summed_over: Group | None  # the group of a sum that followed, with no backward before it
    summed_at: SourceLine | None
    combined: bool  # by any call that could bring the ranks' results together, before a backward
