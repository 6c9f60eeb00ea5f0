"""Findings about the data that the ranks read: duplicates, gaps, repeats and padding."""

from collections.abc import Mapping, Sequence

from ddplab.analysis.diagnosis import Evidence, merged
from ddplab.analysis.findings.finding import Finding, FindingKind, Level
from ddplab.analysis.words import counted
from ddplab.trace.data_loops import DataLoop, IndicesRead
from ddplab.trace.events import Rank
from ddplab.trace.observations import Inputs

# Two honest shuffles of fewer samples than this agree too often to mean anything.
SHORTEST_TELLING_ORDER = 8
_FEWEST_TELLING_LABELS = 24


def about_loops(
    kind: FindingKind, loops: Mapping[Rank, DataLoop], cause: str, advice: str, level: Level = "bug"
) -> Finding:
    """A finding whose evidence is each rank's loop."""
    evidence = {rank: Evidence((rank,), "loop", own.site) for rank, own in loops.items()}
    return Finding(kind, tuple(sorted(loops)), cause, merged(evidence), advice, level)


def indexed(loops: Mapping[Rank, DataLoop]) -> list[IndicesRead]:
    """The loops' indices in rank order, if all are over datasets of one size."""
    reads = [own.read for _, own in sorted(loops.items()) if isinstance(own.read, IndicesRead)]
    return reads if len(reads) == len(loops) and len({read.size for read in reads}) == 1 else []


def count(reads: Sequence[IndicesRead]) -> tuple[int, int]:
    """How many tracked samples some rank read, and how many further reads others made of them."""
    union, total = 0, 0
    for read in reads:
        bits = int.from_bytes(read.seen)
        union, total = union | bits, total + bits.bit_count()
    return union.bit_count(), total - union.bit_count()


def _same_samples(reads: Sequence[IndicesRead], part: int, fewest: int) -> bool:
    """Whether some rank's samples (part 0) or labels (part 1) agree with an earlier rank's."""
    first_reader: dict[int, IndicesRead] = {}
    for read in reads:
        earlier = {id(found): found for index in read.samples if (found := first_reader.get(index))}
        for other in earlier.values():
            shared = sorted(read.samples.keys() & other.samples.keys())
            ours, theirs = ([each.samples[at][part] for at in shared] for each in (read, other))
            if len(shared) >= fewest and ours == theirs and len(set(ours)) > 1:
                return True
        first_reader = dict.fromkeys(read.samples, read) | first_reader
    return False


def duplicates(
    loops: Mapping[Rank, DataLoop], own_datasets: bool, same_model_inputs: bool, world_size: int
) -> Finding | None:
    """A finding if ranks read the same samples, or missed some, in one epoch.

    `loops` are those of the ranks that averaged their gradients in it. `own_datasets` says that
    their datasets are known to hold different things.
    """
    if not (reads := indexed(loops)):
        return None
    distinct, repeated = count(reads)
    first, by_sampler = reads[0], all(read.sampler == "distributed" for read in reads)
    missed = first.tracked - distinct if all(own.complete for own in loops.values()) else 0
    among = f" among the first {first.tracked}" if first.tracked < first.size else ""
    if _overlap(reads):
        # A sampler for fewer ranks may be sharing out data that only one node has.
        one_dataset = _same_samples(reads, 0, 2) or (
            not own_datasets
            and (
                (by_sampler and first.replicas >= len(reads))
                or _same_samples(reads, 1, _FEWEST_TELLING_LABELS)
            )
        )
        if not one_dataset:
            return None
        seen = f"their {distinct + repeated} reads{among} in one epoch covered {distinct} different"
        seen += " samples" + (
            f", and {missed} of the {first.tracked} were never read." if missed else "."
        )
        if not same_model_inputs and _may_be_meant(reads):
            cause = f"The ranks' samplers overlap: {seen}"
            advice = (
                "That is right for repeated augmentation, or where ranks split each sample between "
                "them. Otherwise, give every rank's sampler the same seed and its own global rank."
            )
            return about_loops("duplicate-data", loops, cause, advice, "caution")
        advice = "Neither DDP nor DataLoader shares out the data. Give it a DistributedSampler."
        if by_sampler or first.replicas > 1:
            advice = (
                "Give every rank's DistributedSampler the same seed and epoch, and its own rank."
            )
        cause = f"The ranks trained on the same data: {seen}"
        return about_loops("duplicate-data", loops, cause, advice)
    # A group may be one of several that share the data out between them, as in hybrid sharding.
    is_one_of_several = len(reads) < first.replicas <= world_size
    if by_sampler and missed > first.may_drop and not is_one_of_several:
        cause = (
            f"The ranks missed some of the data: {missed} of {'the first ' * bool(among)}"
            f"{first.tracked} samples were never read."
        )
        advice = "Check the DistributedSampler's num_replicas, rank and seed on every rank."
        return about_loops("duplicate-data", loops, cause, advice)
    return None


def _overlap(reads: Sequence[IndicesRead]) -> bool:
    """Whether the ranks' indices have more in common than padding or drawing would give them."""
    distinct, repeated = count(reads)
    same_order = len({read.order for read in reads}) == 1
    if any(read.rereads for read in reads) and not same_order:
        return False
    # Padding repeats fewer samples than there are ranks, or a batch's worth in some libraries.
    padding = len(reads) if reads[0].sampler == "distributed" else max(len(reads), distinct // 5)
    if reads[0].sampler == "custom" and distinct == reads[0].tracked and not same_order:
        padding = max(padding, len(reads) * max(read.batch_size for read in reads))
    return repeated >= padding


def is_suspect(loops: Mapping[Rank, DataLoop]) -> bool:
    """Whether `duplicates` has a finding for these loops, if the rest is as bad as it can be."""
    return duplicates(loops, False, True, 0) is not None


def _may_be_meant(reads: Sequence[IndicesRead]) -> bool:
    """Whether the samplers do share the data out, in a way of their own."""
    first = reads[0]
    is_partial = all(int.from_bytes(read.seen).bit_count() < read.tracked for read in reads)
    if first.sampler == "custom":
        return is_partial or first.replicas > 1
    return first.sampler == "distributed" and 1 < first.replicas < len(reads)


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
    if before.skipped != now.skipped:
        return False
    telling = b.reads >= SHORTEST_TELLING_ORDER
    same = a.shuffle_key == b.shuffle_key if b.sampler == "distributed" else telling
    return same and b.size > 1 and (a.size, a.order) == (b.size, b.order)


def repeated_epoch(loops: Mapping[Rank, DataLoop]) -> Finding:
    """The finding for loops of which `repeats` is true."""
    advice = "Something resets the sampler's generator before each epoch. Seed it once."
    if any(isinstance(own.read, IndicesRead) and own.read.shuffle_key for own in loops.values()):
        advice = "The order follows seed + epoch. Call sampler.set_epoch(epoch) before each epoch."
    cause = "The shuffle repeats: an epoch read the same samples in the same order as the last."
    return about_loops("epoch-repeats", loops, cause, advice)


def padding(loops: Mapping[Rank, DataLoop]) -> Finding | None:
    """A finding if an evaluation counted a sampler's padding.

    `loops` had no backward pass, and were followed by the same sum over these ranks.
    """
    if not (reads := indexed(loops)) or not all(own.complete for own in loops.values()):
        return None
    distinct, total = count(reads)[0], sum(read.reads for read in reads)
    distinct = reads[0].size if distinct == reads[0].tracked else distinct
    if not 0 < total - distinct < len(reads) or (distinct == 1 and reads[0].replicas == 1):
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
