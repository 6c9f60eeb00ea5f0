"""`CopyToRanks` and `SumOverRanks`: the borders between replicated tensors and a split layer."""

import torch

from ddpgrade.kit import PerRank, Trial, exercise
from ddpgrade.kit.autograd import both_ways, expect_calls
from ddpgrade.kit.expect import NearMiss, expect_all


@exercise(
    hints=[
        "One of the two methods has nothing to do, and returns its argument. Which?",
        "In the cell above, the ranks got 1 and 10, and both should have got 11.",
        "`forward` returns `x`. `backward` clones the gradient, all-reduces it, and returns it.",
    ],
)
def copy_to_ranks(trial: Trial) -> None:
    x, arriving = trial.randn(3), [trial.randn(3) for _ in trial.ranks]
    outputs, gradients = both_ways(trial, [x] * trial.world_size, arriving)
    summed = NearMiss(trial.world_size * x, "`forward` adds up the ranks' copies of `x`.")
    expect_all(outputs, x, "output", near_misses=[summed])
    wanted = torch.stack(arriving).sum(0)
    misses = [
        NearMiss(PerRank(arriving), "`x` gets only the gradient through this rank's part."),
        NearMiss(
            wanted / trial.world_size,
            "it averages the ranks' gradients.",
            "They come through different parts of one layer, so they add up.",
        ),
    ]
    expect_all(gradients, wanted, "gradient", near_misses=misses)
    expect_calls(trial, forward=0, backward=1)


@exercise(
    hints=[
        "`forward` is that of your `AllReduceSum` in lesson 14. Only `backward` differs.",
        "In one process, `total = a + b`. If the gradient of `total` is 5, what is that of `a`? "
        "And which ranks know that 5 already?",
        "`backward` returns the gradient that it is given, and sends nothing.",
    ],
)
def sum_over_ranks(trial: Trial) -> None:
    inputs, arriving = [trial.randn(3) for _ in trial.ranks], trial.randn(3)
    outputs, gradients = both_ways(trial, inputs, [arriving] * trial.world_size)
    total = torch.stack(inputs).sum(0)
    misses = [
        NearMiss(PerRank(inputs), "`forward` returns this rank's own `x`."),
        NearMiss(total / trial.world_size, "`forward` returns the mean, and not the sum."),
    ]
    expect_all(outputs, total, "sum", near_misses=misses)
    misses = [
        NearMiss(
            arriving * trial.world_size,
            "it counts the one loss once for each rank.",
            "Every rank is given the same gradient, and it is whole already.",
        ),
        NearMiss(
            arriving / trial.world_size,
            "it divides the gradient by the world size.",
            "Each term of a sum gets the whole gradient of the sum.",
        ),
    ]
    expect_all(gradients, arriving, "gradient", near_misses=misses)
    expect_calls(trial, forward=1, backward=0)
