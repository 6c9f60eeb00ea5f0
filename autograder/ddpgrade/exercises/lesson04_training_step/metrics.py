"""Averaging metrics, in dicts whose order differs from rank to rank."""

import torch

from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect, expect_type
from ddpgrade.kit.words import brief, briefly

Metrics = dict[str, float]

FEW = ["loss", "accuracy", "top_5", "grad_norm"]
# Forked ranks share a hash seed, so a set of a few names has one order on all of them, as it
# would not under torchrun. With this many, names collide and the order of insertion shows.
MANY = [f"recall_{label}" for label in range(200)]


def _metrics(trial: Trial, names: list[str], rank: int) -> Metrics:
    """Each pair of ranks starts its dict at another name, and odd ranks go backwards."""
    order = names[rank // 2 :] + names[: rank // 2]
    values = torch.rand(len(names), generator=trial.generator).tolist()
    return dict(zip(reversed(order) if rank % 2 else order, values, strict=True))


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
    cases = [(PerRank(_metrics(trial, names, r) for r in trial.ranks),) for names in (FEW, MANY)]
    for (given,), results in zip(cases, trial.call_each(cases), strict=True):
        expect_type(results, dict)
        for rank, (own, result) in enumerate(zip(given, results, strict=True)):
            seen = f"Rank {rank} was given {brief(list(own))} and returned {brief(list(result))}."
            expect(result.keys() == own.keys(), "the names have changed.", seen)
            if others := [value for value in result.values() if not isinstance(value, float)]:
                raise Wrong("the values must be floats.", f"Rank {rank} has {brief(others[0])}.")
        for rank, result in enumerate(results):
            _judge_means(given, rank, result)


def _judge_means(given: list[Metrics], rank: int, result: Metrics) -> None:
    for position, name in enumerate(given[rank]):
        values = [metrics[name] for metrics in given]
        mean, got = sum(values) / len(values), result[name]
        if close(got, mean):
            continue
        seen = (
            f"The ranks' values of {name!r} are {briefly(values)}, with mean {brief(mean)}. "
            f"Rank {rank} returned {brief(got)}."
        )
        advice = "Does it read what the collective wrote?"
        expect(not close(got, values[rank]), "a rank keeps its own values.", seen, advice)
        expect(not close(got, sum(values)), "it returns sums, not means.", seen)
        partners, mixed = zip(*(list(metrics.items())[position] for metrics in given), strict=True)
        if close(got, sum(mixed) / len(given)) or close(got, sum(mixed)):
            place = f"what each rank has in place {position + 1} of its dict"
            source = f"That comes from {briefly(partners)}: {place}."
            raise Wrong("different metrics are added together.", seen, source)
        if close(sum(result.values()), sum(sum(own.values()) for own in given) / len(given)):
            advice = (
                "Pack and unpack in one order, the same on every rank. A set has no such order."
            )
            raise Wrong("values end up under the wrong names.", seen, advice)
        raise Wrong("the result is not the mean over the ranks.", seen)
