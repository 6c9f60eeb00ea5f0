"""Averaging metrics, in dicts whose order differs from rank to rank."""

import torch

from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect, expect_type
from ddpgrade.kit.words import brief, briefly

Metrics = dict[str, float]

FEW = ["loss", "accuracy", "Loss", "grad_norm"]  # two that differ only in case
# Forked ranks share a hash seed, so a set of a few names has one order on all of them, as it
# would not under torchrun. With this many, names collide and the order of insertion shows.
MANY = [f"recall_{label}" for label in range(200)]


def _metrics(trial: Trial, names: list[str], rank: int) -> Metrics:
    """Each pair of ranks starts its dict at another name, and odd ranks go backwards."""
    order = names[rank // 2 :] + names[: rank // 2]
    values = (2 * torch.rand(len(names), generator=trial.generator) - 0.5).tolist()
    return dict(zip(reversed(order) if rank % 2 else order, values, strict=True))


@exercise(
    hints=[
        "A collective sees values, and not their names. What decides which of rank 1's values is "
        "added to rank 0's first value?",
        "All ranks need to go through the names in one order, and each can work that order out "
        "alone, from the names themselves.",
        "Take `sorted(metrics)`, put the values in a tensor in that order, `all_reduce` it, "
        "divide by the world size, and zip the names with its `.tolist()`.",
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
    names, size = list(given[rank]), len(given)
    got = torch.tensor([result[name] for name in names])
    values = torch.tensor([[metrics[name] for name in names] for metrics in given])
    means = values.mean(dim=0)
    if close(got, means):
        return
    at = next(at for at in range(len(names)) if not close(got[at], means[at]))
    seen = (
        f"The ranks' values of {names[at]!r} are {briefly(values[:, at].tolist())}, with mean "
        f"{brief(means[at].item())}. Rank {rank} returned {brief(got[at].item())}."
    )
    advice = "Is there a collective, and does it read what that wrote?"
    expect(not close(got, values[rank]), "a rank keeps its own values.", seen, advice)
    if close(got, values[rank] / size):
        raise Wrong("a rank divides its own values, without the others'.", seen, advice)
    expect(not close(got, means * size), "it returns sums, not means.", seen)
    mixed = torch.tensor([list(metrics.values()) for metrics in given]).sum(dim=0)
    if close(got, mixed / size) or close(got, mixed):
        partners = [list(metrics)[at] for metrics in given]
        place = f"what each rank has in place {at + 1} of its dict"
        source = f"That comes from {briefly(partners)}: {place}."
        raise Wrong("different metrics are added together.", seen, source)
    if close(got.sum(), means.sum()):
        advice = "Pack and unpack in one order, the same on every rank. A set has no such order."
        raise Wrong("values end up under the wrong names.", seen, advice)
    raise Wrong("the result is not the mean over the ranks.", seen)
