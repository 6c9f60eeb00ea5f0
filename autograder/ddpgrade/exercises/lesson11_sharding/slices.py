"""A rank's slice of the mean of all ranks' tensors."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close, expect_type
from ddplab.plots.footprint import bytes_of
from ddplab.trace.events import Call


@dataclass(frozen=True)
class Sliced:
    returned: Any
    occupied: int  # counted in the rank, since a view travels without its storage
    input_unchanged: bool


def _slice_each(answer: Answer, cases: list[list[Tensor]]) -> list[Sliced]:
    results = []
    for by_rank in cases:
        flat = mine(by_rank).clone()
        returned = answer(flat)
        occupied = bytes_of([returned]) if isinstance(returned, Tensor) else 0
        results.append(Sliced(returned, occupied, torch.equal(flat, mine(by_rank))))
    return results


def _explain_sizes(error: LaunchError, lengths: list[int]) -> Wrong | None:
    about_sizes = error.kind == "exception" and "size" in error.diagnosis.cause.lower()
    if not about_sizes or not all(error.run.trace):
        return None
    # The first length divides evenly, so an answer that copes with it has finished a call.
    if any(calls[0].end is not None for calls in error.run.trace):
        advice = (
            f"The lengths tried are {lengths}. Does it cope when the world size doesn't divide one?"
        )
    else:
        advice = (
            f"This was a length of {lengths[0]}, which needs no padding. Which argument is the "
            "output, and how long must it be?"
        )
    return Wrong(
        f"it raises an error about sizes on {error.run.world_size} ranks.",
        *str(error).splitlines(),
        advice,
    )


def _spreads_the_whole(call: Call, longest: int) -> bool:
    if call.op == "reduce":  # one for each slice is a reduce-scatter
        return sum(map(math.prod, call.shapes)) >= longest
    return call.op == "scatter" or any(
        name in call.op for name in ("all_reduce", "gather", "broadcast")
    )


@exercise(
    hints=[
        "The collective needs an input of exactly world size times the length of its output. "
        "What is the output's length, and how much is the input short of that?",
        "The length is math.ceil(len(flat) / world_size). F.pad(flat, (0, k)) gives a copy with "
        "k zeros at the end.",
        "Pad, make the output with flat.new_empty(length), call "
        "dist.reduce_scatter_single(output, padded), and divide by the world size.",
    ],
)
def mean_slice(trial: Trial) -> None:
    ranks = trial.world_size
    lengths = [ranks * trial.randint(3, 6), ranks * trial.randint(3, 6) + 1, ranks + 1, 1]
    cases = [[trial.randn(length) for _ in range(ranks)] for length in lengths]
    run = trial.run(_slice_each, cases, explain=lambda error: _explain_sizes(error, lengths))
    by_case = list(zip(*run.results, strict=True))
    for given, results in zip(cases, by_case, strict=True):
        expect_type([result.returned for result in results], Tensor, "a tensor")
        _require_values(given, [result.returned for result in results])
    for calls in run.trace:
        for call in calls:
            if _spreads_the_whole(call, max(lengths)):
                raise Wrong(
                    "the numbers are right, but a rank receives more than its slice.",
                    f"Rank {call.rank} called {call.op}. Which collective leaves each rank with "
                    "only its own part of the sum?",
                )
    for results in by_case:
        for rank, result in enumerate(results):
            if not result.input_unchanged:
                raise Wrong("it changes its argument.", f"Rank {rank}'s `flat` differs afterwards.")
            if result.occupied > result.returned.nbytes:
                raise Wrong(
                    "the slice keeps a larger tensor alive.",
                    f"Rank {rank}'s result has {result.returned.nbytes} bytes, and is a view into "
                    f"a storage of {result.occupied}.",
                )


def _require_values(given: list[Tensor], slices: list[Tensor]) -> None:
    mean, ranks = torch.stack(given).mean(0), len(given)
    case = f"With a length of {len(mean)} on {ranks} ranks"
    length = -(-len(mean) // ranks)
    for rank, got in enumerate(slices):
        if got.shape != (length,):
            raise Wrong(
                "a slice has the wrong length.",
                f"{case}, every slice must have the shape [{length}]. Rank {rank}'s has "
                f"{list(got.shape)}.",
            )
    values, padding = torch.cat(slices).split([len(mean), length * ranks - len(mean)])
    if not close(values, mean):
        if close(values, mean * ranks):
            raise Wrong(
                "it returns slices of the sum, not of the mean.",
                f"{case}, every value is {ranks} times too large.",
            )
        own = torch.stack([given[place // length][place] for place in range(len(mean))])
        if close(values, own) or close(values, own / ranks):
            raise Wrong(
                "each rank returns a slice of its own tensor.",
                f"{case}, nothing of the other ranks' values is in it.",
            )
        raise Wrong(
            "the slices don't add up to the mean.",
            f"{case}, joining them in rank order must give the mean, and then the padding.",
        )
    if padding.any():
        raise Wrong("the padding isn't zero.", f"{case}, the joined slices end in other values.")
