"""A rank's slice of the mean of all ranks' tensors, which is what a reduce-scatter gives."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, cluster_of, raised
from ddpgrade.kit.expect import close, expect, expect_type
from ddplab.plots.footprint import bytes_of
from ddplab.trace.events import Call

_ABOUT_DTYPES = Crash(
    raised(".dtype() ==", "invalid tensor type"),
    "it gives a collective tensors of different dtypes.",
    given="`flat` may be float32 or float64.",
    show="all",
)


class Sliced(NamedTuple):
    """What one call of the answer returned, and what it did to memory."""

    returned: Any
    occupied: int  # counted in the rank, since a view travels without its storage
    argument: Tensor  # afterwards


def _slice(answer: Answer, given: Tensor) -> Sliced:
    returned = answer(flat := given.clone())
    occupied = bytes_of([returned]) if isinstance(returned, Tensor) else 0
    return Sliced(returned, occupied, flat)


@exercise(
    hints=[
        "The collective needs an input of exactly world size times the length of its output. "
        "What is the output's length, and how much is the input short of that?",
        "The length is `math.ceil(len(flat) / world_size)`. `F.pad(flat, (0, k))` gives a copy "
        "with `k` zeros at the end.",
        "Pad, make the output with `flat.new_empty(length)`, call "
        "`dist.reduce_scatter_single(output, padded)`, and divide by the world size.",
    ],
)
def mean_slice(trial: Trial) -> None:
    ranks = trial.world_size
    lengths = [ranks * trial.randint(10, 20), ranks * trial.randint(10, 20) + 1, ranks + 1, 1]
    cases = [PerRank(trial.randn(length) for _ in trial.ranks) for length in lengths]
    cases.append(PerRank(tensor.double() / 3 for tensor in cases[1]))  # too fine for float32
    crashes = [lambda error: _about_sizes(error, lengths), _ABOUT_DTYPES]
    by_case = trial.run_each(_slice, [(given,) for given in cases], crashes=crashes)
    for given, results in zip(cases, by_case, strict=True):
        _judge_values(given, [result.returned for result in results])
    for calls in trial.trace:
        _judge_traffic(calls, [len(given[0]) for given in cases], ranks)
    for given, results in zip(cases, by_case, strict=True):
        for rank, (got, occupied, argument) in enumerate(results):
            if not torch.equal(argument, given[rank]):
                raise Wrong("it changes its argument.", f"Rank {rank}'s `flat` differs afterwards.")
            if occupied > got.nbytes:
                raise Wrong(
                    "the slice keeps a larger tensor alive.",
                    f"Rank {rank}'s result has {got.nbytes} bytes, and is a view into a storage "
                    f"of {occupied}.",
                )


def _about_sizes(error: LaunchError, lengths: list[int]) -> Wrong | None:
    found = error.diagnosis.error
    if not (found and "size" in found.message.lower() and all(error.run.trace)):
        return None
    given = f"This was a length of {lengths[0]}, which needs no padding."
    ask = "Which argument is the output, and how long must it be?"
    # The first length divides evenly, so an answer that copes with it has finished a call.
    if any(calls[0].end is not None for calls in error.run.trace):
        given = f"The lengths tried are {lengths}."
        ask = "Does it cope when the world size doesn't divide one?"
    lines = [*str(error).splitlines(), f"{given} {ask}"]
    return Wrong("it raises an error about sizes.", *lines, cluster=cluster_of(error))


def _judge_traffic(calls: list[Call], lengths: list[int], ranks: int) -> None:
    mistake = "the numbers are right, but a rank receives more than its slice."
    ask = "Which collective leaves each rank with only its own part of the sum?"
    padded = [math.ceil(length / ranks) * ranks for length in lengths]
    received = 0
    for call in calls:
        numbers = sum(map(math.prod, call.shapes))
        if call.op == "reduce":  # one for each slice is a reduce-scatter
            whole = ranks > 1 and numbers >= max(lengths)
        elif call.op == "recv":
            received += numbers
            whole = received > sum(padded)
        else:
            banned = any(name in call.op for name in ("all_reduce", "gather", "broadcast"))
            whole = banned or call.op == "scatter" or numbers > max(padded)
        expect(not whole, mistake, f"Rank {call.rank} called {call.op} at {call.site}.", ask)


def _judge_values(given: list[Tensor], slices: list[Tensor]) -> None:
    expect_type(slices, Tensor)
    mean, ranks = torch.stack(given).mean(0), len(given)
    case, length = f"With a length of {len(mean)} on {ranks} ranks", math.ceil(len(mean) / ranks)
    for rank, got in enumerate(slices):
        rule = f"{case}, every slice must have the shape [{length}]."
        seen = f"{rule} Rank {rank}'s has {list(got.shape)}."
        expect(got.shape == (length,), "a slice has the wrong length.", seen)
    values, padding = torch.cat(slices).split([len(mean), length * ranks - len(mean)])
    if not close(values, mean):
        if close(values, mean * ranks):
            seen = f"{case}, every value is {ranks} times too large."
            raise Wrong("it returns slices of the sum, not of the mean.", seen)
        own = torch.stack([given[place // length][place] for place in range(len(mean))])
        if close(values, own) or close(values, own / ranks):
            seen = f"{case}, nothing of the other ranks' values is in it."
            raise Wrong("each rank returns a slice of its own tensor.", seen)
        rule = f"{case}, joining them in rank order must give the mean, and then the padding."
        raise Wrong("the slices don't add up to the mean.", rule)
    if mean.dtype == torch.float64 and not close(values, mean, 1e-10):
        raise Wrong("it loses digits of a float64 tensor.", f"{case}, only the first are right.")
    if padding.any():
        raise Wrong("the padding isn't zero.", f"{case}, the joined slices end in other values.")
