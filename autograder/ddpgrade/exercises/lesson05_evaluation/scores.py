"""A loss and an accuracy that equal one process's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DistributedSampler

from ddpgrade.exercises.lesson05_evaluation.cases import (
    Case,
    Outcome,
    dataset_sizes,
    evaluate_each,
    judge_cases,
    make_case,
    require_eval_mode,
    require_shared_work,
    require_small_batches,
    small_sizes,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.words import brief, briefly


@exercise(
    hints=[
        "Two things make a score inexact: a sample that counts twice, and a mean of means. Which "
        "numbers can simply be added up, over batches and then over ranks?",
        "Give the loader a sampler with no padding. Add up the losses, the hits and nothing that "
        "is already divided. Make the collective after the loop, since ranks have different "
        "numbers of batches, and perhaps none.",
        "Note model.training and call model.eval(). Under torch.no_grad(), add each batch's "
        'cross_entropy(..., reduction="sum") and its number of hits to a tensor of two zeros. '
        "Then all_reduce it, restore the mode, and divide by len(dataset).",
    ],
)
def exact_scores(trial: Trial) -> None:
    usual = [
        make_case(trial, size, 4, training=number != 1)
        for number, size in enumerate(dataset_sizes(trial))
    ]
    small = [make_case(trial, size, 4) for size in small_sizes(trial)]
    mistake = "it fails when there are fewer samples than ranks."
    judge_cases(trial, evaluate_each, _judge, usual, small, mistake)


def _judge(case: Case, outcomes: Sequence[Outcome]) -> None:
    results = [outcome.result for outcome in outcomes]
    pairs = [tuple(result) if isinstance(result, list) else result for result in results]
    expect_type(pairs, tuple, "a pair of floats, (loss, accuracy)")
    for rank, pair in enumerate(pairs):
        if len(pair) != 2 or not all(isinstance(value, float) for value in pair):
            raise Wrong(
                "it must return a pair of floats, (loss, accuracy).",
                f"Rank {rank} returned {briefly(pair) if pair else pair}.",
            )
    require_eval_mode(outcomes)
    require_shared_work(case, outcomes)

    losses = cross_entropy(case.outputs, case.labels, reduction="none")
    hits = (case.outputs.argmax(dim=1) == case.labels).float()
    truth = (losses.mean().item(), hits.mean().item())
    if not close(pairs[0], truth) and close(pairs[0][::-1], truth):
        raise Wrong("the two are swapped.", "The loss comes first, and then the accuracy.")
    _judge_mean(case, "loss", losses, [pair[0] for pair in pairs])
    _judge_mean(case, "accuracy", hits, [pair[1] for pair in pairs])
    require_small_batches(case, outcomes)
    for rank, outcome in enumerate(outcomes):
        _judge_manner(case, rank, outcome)


def _judge_mean(case: Case, name: str, values: torch.Tensor, results: Sequence[float]) -> None:
    truth = values.mean().item()
    if all(close(result, truth) for result in results):
        return
    given = f"{case.describe(len(results))}, one process finds the {name} to be {brief(truth)}."
    if not all(close(result, results[0]) for result in results):
        if any(result == result for result in results):  # NaN is unequal even to itself
            raise Wrong(
                f"the ranks disagree about the {name}.",
                f"{given} The ranks returned {briefly(results)}.",
                "Every rank needs the totals of all ranks.",
            )
        raise Wrong(f"the {name} is NaN.", given, "What is the mean of an empty shard?")
    seen = f"{given} Every rank returned {brief(results[0])}."
    for value, mistake, advice in _near_misses(values, len(results), case.batch_size):
        if close(results[0], value):
            raise Wrong(mistake, seen, advice)
    raise Wrong(f"the ranks agree, but on the wrong {name}.", seen)


def _near_misses(
    values: torch.Tensor, world_size: int, batch_size: int
) -> Iterator[tuple[torch.Tensor, str, str]]:
    """What the usual mistakes make of the samples' `values`."""
    size = len(values)
    dataset: Any = range(size)
    padded = [
        values[list(DistributedSampler(dataset, world_size, rank, shuffle=False))]
        for rank in range(world_size)
    ]
    shuffled = [
        values[list(DistributedSampler(dataset, world_size, rank))] for rank in range(world_size)
    ]
    for read in map(torch.cat, (padded, shuffled)):
        for value in (read.mean(), read.sum() / size):
            yield value, "the padding is counted.", f"That is from {len(read)} reads, not {size}."
    whole = size - size % world_size
    for value in (values[:whole].mean(), values[:whole].sum() / size):
        yield value, "samples are left out.", f"That is from the first {whole} alone."

    strided = [values[rank::world_size] for rank in range(world_size)]
    for shards in (strided, values.tensor_split(world_size), padded):
        yield (
            torch.stack([shard.mean() for shard in shards]).mean(),
            "it takes the mean of the ranks' means.",
            "The shards aren't equally long. What should a longer one count for?",
        )
        batches = torch.stack([part.mean() for shard in shards for part in shard.split(batch_size)])
        for value in (batches.mean(), batches.sum() / size):
            yield (
                value,
                "it adds up the batches' means.",
                "A batch's mean has forgotten how many samples it stands for.",
            )
    yield values.sum(), "it returns a total, not a mean.", "That is the sum over all samples."
    yield values.mean() * 100, "it returns a percentage.", "The accuracy runs from 0 to 1."


def _judge_manner(case: Case, rank: int, outcome: Outcome) -> None:
    if any(forward.with_gradients for forward in outcome.forwards):
        raise Wrong(
            "the model runs with gradients on.",
            f"Rank {rank} built a graph for a backward pass that never comes.",
            "Eval mode doesn't switch gradients off.",
        )
    if not outcome.mode_kept:
        mode = "training" if case.model.training else "eval"
        raise Wrong(
            "it leaves the model in another mode.",
            f"Rank {rank}'s model arrived in {mode} mode, and its caller counts on that.",
        )
