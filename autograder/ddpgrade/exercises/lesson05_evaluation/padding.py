"""Telling a sampler's padding from its real samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DistributedSampler

from ddpgrade.exercises.lesson05_evaluation.cases import dataset_sizes, small_sizes
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief, counted


@dataclass(frozen=True)
class _Deal:
    size: int
    shuffle: bool
    seed: int

    def sampler(self, ranks: int | None = None, rank: int | None = None) -> DistributedSampler[int]:
        dataset: Any = range(self.size)
        return DistributedSampler(dataset, ranks, rank, shuffle=self.shuffle, seed=self.seed)


def _trim_each(answer: Answer, deals: Sequence[_Deal]) -> list[Any]:
    results = [answer(deal.sampler()) for deal in deals]
    # A generator can't travel, and its name is all that the verdict needs.
    return [type(result) if hasattr(result, "__next__") else result for result in results]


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
    sizes = [*dataset_sizes(trial), *small_sizes(trial)]
    seed = trial.randint(0, 999)
    deals = [_Deal(size, shuffle, seed) for shuffle in (False, True) for size in sizes]
    by_rank = trial.run(_trim_each, deals).results
    for deal, results in zip(deals, zip(*by_rank, strict=True), strict=True):
        expect_type(results, list, "a list")
        _judge(deal, results)


def _judge(deal: _Deal, results: Sequence[list[Any]]) -> None:
    world_size = len(results)
    shards = [list(deal.sampler(world_size, rank)) for rank in range(world_size)]
    given = f"With {counted(deal.size, 'sample')} on {counted(world_size, 'rank')}"
    given += ", shuffled" * deal.shuffle
    for rank, (shard, kept) in enumerate(zip(shards, results, strict=True)):
        if others := [index for index in kept if not isinstance(index, int)]:
            raise Wrong("the indices must be ints.", f"Rank {rank} has {brief(others[0])}.")
        seen = f"{given}, rank {rank}'s sampler yields {shard}, and it returned {kept}."
        if not set(kept) <= set(shard):
            raise Wrong("it returns indices that aren't in this rank's shard.", seen)
        if kept != [index for index in shard if index in kept]:
            raise Wrong("the indices aren't in the sampler's order.", seen)

    reads = Counter(index for kept in results for index in kept)
    table = [
        f"  rank {rank} kept {len(kept)} of {shard}"
        + "".join(f", dropping {index}" for index in shard if index not in kept)
        for rank, (shard, kept) in enumerate(zip(shards, results, strict=True))
    ]
    if lost := [index for index in range(deal.size) if not reads[index]]:
        if sum(lost[0] in shard for shard in shards) > 1:
            raise Wrong(
                "it drops the original along with its repeat.",
                f"{given}, no rank kept sample {lost[0]}:",
                *table,
                "The two have the same value. What tells them apart?",
            )
        raise Wrong("it drops a real sample.", f"{given}, no rank kept sample {lost[0]}:", *table)
    if repeated := [index for index, count in reads.items() if count > 1]:
        seen = f"{given}, sample {repeated[0]} still counts {reads[repeated[0]]} times:"
        if list(results) == shards:
            raise Wrong(
                "it drops nothing.",
                seen,
                *table,
                "Only its place in the padded list marks a repeat, and places count from 0.",
            )
        raise Wrong("some of the padding is left.", seen, *table)
    if any(kept != shard[: len(kept)] for shard, kept in zip(shards, results, strict=True)):
        raise Wrong(
            "it drops the original and keeps the repeat.",
            f"{given}:",
            *table,
            "The padding is dealt last.",
        )
