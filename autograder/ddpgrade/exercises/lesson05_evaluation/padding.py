"""Removing padding: from a sampler's indices, and from rows that were padded to be gathered."""

import operator
from collections import Counter
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ddpgrade.exercises.lesson05_evaluation import cases
from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import brief, listed

UNEQUAL_ROOM = Crash(
    raised("invalid tensor size"),
    "the tensors in one all_gather have different shapes.",
    "Room of each rank's own size is not enough. Gloo wants one shape for the tensor that "
    "is sent and for all that receive.",
    show="all",
)


def _trim(answer: Answer, sampler: DistributedSampler[int]) -> Any:
    kept = answer(sampler)
    # A generator can't be sent back, and its name is all that the verdict needs.
    return type(kept) if hasattr(kept, "__next__") else kept


@exercise(
    hints=[
        "Padding is added at the end of the list, before it is dealt. Which places in that list "
        "hold padding, if the dataset has n samples?",
        "Every place from n on. A rank's first index comes from place `rank`, and each further "
        "one from `world_size` places later. An index's value tells you nothing.",
        "Enumerate the sampler, and keep its k-th index if rank + k * world_size is below "
        "len(sampler.dataset).",
    ],
)
def drop_padding(trial: Trial) -> None:
    sizes = [*cases.dataset_sizes(trial), *cases.small_sizes(trial)]
    seed = trial.randint(0, 999)

    def samplers(data: Any, shuffle: bool) -> PerRank[DistributedSampler[int]]:
        ranks = trial.ranks
        return PerRank(DistributedSampler(data, len(ranks), rank, shuffle, seed) for rank in ranks)

    by_case = [(samplers(range(size), shuffle),) for shuffle in (False, True) for size in sizes]
    for (by_rank,), results in zip(by_case, trial.run_each(_trim, by_case), strict=True):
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
        "all_gather needs tensors of one shape. What must a rank know about the others before it "
        "can make such a tensor, and again before it can undo that?",
        "Gather twice: first the lengths, which are one number each, and then the rows, padded "
        "to the greatest length.",
        "Make the padded tensor with rows.new_zeros(longest, *rows.shape[1:]), and copy the rows "
        "into its start. After the second all_gather, cut each piece to its rank's length and "
        "join them with torch.cat.",
    ],
)
def gather_rows(trial: Trial) -> None:
    def floats(sizes: list[int], *shape: int) -> PerRank[torch.Tensor]:
        return PerRank(trial.randn(size, *shape) for size in sizes)

    width = trial.randint(2, 5)
    with_zeros = floats(trial.uneven_sizes(2), width)
    for piece in with_zeros:
        piece[-1] = 0  # real rows that look like padding
    usual = [
        floats(trial.uneven_sizes(), width),
        with_zeros,
        PerRank((piece * 1000).long() + 2**40 for piece in floats(trial.uneven_sizes())),
        floats([3] * trial.world_size, 2, width),
        floats(trial.uneven_sizes(), width, 2),
    ]
    sparse = [floats([0, *trial.uneven_sizes()[1:]], width), floats([0] * trial.world_size, width)]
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
        missing = len(joined) - len(result)
        expect(missing >= 0, "the padding is still there.", seen)
        if missing == len(pieces) and not pieces[0][-1:].any():
            advice = "Some real rows are all zeros. Only a length can say where padding begins."
            raise Wrong("it takes real rows for padding.", seen, advice)
        if missing and torch.equal(result, pieces[rank]):
            raise Wrong("a rank returns only its own rows.", seen)
        expect(not missing, "rows are missing.", seen)
        if torch.equal(result, joined):
            continue
        if sorted(result.tolist()) == sorted(joined.tolist()):
            raise Wrong("the rows are out of order.", seen, "Rank 0's come first, then rank 1's.")
        raise Wrong("the values have changed.", seen, "Did they pass through another dtype?")
