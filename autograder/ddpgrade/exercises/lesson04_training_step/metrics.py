"""Metrics in dicts whose order differs from rank to rank."""

from typing import Any

import torch

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.words import brief, briefly

Metrics = dict[str, float]

# Forked ranks share a hash seed, so a set of a few names has one order on all of them, as it
# would not under torchrun. With this many, names collide and the order of insertion shows.
_MANY = 200


def _average_each(answer: Answer, cases: list[list[Metrics]]) -> list[Any]:
    return [answer(dict(mine(by_rank))) for by_rank in cases]


def _case(trial: Trial, names: list[str]) -> list[Metrics]:
    """Each rank starts its dict at another name, and odd ranks go backwards."""
    by_rank = []
    for rank in range(trial.world_size):
        order = names[rank // 2 :] + names[: rank // 2]
        values = torch.rand(len(names), generator=trial.generator).tolist()
        by_rank.append(dict(zip(order[:: -1 if rank % 2 else 1], values, strict=True)))
    return by_rank


@exercise(
    hints=[
        "A collective knows nothing of names. What decides which of rank 1's values is added to "
        "rank 0's first?",
        "All ranks need to go through the names in one order, and each can work that order out "
        "alone, from the names themselves.",
        "Take sorted(metrics), put the values in a tensor in that order, all_reduce it, divide "
        "by the world size, and zip the names with .tolist().",
    ],
)
def average_metrics(trial: Trial) -> None:
    few = ["loss", "accuracy", "top_5", "grad_norm"]
    many = [f"recall_{label}" for label in range(_MANY)]
    cases = [_case(trial, few), _case(trial, many)]
    by_rank = trial.run(_average_each, cases).results
    for given, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        expect_type(results, dict, "a dict")
        for rank, result in enumerate(results):
            if result.keys() != given[rank].keys():
                raise Wrong(
                    "the names have changed.",
                    f"Rank {rank} was given {brief(list(given[rank]))} and returned "
                    f"{brief(list(result))}.",
                )
            if others := [value for value in result.values() if not isinstance(value, float)]:
                raise Wrong("the values must be floats.", f"Rank {rank} has {brief(others[0])}.")
        for rank, result in enumerate(results):
            for name in given[rank]:
                _judge_mean(given, rank, name, result)


def _judge_mean(given: list[Metrics], rank: int, name: str, result: Metrics) -> None:
    values = [metrics[name] for metrics in given]
    mean, got = sum(values) / len(values), result[name]
    if close(got, mean):
        return
    seen = (
        f"The ranks' values of {name!r} are {briefly(values)}, with mean {brief(mean)}. "
        f"Rank {rank} returned {brief(got)}."
    )
    if close(got, values[rank]):
        raise Wrong("a rank keeps its own values.", seen, "Does it read what the collective wrote?")
    if close(got, sum(values)):
        raise Wrong("it returns sums, not means.", seen)
    position = list(given[rank]).index(name)
    partners = [list(metrics)[position] for metrics in given]
    by_position = sum(metrics[key] for metrics, key in zip(given, partners, strict=True))
    if close(got, by_position / len(given)) or close(got, by_position):
        raise Wrong(
            "different metrics are added together.",
            seen,
            f"That comes from {briefly(partners)}: what each rank has in place {position + 1} of "
            "its dict.",
        )
    total = sum(sum(metrics.values()) for metrics in given) / len(given)
    if close(sum(result.values()), total):
        raise Wrong(
            "values end up under the wrong names.",
            seen,
            "Pack and unpack in one order, the same on every rank. A set has no such order.",
        )
    raise Wrong("the result is not the mean over the ranks.", seen)
