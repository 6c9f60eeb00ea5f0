"""`AllReduceSum` and `AllGatherRows`: collectives that carry every rank's gradients back."""

import torch

from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.autograd import both_ways, expect_calls
from ddpgrade.kit.expect import NearMiss, close, expect, expect_all

_ONLY_ITS_OWN = (
    "`x` gets the gradient of this rank's loss alone.",
    "Into whose losses did this rank's `x` go?",
)
_AVERAGED = (
    "it averages the ranks' gradients.",
    "They should add up. DDP divides by the world size later, in the weights' gradients.",
)


@exercise(
    hints=[
        "`forward` is lesson 1's all-reduce, on a copy. For `backward`, follow the arrows that "
        "arrive at one `x` in the picture.",
        "Each rank's `backward` is given the gradient of that rank's own loss. This rank's `x` is "
        "in all of those losses, with a factor of 1.",
        "Both methods do the same: clone the argument, all-reduce the clone, and return it.",
    ],
)
def all_reduce_sum(trial: Trial) -> None:
    inputs, arriving = ([trial.randn(3) for _ in trial.ranks] for _ in range(2))
    outputs, gradients = both_ways(trial, inputs, arriving)
    total, wanted = torch.stack(inputs).sum(0), torch.stack(arriving).sum(0)
    misses = [
        NearMiss(PerRank(inputs), "`forward` returns this rank's own `x`."),
        NearMiss(total / trial.world_size, "`forward` returns the mean, and not the sum."),
    ]
    expect_all(outputs, total, "sum", near_misses=misses)
    misses = [
        NearMiss(PerRank(arriving), *_ONLY_ITS_OWN),
        NearMiss(wanted / trial.world_size, *_AVERAGED),
        NearMiss(
            PerRank(trial.world_size * own for own in arriving),
            "it multiplies its own gradient by the world size.",
            "That is right only if all ranks have the same loss.",
        ),
    ]
    expect_all(gradients, wanted, "gradient", near_misses=misses)
    expect_calls(trial, forward=1, backward=1)


@exercise(
    hints=[
        "Write down the shapes first. `forward` turns `[rows, columns]` into `[world_size * rows, "
        "columns]`, and `backward` goes the other way.",
        "Every rank's `backward` is given a gradient for all the rows, from its own loss. Which "
        "rows of which ranks' gradients belong to this rank's `x`?",
        "In each method, make an empty result with `new_empty`. Fill it with `all_gather_single` "
        "in `forward`, and with `reduce_scatter_single` in `backward`.",
    ],
)
def all_gather_rows(trial: Trial) -> None:
    rows, columns = trial.randint(4, 5), trial.randint(6, 7)
    inputs = [trial.randn(rows, columns) for _ in trial.ranks]
    arriving = [trial.randn(trial.world_size * rows, columns) for _ in trial.ranks]
    outputs, gradients = both_ways(trial, inputs, arriving)
    for got in outputs:
        expect(close(got, torch.cat(inputs)), "`forward` doesn't return all rows in rank order.")
    wanted = torch.stack(arriving).sum(0).split(rows)
    for rank, got in enumerate(gradients):
        if close(got, wanted[rank]):
            continue
        expect(not close(got, arriving[rank].split(rows)[rank]), *_ONLY_ITS_OWN)
        expect(not close(got, wanted[rank] / trial.world_size), *_AVERAGED)
        theirs = any(close(got, other) for other in wanted)
        expect(not theirs, "a rank gets the gradient of another rank's rows.", f"Rank {rank} did.")
        ask = "Add up the ranks' gradients, and keep the rows that this rank contributed."
        raise Wrong("the gradient of `x` is wrong.", f"It is wrong on rank {rank}.", ask)
    expect_calls(trial, forward=1, backward=1)
