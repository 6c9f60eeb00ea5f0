"""Datasets in which one index stands for different samples on different ranks.

Unequal datasets alone prove nothing, since each rank may have data of its own. The proof is a
sample that two ranks hold under different indices.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ddplab.analysis.findings import shards
from ddplab.analysis.findings.finding import Finding
from ddplab.trace.data_loops import Contents, DataLoop, IndicesRead
from ddplab.trace.events import Rank

_FEWEST_MOVED = 8


class Moved(NamedTuple):
    """The samples that two ranks hold under different indices, as pairs of those indices."""

    ranks: tuple[Rank, Rank]
    indices: list[tuple[int, int]]
    compared: int


def contents_of(loops: Mapping[Rank, DataLoop]) -> dict[Rank, Contents]:
    return {
        rank: own.read.contents
        for rank, own in sorted(loops.items())
        if isinstance(own.read, IndicesRead) and own.read.contents
    }


def find_moved(samples: Mapping[Rank, Iterable[tuple[int, int]]]) -> Moved | None:
    """The first two ranks whose (index, checksum) pairs prove that their orders differ."""
    first_holder: dict[int, tuple[Rank, int]] = {}
    repeats = 0
    for rank, pairs in sorted(samples.items()):
        own = list(pairs)
        counts = Counter(checksum for _, checksum in own)
        repeats = max(repeats, len(own) - len(counts))
        by_rank: dict[Rank, list[tuple[int, int]]] = {}
        for index, checksum in own:
            other, there = first_holder.setdefault(checksum, (rank, index))
            if other != rank and there != index and counts[checksum] == 1:
                by_rank.setdefault(other, []).append((there, index))
        for other, moved in sorted(by_rank.items()):
            # A dataset may hold a sample twice. It then recurs within a rank about as often as
            # between two, or else always at the same distance.
            fewest = min(_FEWEST_MOVED, max(len(own) // 2, 4)) + 4 * repeats
            if len(moved) >= fewest and len({a - b for a, b in moved}) > max(2, len(moved) // 4):
                return Moved((other, rank), sorted(moved), len(own))
    return None


def differ(loops: Mapping[Rank, DataLoop]) -> Finding | None:
    """A finding if the ranks' first loops over a dataset show that they index it differently."""
    contents = contents_of(loops)
    stored = {rank: enumerate(array("I", own.stored)) for rank, own in contents.items()}
    delivered = {
        rank: zip(own.delivered_indices, array("I", own.delivered), strict=True)
        for rank, own in contents.items()
    }
    in_stored = find_moved(stored)
    if not (moved := in_stored or find_moved(delivered)):
        return None
    (ours, theirs), (here, there) = moved.ranks, moved.indices[0]
    seen = (
        f"rank {ours}'s sample {here} is rank {theirs}'s sample {there}, and {len(moved.indices)} "
        f"of the {moved.compared} that were compared are in different places"
    )
    advice = (
        "Every rank must build the dataset alike. Give random_split and any shuffle a generator "
        "with one seed for all ranks, and sort what comes from a set, glob or os.listdir."
    )
    pair = {rank: loops[rank] for rank in moved.ranks}
    if _share_out_indices(pair):
        cause = (
            f"One index means different samples on different ranks: {seen}. The samplers share "
            "out indices, so some samples are read twice and others never."
        )
        return shards.about_loops("datasets-differ", loops, cause, advice)
    is_guess = in_stored and contents[ours].only_positions
    model = loops[ours].model
    if model and theirs in model[0].ranks and loops[ours].trained and not is_guess:
        cause = f"The ranks' own datasets overlap, each in an order of its own: {seen}."
        advice += " Then share it out, unless the ranks are meant to train on the same samples."
        return shards.about_loops("datasets-differ", loops, cause, advice, "caution")
    return None


def _share_out_indices(pair: Mapping[Rank, DataLoop]) -> bool:
    """Whether two ranks' samplers keep out of each other's way, as if they had one dataset."""
    if not (reads := shards.indexed(pair)):
        return False
    if all(read.replicas > 1 for read in reads):
        return True
    distinct, repeated = shards.count(reads)
    return all(own.complete for own in pair.values()) and repeated <= distinct // 50
