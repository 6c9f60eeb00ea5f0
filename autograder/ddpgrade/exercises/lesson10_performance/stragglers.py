"""Batches of unequal cost, arranged so that no swap between two steps would shorten the epoch."""

from itertools import pairwise, permutations
from numbers import Integral
from typing import Any

from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import brief


@exercise(
    hints=[
        "A step costs as much as its costliest batch, so its other batches add nothing. Which "
        "ones would you put in the same step as the costliest of all?",
        "Batches of similar cost belong in the same step, on different ranks. Every rank has all "
        "the costs, so each can work out the same order alone.",
        "Sort the indices by cost, with `sorted(range(len(costs)), key=...)`, and deal them out "
        "with a stride, as the sampler of lesson 3 does.",
    ],
)
def balanced_batches(trial: Trial) -> None:
    def different_costs(steps: int) -> list[float]:
        """Without ties the test by swaps is exact. These are too large to pass for indices."""
        count = steps * trial.world_size
        return [count + 100 + extra for extra in trial.randperm(20 * count)[:count]]

    cases = [different_costs(4), different_costs(trial.randint(7, 11))]
    tied = different_costs(4)[:4] * trial.world_size  # each cost fills a step, so none need wait
    cases.append([tied[i] for i in trial.randperm(len(tied))])
    cases.append([cost / 1000 for cost in different_costs(5)])  # in seconds, say
    for costs, plans in zip(cases, trial.call_each((costs,) for costs in cases), strict=True):
        expect_type(plans, list, "a list of indices")
        _judge_shares(costs, plans)
        steps = [[costs[index] for index in step] for step in zip(*plans, strict=True)]
        if len(set(costs)) == len(costs):
            _judge_swaps(steps)
        elif any(min(step) < max(step) for step in steps):
            seen = f"By rank, the steps have costs {steps}. No rank need wait in any of them."
            raise Wrong("the epoch could be shorter when some batches cost the same.", seen)


def _judge_shares(costs: list[float], plans: list[list[Any]]) -> None:
    for rank, plan in enumerate(plans):
        if plan and all(isinstance(item, Integral) and item in costs for item in plan):
            raise Wrong("it returns costs, not indices.", f"Rank {rank} returned {brief(plan)}.")
        for item in plan:
            if not isinstance(item, Integral) or item not in range(len(costs)):
                seen = f"There are {len(costs)} batches, and rank {rank}'s list has {brief(item)}."
                raise Wrong("the list must hold indices into `costs`.", seen)
    lengths = [len(plan) for plan in plans]
    mistake = "the ranks take different numbers of steps, which would hang."
    expect(len(set(lengths)) == 1, mistake, f"They got {lengths} batches.")
    for index, cost in enumerate(costs):
        if (count := sum(plan.count(index) for plan in plans)) != 1:
            seen = f"Batch {index} of {len(costs)} is used {count} times by the {len(plans)} ranks."
            alike = [i for i, other in enumerate(costs) if other == cost]
            tie = f"Batches {alike} all cost {cost}. Can it tell them apart?" if alike[1:] else ""
            raise Wrong("every batch must be used exactly once.", seen, tie)


def _judge_swaps(steps: list[list[float]]) -> None:
    for (i, dear), (j, cheap) in permutations(enumerate(steps, 1), 2):
        if max(dear) > max(cheap) > min(dear):
            raise Wrong(
                "the epoch could be shorter." + _pattern(steps),
                f"By rank, step {i} has costs {dear} and step {j} has {cheap}.",
                f"Swapping {min(dear)} and {max(cheap)} would shorten step {j}, and leave step "
                f"{i} as long as it is.",
            )


def _pattern(steps: list[list[float]]) -> str:
    by_rank = sorted(sorted(costs) for costs in zip(*steps, strict=True))
    if all(a[-1] < b[0] for a, b in pairwise(by_rank)):
        return " One rank gets all the costly batches."
    if all(max(a) < min(b) for a, b in pairwise(zip(*by_rank, strict=True))):
        return " The shares are good, but the ranks go through them in different orders."
    return ""
