"""Removing padding: from a sampler's indices, and from rows that were padded to be gathered."""

import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ddpgrade.exercises.lesson05_evaluation import cases
from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import brief, listed

FILLERS = (0, -1, math.nan, math.inf, -math.inf)  # what rows may be padded with
UNEQUAL_ROOM = Crash(
    raised("invalid tensor size"),
    "the tensors in one all_gather have different shapes.",
    "Room of each rank's own size is not enough. Gloo wants one shape for the tensor that "
    "is sent and for all that receive.",
    show="all",
)


@exercise(
    hints=[
        "Padding is added at the end of the sampler's full list, before that is dealt out to the "
        "ranks. Which places in that list hold padding, if the dataset has n samples?",
        "Every place from n on. A rank's first index comes from place `rank`, and each further "
        "one from `world_size` places later. An index's value tells you nothing.",
        "Enumerate the sampler, and keep its `k`-th index if `rank + k * world_size` is below "
        "`len(sampler.dataset)`.",
    ],
)
def drop_padding(trial: Trial) -> None:
    sizes = [*cases.dataset_sizes(trial), *cases.small_sizes(trial)]
    seed, epoch = trial.randint(0, 999), trial.randint(1, 9)

    def sampler(size: int, rank: int, shuffle: bool) -> DistributedSampler[int]:
        data: Any = range(100, 100 + size)  # items that can't be taken for indices
        made: DistributedSampler[int] = DistributedSampler(
            data, trial.world_size, rank, shuffle, seed
        )
        made.set_epoch(epoch)
        return made

    by_case = [
        (PerRank(sampler(size, rank, shuffle) for rank in trial.ranks),)
        for shuffle in (False, True)
        for size in sizes
    ]
    for (by_rank,), results in zip(by_case, trial.call_each(by_case), strict=True):
        expect_type(results, list)
        _judge_indices(by_rank, results)


def _judge_indices(samplers: list[Any], results: list[list[Any]]) -> None:
    size, shards = len(samplers[0].dataset), list(map(list, samplers))
    given = cases.describe(size, len(shards)) + ", shuffled" * samplers[0].shuffle
    table = []
    for rank, (shard, kept) in enumerate(zip(shards, results, strict=True)):
        if others := [index for index in kept if not isinstance(index, int)]:
            raise Wrong("the indices must be ints.", f"Rank {rank} has {brief(others[0])}.")
        seen = f"{given}, rank {rank}'s sampler yields {shard}, and it returned {kept}."
        expect(
            set(kept) <= set(shard), "it returns indices that aren't in this rank's shard.", seen
        )
        in_order = [index for index in shard if index in kept]
        expect(kept == in_order, "the indices aren't in the sampler's order.", seen)
        dropped = "".join(f", dropping {index}" for index in shard if index not in kept)
        table.append(f"  rank {rank} kept {len(kept)} of {shard}{dropped}")

    reads = Counter(index for kept in results for index in kept)
    if lost := [index for index in range(size) if not reads[index]]:
        seen = f"{given}, no rank kept sample {lost[0]}:"
        if sum(lost[0] in shard for shard in shards) > 1:
            advice = "The two have the same value. What tells them apart?"
            raise Wrong("it drops the original along with its repeat.", seen, *table, advice)
        raise Wrong("it drops a real sample.", seen, *table)
    if repeated := [index for index, count in reads.items() if count > 1]:
        seen = f"{given}, sample {repeated[0]} still counts {reads[repeated[0]]} times:"
        advice = "Only its place in the padded list marks a repeat, and places count from 0."
        expect(results != shards, "it drops nothing.", seen, *table, advice)
        raise Wrong("some of the padding is left.", seen, *table)
    if any(kept != shard[: len(kept)] for shard, kept in zip(shards, results, strict=True)):
        advice = "The padding is dealt last."
        raise Wrong("it drops the original and keeps the repeat.", f"{given}:", *table, advice)


@exercise(
    hints=[
        "`all_gather` needs tensors of one shape. What must a rank know about the others' tensors "
        "to pad its own to that shape, and later to remove the padding from theirs?",
        "Gather twice: first the lengths, which are one number each, and then the rows, padded to "
        "the greatest length.",
        "Make the padded tensor with `rows.new_zeros(longest, *rows.shape[1:])`, and copy the "
        "rows into its start. After the second `all_gather`, cut each piece to its rank's length "
        "and join them with `torch.cat`.",
    ],
)
def gather_rows(trial: Trial) -> None:
    def floats(sizes: list[int], *shape: int) -> PerRank[torch.Tensor]:
        return PerRank(trial.randn(size, *shape) for size in sizes)

    def ending_in(filler: float) -> PerRank[torch.Tensor]:
        """Pieces whose last rows are real, but look like padding."""
        pieces = floats(trial.uneven_sizes(2), width)
        for piece in pieces:
            piece[-1] = filler
        return pieces

    def uneven(convert: Callable[[torch.Tensor], torch.Tensor]) -> PerRank[torch.Tensor]:
        return PerRank(map(convert, floats(trial.uneven_sizes())))

    width = trial.randint(2, 5)
    rising = sorted(trial.uneven_sizes(6))  # long enough for a row to show behind the padding
    usual = [
        floats(rising, width),
        floats([*rising[:0:-1], 1], width, 2),
        *map(ending_in, FILLERS),
        # No one dtype holds both of the next two.
        uneven(lambda piece: (piece * 1000).long() + 2**60),
        uneven(lambda piece: piece.double() / 3),
        uneven(torch.Tensor.half),
        uneven(lambda piece: piece > 0),
        floats([3] * trial.world_size, 2, width),
    ]
    sparse = [
        floats(sizes, width) for sizes in ([0, *rising[1:]], [*rising[1:], 0], [0] * len(rising))
    ]
    mistake = "it fails when a rank has no rows."
    cases.judge_cases(trial, operator.call, _judge_rows, usual, sparse, mistake, [UNEQUAL_ROOM])
    if pickled := [call for calls in trial.trace for call in calls if call.is_object_collective]:
        seen = f"Rank {pickled[0].rank} called {pickled[0].origin}."
        raise Wrong("it pickles the rows.", f"{seen} Here, use collectives on tensors.")


def _judge_rows(pieces: list[torch.Tensor], results: list[Any]) -> None:
    expect_type(results, torch.Tensor, "one tensor", "torch.cat joins a list of them.")
    joined = torch.cat(pieces)
    given = f"The ranks hold {listed(map(len, pieces))} rows, which make {brief(joined)}."
    for rank, result in enumerate(results):
        seen = f"{given} Rank {rank} returned {brief(result)}."
        if result.dim() != joined.dim() or result.shape[1:] != joined.shape[1:]:
            raise Wrong("the rows have changed shape.", seen)
        if result.dtype != joined.dtype:
            raise Wrong("the dtype has changed.", seen, "A new tensor is float32 unless you say.")
        if not _same(result, joined):
            raise _wrong_rows(pieces, rank, result, seen)


def _wrong_rows(pieces: list[torch.Tensor], rank: int, result: torch.Tensor, seen: str) -> Wrong:
    """The verdict on a result whose rows have the right shape and dtype."""
    joined, longest = torch.cat(pieces), max(map(len, pieces))
    if len(result) > len(joined):
        padded = len(result) == longest * len(pieces)
        return Wrong("the padding is still there." if padded else "there are too many rows.", seen)
    if len(result) < len(joined):
        if _same(result, pieces[rank]):
            return Wrong("a rank returns only its own rows.", seen)
        for filler in FILLERS:
            real = [not _same(row.double(), torch.full(row.shape, filler)) for row in joined]
            if _same(result, joined[real]):
                advice = (
                    f"Some real rows are all {filler}. Only a length can say where padding begins."
                )
                return Wrong("it takes real rows for padding.", seen, advice)
        return Wrong("rows are missing.", seen)
    if sorted(map(str, result.tolist())) == sorted(map(str, joined.tolist())):
        return Wrong("the rows are out of order.", seen, "Rank 0's come first, then rank 1's.")
    first = next(i for i, row in enumerate(joined) if not _same(result[i], row))
    where = f"Row {first} is {brief(result[first].tolist())}, not {brief(joined[first].tolist())}."
    # Where each row would be if the padded pieces were joined, and only the end cut off.
    places = [at * longest + i for at, piece in enumerate(pieces) for i in range(len(piece))]
    kept = [place for place in places if place < len(result)]
    if places[first] != first and kept[-1] > first and _same(result[kept], joined[: len(kept)]):
        advice = "Once the pieces are joined, is all the padding at the end?"
        return Wrong("it keeps padding and cuts off real rows.", seen, where, advice)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.int64, torch.int32):
        if _same(result, joined.to(dtype).to(joined.dtype)):
            return Wrong("the values have changed.", seen, "Did they pass through another dtype?")
    return Wrong("some rows are not the ones that belong there.", seen, where)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Like `torch.equal`, but nan equals nan."""
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
