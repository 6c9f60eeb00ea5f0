"""An epoch in which the ranks have different numbers of batches."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.exercises.lesson06_debugging import training
from ddpgrade.exercises.lesson06_debugging.training import Batch
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError, facts, hangs
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.training import weights_of
from ddpgrade.kit.words import brief, briefly, listed

_LR = 0.1


def _epoch(answer: Answer, net: nn.Module, shards: list[list[Batch]]) -> tuple[Any, Any, int]:
    passes: list[None] = []
    net.register_forward_hook(lambda *_: passes.append(None))
    stream: Iterator[Batch] = iter(mine(shards))
    loss = answer(DDP(net), torch.optim.SGD(net.parameters(), lr=_LR), nn.MSELoss(), stream)
    return loss, weights_of(net), len(passes)


def _alone(
    net: nn.Module, shards: list[list[Batch]], by_active: bool = False
) -> tuple[torch.Tensor, list[float]]:
    """One process's weights and each batch's loss, where a finished rank adds no gradient."""
    net, seen = copy.deepcopy(net), []
    optimizer = torch.optim.SGD(net.parameters(), lr=_LR)
    for step in range(max(map(len, shards))):
        active = [shard[step] for shard in shards if step < len(shard)]
        losses = torch.stack([nn.MSELoss()(net(inputs), targets) for inputs, targets in active])
        optimizer.zero_grad()
        torch.autograd.backward(losses.sum() / len(active if by_active else shards))
        optimizer.step()
        seen += losses.tolist()
    return weights_of(net), seen


def _explain(error: LaunchError, given: str) -> Wrong | None:
    seen = (given, *facts(error))
    if "has no len()" in error.diagnosis.cause:
        return Wrong("it asks a stream for its length.", *seen, "Count the batches as they come.")
    if hangs(error) and "(Join)" in str(error):
        return Wrong(
            "it makes a collective that Join doesn't answer.",
            *seen,
            "A finished rank stands in only for DDP's own calls. One of yours inside the block "
            "shifts every later pair, so the lines above may be innocent.",
        )
    if not training.out_of_step(error):
        return None
    if any(call.op == "barrier" for calls in error.run.trace for call in calls):
        return Wrong("a barrier can't stand in for a missing step.", *seen)
    return Wrong(
        "a rank that runs out of batches leaves the others waiting.",
        *seen,
        "Who answers the calls of the ranks that still have work?",
    )


@exercise(
    hints=[
        "The broken loop has two kinds of collective: DDP's and its own. Join takes care of only "
        "one kind.",
        "Inside the Join block, keep a local total of the losses and a local count. When is every "
        "rank sure to be at the same line again?",
        "After the block, all_reduce the total and the count, and divide. Give the tensor a dtype, "
        "since a rank without batches may still hold the int 0.",
    ],
)
def train_uneven(trial: Trial) -> None:
    counts = trial.uneven_sizes(2)
    _judge_epoch(trial, counts)
    if trial.world_size > 1:
        _judge_epoch(trial, [0, *counts[1:]])


def _judge_epoch(trial: Trial, counts: list[int]) -> None:
    net = training.line(trial)
    shards = [[training.batch(trial) for _ in range(count)] for count in counts]
    given = f"The ranks had {listed(counts)} batches."
    run = trial.run(_epoch, net, shards, explain=lambda error: _explain(error, given))
    losses, replicas, passes = map(list, zip(*run.results, strict=True))
    if any(made < count for made, count in zip(passes, counts, strict=True)):
        raise Wrong("it leaves batches out.", given, f"They made {listed(passes)} forward passes.")
    if (rank := training.odd_rank(replicas)) is not None:
        raise Wrong(
            "the replicas end with different weights.",
            given,
            f"Rank {rank}'s differ from rank 0's. Did every batch go through the wrapper?",
        )
    expected, seen = _alone(net, shards)
    if not close(replicas[0], expected):
        if close(replicas[0], _alone(net, shards, by_active=True)[0]):
            raise Wrong(
                "it averages over only the ranks that are still working.",
                "That is a fair choice, but here a finished rank counts as a gradient of 0.",
            )
        raise Wrong(
            "the weights differ from one process's.",
            given,
            "Take one whole step for each batch, starting from a clean gradient.",
        )
    expect_type(losses, float, "a float", "A one-element tensor gives up its number to .item().")
    mean = sum(seen) / len(seen)
    if not all(close(loss, mean) for loss in losses):
        agree = all(close(loss, losses[0]) for loss in losses)
        raise Wrong(
            "the mean loss is wrong." if agree else "the ranks return different losses.",
            given,
            f"They returned {briefly(losses)}; the mean over all {len(seen)} batches is "
            f"{brief(mean)}. Every batch counts the same, whichever rank had it.",
        )
