"""Running summaries, of bounded size, of the samples that one loop over the data reads."""

import zlib
from array import array
from collections import deque
from typing import Any

import numpy
from torch.utils import data

from ddplab.instrument import checksums, dataset_contents
from ddplab.trace.data_loops import (
    TRACKED_INDICES,
    Contents,
    IndicesRead,
    SamplerKind,
    StreamRead,
)

_SAMPLES_CHECKED = 48
_BATCHES_CHECKED = 64
# NumPy is slow to get going in the middle of a training step, so indices are tallied in bulk.
_TALLIED_TOGETHER = 8192
_STREAM_BATCHES, _STREAM_ROWS = 16, 32
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_PLAIN = (*_RANDOM, data.SequentialSampler, data.BatchSampler)


def describe_sampler(sampler: Any) -> dict[str, Any]:
    """The fields of `IndicesRead` that follow from a sampler and those that it wraps."""
    kind: SamplerKind = "plain"
    replicas, loader_may_drop = 1, 0
    for _ in range(8):  # wrappers might form a circle
        own = dataset_contents.attributes(sampler)
        if type(sampler) is data.DistributedSampler and kind == "plain":
            kind = "distributed"
        elif type(sampler) not in _PLAIN:
            kind = "custom"
        if type(count := own.get("num_replicas", own.get("num_processes"))) is int:
            replicas = max(replicas, count)
        if type(sampler) is data.BatchSampler and sampler.drop_last:
            loader_may_drop = sampler.batch_size - 1
        inner = own.get("batch_sampler", own.get("sampler"))
        if inner is None or not isinstance(sampler, data.BatchSampler):
            break
        sampler = inner
    seed, epoch = own.get("seed"), own.get("epoch")
    sampler_may_drop = replicas - 1 if own.get("drop_last") is True else 0
    return {
        "sampler": kind,
        "replicas": replicas,
        "shuffled": isinstance(sampler, _RANDOM) or own.get("shuffle") is True,
        "shuffle_key": (seed, epoch) if type(seed) is int and type(epoch) is int else None,
        "may_drop": sampler_may_drop + loader_may_drop * replicas,
    }


class IndexTally:
    """The indices that a loop reads from a map-style dataset of `size` samples.

    It gives up, and has no summary, if they aren't plain positions. In the `first` loop over a
    dataset, it also notes what the indices stand for.
    """

    is_full = False

    def __init__(self, dataset: Any, size: int, sampler: Any, first: bool = False) -> None:
        self._size = size
        tracked = min(size, TRACKED_INDICES)
        self._seen = numpy.zeros(tracked, bool) if size else None
        self._checked = frozenset(range(0, tracked, 1 + tracked // _SAMPLES_CHECKED))
        self._requested: deque[list[int]] = deque()  # workers fetch ahead
        self._untallied: list[int] = []
        self._reads = self._tracked_reads = self._order = self._batch_size = 0
        self._samples: dict[int, tuple[int, int | None]] = {}
        self._may_augment = not isinstance(dataset, data.TensorDataset | list | tuple)
        self._sampler = describe_sampler(sampler)
        self._stored = dataset_contents.stored(dataset, size) if first and size else None
        self._delivered: dict[int, int] = {}
        self._batches_to_check = _BATCHES_CHECKED if first else 0

    def ignore_samples(self) -> None:
        """Look only at the indices from now on."""
        self._checked, self._batches_to_check = frozenset(), 0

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
        self._batch_size = self._batch_size or len(indices)
        self._untallied += indices
        if len(self._untallied) >= _TALLIED_TOGETHER:
            self._tally()
        if self._batches_to_check or not self._checked.isdisjoint(indices):
            self._check_samples(batch, indices)

    def _check_samples(self, batch: Any, indices: list[int]) -> None:
        parts = checksums.columns(batch)
        if not parts or len(parts[0]) != len(indices):
            self.ignore_samples()
            return
        labelled = self._may_augment and len(parts) > 1
        rows = [indices.index(index) for index in self._checked.intersection(indices)]
        if rows:
            whole = dataset_contents.of_rows(parts, rows)
            labels = dataset_contents.of_rows(parts[-1:], rows) if labelled else []
            for place, checksum in enumerate(whole):
                self._samples[indices[rows[place]]] = checksum, labels[place] if labels else None
        if self._batches_to_check:
            wanted = dataset_contents.rows_to_compare(self._size) - len(self._delivered)
            found = dataset_contents.of_rows(parts, list(range(min(wanted, len(indices)))))
            self._delivered.update(zip(indices, found, strict=False))
            self._batches_to_check = self._batches_to_check - 1 if wanted > len(indices) else 0

    def _tally(self) -> None:
        indices, self._untallied = self._untallied, []
        if self._seen is None or not indices:
            return
        if min(indices) < 0 or max(indices) >= self._size:
            self._seen = None
            return
        flat = numpy.array(indices)
        tracked = flat[flat < len(self._seen)]
        self._seen[tracked] = True
        self._reads += len(flat)
        self._tracked_reads += len(tracked)
        self._order = zlib.crc32(flat.tobytes(), self._order)

    def summary(self) -> IndicesRead | None:
        self._tally()
        if self._seen is None:
            return None
        delivered = array("I", self._delivered.values()).tobytes(), tuple(self._delivered)
        return IndicesRead(
            size=self._size,
            reads=self._reads,
            seen=numpy.packbits(self._seen).tobytes(),
            rereads=self._tracked_reads > int(self._seen.sum()),
            order=self._order,
            batch_size=self._batch_size,
            samples=self._samples,
            contents=Contents(*self._stored, *delivered) if self._stored else None,
            **self._sampler,
        )


def _integers(indices: Any) -> list[int]:
    """A batch's indices as a list of our own, which is empty unless they are all integers."""
    if type(indices) is list and set(map(type, indices)) == {int}:
        return indices.copy()
    if checksums.is_ordinary(indices):
        indices = indices.tolist()
    is_array = isinstance(indices, numpy.ndarray | numpy.integer)
    if not is_array and type(indices) not in (int, list, tuple, range):
        return []  # converting it would run the program's code
    try:
        flat = numpy.asarray(indices).reshape(-1)
    except (ValueError, TypeError, RuntimeError):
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
