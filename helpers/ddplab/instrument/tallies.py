"""Running summaries, of bounded size, of the samples that one loop over the data reads."""

import zlib
from collections import deque
from typing import Any

import numpy
from torch.utils import data

from ddplab.instrument import checksums
from ddplab.trace.data_loops import IndicesRead, StreamRead

_SAMPLES_CHECKED = 48
_LARGEST_DATASET = 50_000_000
# NumPy is slow to get going in the middle of a training step, so indices are tallied in bulk.
_TALLIED_TOGETHER = 8192
_STREAM_BATCHES, _STREAM_ROWS = 16, 32
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class IndexTally:
    """The indices that a loop reads from a map-style dataset.

    It gives up, and has no summary, if they aren't plain positions.
    """

    is_full = False

    def __init__(self, dataset: Any, sampler: Any) -> None:
        loader_may_drop = 0
        while isinstance(sampler, data.BatchSampler):
            loader_may_drop = sampler.batch_size - 1 if sampler.drop_last else loader_may_drop
            sampler = sampler.sampler
        try:
            size = len(dataset)
        except (TypeError, NotImplementedError):
            size = 0
        self._seen = numpy.zeros(size, bool) if 0 < size <= _LARGEST_DATASET else None
        self._checked = frozenset(range(0, size, 1 + size // _SAMPLES_CHECKED))
        self._requested: deque[list[int]] = deque()  # workers fetch ahead
        self._untallied: list[int] = []
        self._reads = self._order = 0
        self._samples: dict[int, tuple[int, int | None]] = {}
        self._may_augment = not isinstance(dataset, data.TensorDataset | list | tuple)
        self._distributed = type(sampler) is data.DistributedSampler
        self._shuffled = isinstance(sampler, _RANDOM) or getattr(sampler, "shuffle", None) is True
        seed, epoch = getattr(sampler, "seed", None), getattr(sampler, "epoch", None)
        self._key = (seed, epoch) if isinstance(seed, int) and isinstance(epoch, int) else None
        replicas = sampler.num_replicas if self._distributed else 1
        sampler_may_drop = replicas - 1 if self._distributed and sampler.drop_last else 0
        self._may_drop = sampler_may_drop + loader_may_drop * replicas

    def request(self, indices: Any) -> None:
        """Note the indices that the sampler gave for a batch."""
        if self._seen is None:
            return
        if flat := _integers(indices):
            self._requested.append(flat)
        else:
            self._seen = None

    def deliver(self, batch: Any) -> None:
        """Note the batch for the oldest request, as the loader hands it over."""
        if self._seen is None or not self._requested:
            return
        indices = self._requested.popleft()
        self._untallied += indices
        if len(self._untallied) >= _TALLIED_TOGETHER:
            self._tally()
        checked = self._checked.intersection(indices)
        if checked and (parts := checksums.columns(batch)) and len(parts[0]) == len(indices):
            labelled = self._may_augment and len(parts) > 1
            for index in checked:
                row = indices.index(index)
                label = checksums.of_sample(parts[-1:], row) if labelled else None
                self._samples[index] = checksums.of_sample(parts, row), label

    def _tally(self) -> None:
        indices, self._untallied = self._untallied, []
        if self._seen is None or not indices:
            return
        if min(indices) < 0 or max(indices) >= len(self._seen):
            self._seen = None
            return
        flat = numpy.array(indices)
        self._seen[flat] = True
        self._reads += len(flat)
        self._order = zlib.crc32(flat.tobytes(), self._order)

    def summary(self) -> IndicesRead | None:
        self._tally()
        if self._seen is None:
            return None
        return IndicesRead(
            size=len(self._seen),
            reads=self._reads,
            seen=numpy.packbits(self._seen).tobytes(),
            order=self._order,
            samples=self._samples,
            distributed=self._distributed,
            shuffled=self._shuffled,
            shuffle_key=self._key,
            may_drop=self._may_drop,
        )


def _integers(indices: Any) -> list[int]:
    """A batch's indices as a list of our own, which is empty unless they are all integers."""
    if type(indices) is list and set(map(type, indices)) == {int}:
        return indices.copy()
    try:
        flat = numpy.asarray(indices).reshape(-1)
    except (ValueError, TypeError):
        return []
    return flat.tolist() if flat.dtype.kind == "i" else []


class StreamTally:
    """Checksums of the first batches that a loop reads from an `IterableDataset`."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._batches: list[tuple[int, ...]] = []

    @property
    def is_full(self) -> bool:
        return len(self._batches) >= _STREAM_BATCHES

    def request(self, indices: Any) -> None:
        """Do nothing, since a stream has no indices."""

    def deliver(self, batch: Any) -> None:
        parts = checksums.columns(batch)
        rows = range(min(len(parts[0]), _STREAM_ROWS)) if parts else ()
        self._batches.append(tuple(checksums.of_sample(parts, row) for row in rows))

    def summary(self) -> StreamRead | None:
        return StreamRead(tuple(self._batches), self._workers) if any(self._batches) else None
