"""Batches of unequal cost, arranged so that no swap between two steps would shorten the epoch."""

import itertools
from numbers import Integral
from typing import Any

import torch

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief


def _arrange_each(answer: Answer, cases: list[list[int]]) -> list[Any]:
    return [answer(list(costs)) for costs in cases]


def _costs(trial: Trial, steps: int) -> list[int]:
    """All different, which makes the test by swaps exact, and too large to pass for indices."""
    count = steps * trial.world_size
    return (count + 100 + torch.randperm(20 * count, generator=trial.generator)[:count]).tolist()


def _tied_costs(trial: Trial, steps: int) -> list[int]:
    """Each cost fills exactly one step, so in the shortest epoch no rank ever waits."""
    costs = torch.tensor(_costs(trial, steps)[:steps]).repeat(trial.world_size)
    return costs[torch.randperm(len(costs), generator=trial.generator)].tolist()


@exercise(
    hints=[
        "A step costs as much as its costliest batch, so the other batches in it ride for free. "
        "Which ones would you send along with the costliest of all?",
        "Batches of similar cost belong in the same step, on different ranks. Every rank has all "
        "the costs, so each can work out the same order alone.",
        "Sort the indices by cost, with sorted(range(len(costs)), key=...), and deal them out "
        "with a stride, as the sampler of lesson 3 does.",
    ],
)
def balanced_batches(trial: Trial) -> None:
    cases = [_costs(trial, 4), _costs(trial, trial.randint(7, 11)), _tied_costs(trial, 4)]
    by_rank = trial.run(_arrange_each, cases).results
    for costs, plans in zip(cases, zip(*by_rank, strict=True), strict=True):
        expect_type(plans, list, "a list of indices")
        _judge_shares(costs, plans)
        steps = [[costs[index] for index in step] for step in zip(*plans, strict=True)]
        (_judge_steps if len(set(costs)) == len(costs) else _judge_tied_steps)(steps)


def _judge_shares(costs: list[int], plans: tuple[list[Any], ...]) -> None:
    for rank, plan in enumerate(plans):
        if plan and all(isinstance(item, Integral) and item in costs for item in plan):
            raise Wrong("it returns costs, not indices.", f"Rank {rank} returned {brief(plan)}.")
        for item in plan:
            if not isinstance(item, Integral) or item not in range(len(costs)):
                raise Wrong(
                    "the list must hold indices into `costs`.",
                    f"There are {len(costs)} batches, and rank {rank}'s list has {brief(item)}.",
                )
    if len({len(plan) for plan in plans}) > 1:
        raise Wrong(
            "the ranks take different numbers of steps, which would hang.",
            f"They got {[len(plan) for plan in plans]} batches.",
        )
    for index in range(len(costs)):
        if (count := sum(plan.count(index) for plan in plans)) != 1:
            alike = [i for i, cost in enumerate(costs) if cost == costs[index]]
            tie = f"Batches {alike} all cost {costs[index]}. Can it tell them apart?"
            raise Wrong(
                "every batch must be used exactly once.",
                f"Batch {index} of {len(costs)} is used {count} times by the {len(plans)} ranks.",
                *([tie] if len(alike) > 1 else []),
            )


def _judge_steps(steps: list[list[int]]) -> None:
    for (i, dear), (j, cheap) in itertools.permutations(enumerate(steps, 1), 2):
        if max(dear) > max(cheap) > min(dear):
            raise Wrong(
                "the epoch could be shorter." + _pattern(steps),
                f"By rank, step {i} has costs {dear} and step {j} has {cheap}.",
                f"Swapping {min(dear)} and {max(cheap)} would shorten step {j}, and leave step "
                f"{i} as long as it is.",
            )


def _judge_tied_steps(steps: list[list[int]]) -> None:
    if any(min(step) < max(step) for step in steps):
        raise Wrong(
            "the epoch could be shorter when some batches cost the same.",
            f"By rank, the steps have costs {steps}. No rank need wait in any of them.",
        )


def _pattern(steps: list[list[int]]) -> str:
    by_rank = sorted(sorted(costs) for costs in zip(*steps, strict=True))
    if all(a[-1] < b[0] for a, b in itertools.pairwise(by_rank)):
        return " One rank gets all the costly batches."
    in_order = list(zip(*by_rank, strict=True))
    if all(max(a) < min(b) for a, b in itertools.pairwise(in_order)):
        return " The shares are good, but the ranks go through them in different orders."
    return ""
