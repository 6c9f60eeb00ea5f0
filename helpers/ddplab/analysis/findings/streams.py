"""Ranks, or a loader's workers, that read the same samples from an `IterableDataset`."""

from collections import Counter
from collections.abc import Mapping

from ddplab.analysis.diagnosis import name_ranks
from ddplab.analysis.findings.finding import Finding
from ddplab.analysis.findings.shards import SHORTEST_TELLING_ORDER, about_loops
from ddplab.trace.data_loops import DataLoop, StreamRead
from ddplab.trace.events import Rank


def duplicates(loops: Mapping[Rank, DataLoop]) -> Finding | None:
    """A finding if the streams of ranks that averaged their gradients repeat each other."""
    streams = {rank: own.read for rank, own in loops.items() if isinstance(own.read, StreamRead)}
    alike: set[Rank] = set()
    first_reader: dict[int, Rank] = {}
    for rank, stream in sorted(streams.items()):
        readers = Counter(first_reader.setdefault(row, rank) for row in _rows(stream))
        del readers[rank]
        for other, _ in readers.most_common(1):
            alike |= {rank, other} if _same_stream(stream, streams[other]) else set()
    advice = (
        "An IterableDataset runs from its start in every rank and every loader worker. It must "
        "take its own share, by rank and by get_worker_info()."
    )
    if alike:
        cause = f"The ranks trained on the same data: {name_ranks(alike)} read the same stream."
        return about_loops("duplicate-data", loops, cause, advice)
    if any(map(_workers_repeat, streams.values())):
        cause = "The ranks trained on repeated data: a loader's workers all read the same stream."
        return about_loops("duplicate-data", loops, cause, advice)
    return None


def _rows(stream: StreamRead) -> list[int]:
    return [row for batch in stream.batches for row in batch]


def _same_stream(a: StreamRead, b: StreamRead) -> bool:
    ours, theirs = _rows(a), _rows(b)
    length = min(len(ours), len(theirs))
    if ours[:length] == theirs[:length]:
        return len(set(ours[:length])) >= 3
    # In another order. Samples that recur within a stream would also recur between streams.
    unique = len(set(ours)) == len(ours) and len(set(theirs)) == len(theirs)
    return unique and length >= SHORTEST_TELLING_ORDER and 2 * len({*ours} & {*theirs}) > length


def _workers_repeat(stream: StreamRead) -> bool:
    turns = range(0, len(stream.batches), max(stream.workers, 1))  # the workers take turns
    same = all(len(set(stream.batches[turn : turn + stream.workers])) == 1 for turn in turns)
    return same and 1 < stream.workers <= len(stream.batches) and len(set(_rows(stream))) >= 3
