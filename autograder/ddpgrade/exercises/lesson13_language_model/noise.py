"""`gradient_noise`: the signal and the noise in a gradient, from two squared lengths."""

from typing import Any

import torch
from torch import Tensor

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import NearMiss, close, expect, expect_all, expect_type
from ddpgrade.kit.words import brief
from ddplab.trace.events import Call

_SPARE_BYTES = 16


def _measure(answer: Answer, gradient: Tensor, rank_batch: int) -> tuple[Any, Tensor]:
    return answer(gradient := gradient.clone(), rank_batch), gradient


@exercise(
    hints=[
        "You need two numbers: `small`, the mean over the ranks of each one's own squared length, "
        "and `big`, the squared length of the mean gradient. Which must be measured first?",
        "An all-reduce overwrites `gradient`, so take `gradient.square().sum()` before it. That "
        "one number needs an all-reduce too. Both sums must then become means.",
        "With `b = rank_batch` and `B = b * world_size`, `noise` is `(small - big) / (1 / b - 1 / "
        "B)`. Put that into either equation to get `signal`, and return both with `.item()`.",
    ],
)
def gradient_noise(trial: Trial) -> None:
    cases = []
    for length, spread in ((trial.randint(40, 60), 0.5), (trial.randint(200, 300), 2.0)):
        shared = trial.randn(length)
        gradients = PerRank(shared + spread * trial.randn(length) for _ in trial.ranks)
        cases.append((gradients, trial.randint(3, 12)))
    # Gradients that nearly cancel give a negative signal.
    errors = trial.randn(trial.world_size, 50)
    cases.append((PerRank(errors - 0.8 * errors.mean(0)), trial.randint(3, 12)))
    for (gradients, rank_batch), results in zip(
        cases, trial.run_each(_measure, cases), strict=True
    ):
        returned, left = zip(*results, strict=True)
        _judge_gradient(torch.stack(gradients), left)
        _judge_estimates(torch.stack(gradients).double(), rank_batch, returned)
    for calls in trial.trace:
        _judge_traffic(calls, [gradients[0].nbytes for gradients, _ in cases])


def _judge_gradient(gradients: Tensor, left: tuple[Tensor, ...]) -> None:
    for rank, got in enumerate(left):
        if not close(got, gradients.mean(0)):
            rule = "The caller trains with what is in `gradient` afterwards, so work in place."
            expect(not close(got, gradients.sum(0)), "it leaves the sum in `gradient`.", rule)
            expect(not close(got, gradients[rank]), "it leaves `gradient` as it was.", rule)
            raise Wrong("it doesn't leave the mean in `gradient`.", rule)


def _judge_estimates(gradients: Tensor, rank_batch: int, returned: tuple[Any, ...]) -> None:
    expect_type(returned, tuple, "a pair of floats")
    for own in returned:
        is_pair = len(own) == 2 and all(isinstance(number, float) for number in own)
        advice = "A one-element tensor gives up its number to .item()."
        expect(is_pair, "it must return a pair of floats.", f"It returned {brief(own)}. {advice}")
    ranks = len(gradients)
    own, big = gradients.square().sum(1), gradients.mean(0).square().sum()

    def solved(small: Tensor, big: Tensor, batch: float = rank_batch) -> Tensor:
        equations = torch.tensor([[1, 1 / batch], [1, 1 / (batch * ranks)]], dtype=torch.float64)
        return torch.linalg.lstsq(equations, torch.stack([small, big])[:, None]).solution[:, 0]

    wanted = solved(own.mean(), big)
    misses = [
        *(
            NearMiss(changed, "it changes a negative signal.", "That would bias the average.")
            for changed in (wanted.abs(), wanted.clamp(min=0))
        ),
        NearMiss(wanted.flip(0), "it returns the noise first, and then the signal."),
        NearMiss(
            solved(big, big),
            "it measures a rank's own gradient after the all-reduce.",
            "By then every rank has the mean, and no noise is left to see.",
        ),
        NearMiss(PerRank(solved(small, big) for small in own), "each rank uses its own `small`."),
        NearMiss(solved(own.sum(), big), "`small` is a sum over the ranks, and not a mean."),
        NearMiss(solved(own.mean(), big * ranks**2), "`big` comes from the sum of the gradients."),
        NearMiss(solved(own.sqrt().mean(), big.sqrt()), "it uses lengths, and not their squares."),
        NearMiss(
            solved(own.sqrt().mean().square(), big),
            "it squares the mean length, where it should take the mean of the squares.",
        ),
        NearMiss(
            solved(own.mean(), big, rank_batch / ranks),
            "it takes `rank_batch` for the global batch.",
        ),
    ]
    given = f"With rank_batch={rank_batch}, `small` is {own.mean():.4g} and `big` is {big:.4g}."
    results = [torch.tensor(pair) for pair in returned]
    expect_all(results, wanted, "pair", given=given, near_misses=misses, tolerance=2e-3)


def _judge_traffic(calls: list[Call], sizes: list[int]) -> None:
    for call in calls:
        if call.bytes > _SPARE_BYTES and call.op != "all_reduce":
            seen = f"Rank {call.rank} gave {call.bytes} bytes to {call.op} at {call.site}."
            ask = "Each rank can measure its own gradient, and send that one number."
            raise Wrong("it collects the ranks' whole gradients.", seen, ask)
    sent = sum(call.bytes for call in calls)
    if sent > sum(sizes) + len(sizes) * _SPARE_BYTES:
        seen = f"For gradients of {sum(sizes)} bytes in all, a rank sent {sent}."
        raise Wrong("it sends more than the gradient and one number.", seen)
