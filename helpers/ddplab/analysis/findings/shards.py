"""Findings about the data that the ranks read: duplicates, gaps, repeats and padding."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from ddplab.analysis.diagnosis import Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Finding, FindingKind
from ddplab.analysis.words import counted
from ddplab.trace.data_loops import DataLoop, IndicesRead, StreamRead
from ddplab.trace.events import Rank
from ddplab.trace.observations import Inputs

# Two honest shuffles of fewer samples than this agree too often to mean anything.
_SHORTEST_TELLING_ORDER = 8
_FEWEST_TELLING_LABELS = 24


def _finding(kind: FindingKind, loops: Mapping[Rank, DataLoop], cause: str, advice: str) -> Finding:
    evidence = {rank: Evidence((rank,), "loop", own.site) for rank, own in loops.items()}
    return Finding(kind, tuple(sorted(loops)), cause, merged(evidence), advice)


def _indexed(loops: Mapping[Rank, DataLoop]) -> list[IndicesRead]:
    """The loops' indices, if all are over datasets of one size."""
    reads = [own.read for own in loops.values() if isinstance(own.read, IndicesRead)]
    return reads if len(reads) == len(loops) and len({read.size for read in reads}) == 1 else []


def _count(reads: Sequence[IndicesRead]) -> tuple[int, int]:
    """How many samples some rank read, and how many further reads other ranks made of them."""
    union, total = 0, 0
    for read in reads:
        bits = int.from_bytes(read.seen)
        union, total = union | bits, total + bits.bit_count()
    return union.bit_count(), total - union.bit_count()


def _same_dataset(a: IndicesRead, b: IndicesRead) -> bool:
    """Whether two ranks' samples show that they hold one dataset, and not one each."""
    shared = sorted(a.samples.keys() & b.samples.keys())
    for part, fewest in ((0, 2), (1, _FEWEST_TELLING_LABELS)):
        ours, theirs = ([read.samples[index][part] for index in shared] for read in (a, b))
        if len(shared) >= fewest and ours == theirs and len(set(ours)) > 1:
            return True
    return False


def duplicates(loops: Mapping[Rank, DataLoop]) -> Finding | None:
    """A finding if ranks read the same samples, or missed some, in one epoch.

    `loops` are those of the ranks that averaged their gradients in it.
    """
    if all(isinstance(own.read, StreamRead) for own in loops.values()):
        return _stream_duplicates(loops)
    if not (reads := _indexed(loops)):
        return None
    distinct, repeated = _count(reads)
    size, by_sampler = reads[0].size, all(read.distributed for read in reads)
    complete = all(own.complete for own in loops.values())
    missed = size - distinct if complete else 0
    same_order = len({read.order for read in reads}) == 1
    with_replacement = any(read.reads > int.from_bytes(read.seen).bit_count() for read in reads)
    # Padding repeats fewer samples than there are ranks, or a batch's worth in some libraries.
    if repeated >= max(len(reads), 0 if by_sampler else distinct // 5):
        known = by_sampler or any(_same_dataset(a, b) for a, b in combinations(reads, 2))
        if not known or (with_replacement and not same_order):
            return None
        cause = (
            f"The ranks trained on the same data: their {distinct + repeated} reads in one epoch "
            f"covered {distinct} different samples"
            + (f", and {missed} of the {size} were never read." if missed else ".")
        )
        advice = "Neither DDP nor DataLoader shares out the data. Give it a DistributedSampler."
        if by_sampler:
            advice = (
                "Give every rank's DistributedSampler the same seed and epoch, and its own rank."
            )
        return _finding("duplicate-data", loops, cause, advice)
    if by_sampler and missed > reads[0].may_drop:
        cause = f"The ranks missed some of the data: {missed} of {size} samples were never read."
        advice = "Check the DistributedSampler's num_replicas, rank and seed on every rank."
        return _finding("duplicate-data", loops, cause, advice)
    return None


def _stream_duplicates(loops: Mapping[Rank, DataLoop]) -> Finding | None:
    streams = {rank: own.read for rank, own in loops.items() if isinstance(own.read, StreamRead)}
    alike = {
        rank
        for pair in combinations(streams, 2)
        if _same_stream(*(streams[rank] for rank in pair))
        for rank in pair
    }
    advice = (
        "An IterableDataset runs from its start in every rank and every loader worker. It must "
        "take its own share, by rank and by get_worker_info()."
    )
    if alike:
        cause = f"The ranks trained on the same data: {name_ranks(alike)} read the same stream."
        return _finding("duplicate-data", loops, cause, advice)
    if any(map(_workers_repeat, streams.values())):
        cause = "The ranks trained on repeated data: a loader's workers all read the same stream."
        return _finding("duplicate-data", loops, cause, advice)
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
    return unique and length >= _SHORTEST_TELLING_ORDER and 2 * len({*ours} & {*theirs}) > length


def _workers_repeat(stream: StreamRead) -> bool:
    turns = range(0, len(stream.batches), max(stream.workers, 1))  # the workers take turns
    same = all(len(set(stream.batches[turn : turn + stream.workers])) == 1 for turn in turns)
    return same and 1 < stream.workers <= len(stream.batches) and len(set(_rows(stream))) >= 3


def same_inputs(inputs: Mapping[Rank, Sequence[Inputs]]) -> Finding | None:
    """A finding if the replicas' first inputs were identical, which needs no loader."""
    values = {tuple(item.value for item in own) for own in inputs.values()}
    first = next(iter(values))
    if len(inputs) < 2 or len(values) > 1 or len(first) < 2 or None in first:
        return None
    evidence = {rank: Evidence((rank,), "forward", own[0].site) for rank, own in inputs.items()}
    return Finding(
        "duplicate-data",
        tuple(sorted(inputs)),
        f"The ranks trained on the same data: their first {len(first)} inputs were identical.",
        merged(evidence),
        "Each rank needs its own share. Split the data by rank, or seed it by rank if it is drawn.",
    )


def repeats(before: DataLoop, now: DataLoop) -> bool:
    """Whether one rank's epoch was meant to be shuffled anew, and wasn't."""
    a, b = before.read, now.read
    if not (isinstance(a, IndicesRead) and isinstance(b, IndicesRead) and b.shuffled):
        return False
    telling = b.reads >= _SHORTEST_TELLING_ORDER
    same = a.shuffle_key == b.shuffle_key if b.distributed else telling
    return same and b.size > 1 and (a.size, a.order) == (b.size, b.order)


def repeated_epoch(loops: Mapping[Rank, DataLoop]) -> Finding:
    """The finding for loops of which `repeats` is true."""
    advice = "Something resets the sampler's generator before each epoch. Seed it once."
    if any(isinstance(own.read, IndicesRead) and own.read.shuffle_key for own in loops.values()):
        advice = "The order follows seed + epoch. Call sampler.set_epoch(epoch) before each epoch."
    cause = "The shuffle repeats: an epoch read the same samples in the same order as the last."
    return _finding("epoch-repeats", loops, cause, advice)


def padding(loops: Mapping[Rank, DataLoop]) -> Finding | None:
    """A finding if an evaluation counted a sampler's padding.

    `loops` had no backward pass, and were followed by the same sum over these ranks.
    """
    if not (reads := _indexed(loops)) or not all(own.complete for own in loops.values()):
        return None
    distinct, total = _count(reads)[0], sum(read.reads for read in reads)
    if not 0 < total - distinct < len(reads) or (distinct == 1 and not reads[0].distributed):
        return None
    extra = total - distinct
    evidence = {rank: Evidence((rank,), "sum", own.summed_at) for rank, own in loops.items()}
    return Finding(
        "padded-samples",
        tuple(sorted(loops)),
        f"Padding may be counted in an evaluation: the ranks read {total} samples from a dataset "
        f"of {reads[0].size}, with {counted(extra, 'repeat')}, and added up their results.",
        merged(evidence),
        "Unless you leave the repeats out, the total is off. Shard without padding for evaluation.",
        "caution",
    )
