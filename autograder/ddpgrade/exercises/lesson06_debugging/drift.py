"""A training loop whose replicas must stay equal, and match one process."""

import copy
import math

import torch
import torch.distributed as dist
from torch import nn

from ddpgrade.exercises.lesson06_debugging import training
from ddpgrade.exercises.lesson06_debugging.training import FEATURES, ROWS, Batch
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.expect import close
from ddpgrade.kit.training import weights_of

_LR = 0.02
# The size of the targets, and so of the loss, in each step on rank 0 and on the last rank. Rank
# 0's loss, the largest loss and the mean loss each rise in different steps.
_FIRST_RANKS = (3, 4, 3, 4, 3, 8, 3, 3)
_LAST_RANKS = (10, 6, 10, 6, 9, 8, 6, 3)


class _Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Linear(FEATURES, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.head(self.body(inputs).tanh())
        return outputs


def _tune(answer: Answer, net: _Net, steps: list[list[Batch]], seed: int) -> list[torch.Tensor]:
    """The weights at each forward pass, and at the end."""
    torch.manual_seed(seed + dist.get_rank())
    history = []
    net.register_forward_pre_hook(lambda module, _: history.append(weights_of(module)))
    answer(net, [mine(batches) for batches in steps], _LR)
    return [*history, weights_of(net)]


def _steps(trial: Trial) -> list[list[Batch]]:
    def batch(size: int) -> Batch:
        return trial.randn(ROWS, FEATURES), size * trial.randn(ROWS, 1).sign()

    def sizes(first: int, last: int) -> list[int]:
        return [first, *[2] * (trial.world_size - 2), last][-trial.world_size :]

    return [list(map(batch, step)) for step in map(sizes, _FIRST_RANKS, _LAST_RANKS)]


def _alone(
    net: _Net, start: torch.Tensor, steps: list[list[Batch]], watched: slice
) -> torch.Tensor:
    """One process's weights, if the `watched` rows' loss decides on the learning rate."""
    net, lr, previous = copy.deepcopy(net), _LR, math.inf
    nn.utils.vector_to_parameters(start.clone(), net.parameters())
    for inputs, targets in map(training.joined, steps):
        errors = (net(inputs) - targets).square()
        net.zero_grad()
        errors.mean().backward()
        torch.optim.SGD(net.parameters(), lr=lr).step()
        loss = errors[watched].mean().item()
        lr, previous = lr / 2 if loss > previous else lr, loss
    return weights_of(net)


@exercise(
    hints=[
        "There are three bugs, and a finding names one at a time. Mend one, run again, and "
        "note the step at which the replicas now part.",
        "Replicas stay equal if they start equal, get the same gradient, and make the same update "
        "from it. One bug breaks each of the three.",
        "When does DDP copy rank 0's weights? Which object must the forward pass go through? And "
        "whose loss decides on the learning rate?",
    ],
)
def fine_tune(trial: Trial) -> None:
    net, steps = trial.seeded(_Net(), shrink=3), _steps(trial)
    histories = trial.run(_tune, net, steps, trial.randint(0, 10**6)).results
    if min(map(len, histories)) <= len(steps):
        raise Wrong(
            "it doesn't train `net` on every batch.",
            f"A rank made {min(map(len, histories)) - 1} forward passes for {len(steps)} batches.",
        )
    _judge_agreement(histories)
    start, *_, end = histories[0]
    given, body = weights_of(net), len(weights_of(net.body))
    if not torch.equal(start[:body], given[:body]):
        raise Wrong("the body loses its weights.", "Only the head starts afresh.")
    if torch.equal(start, given):
        raise Wrong("the head keeps its old weights.", "It must start afresh, on all ranks alike.")
    if close(end, _alone(net, start, steps, slice(None))):
        return
    if close(end, _alone(net, start, steps, slice(ROWS))):
        raise Wrong(
            "the learning rate follows rank 0's loss.",
            "The replicas agree, but one process would look at the loss of the whole batch.",
        )
    if close(end, _alone(net, start, steps, slice(0))):
        raise Wrong("the learning rate never falls.", "The mean loss rose in several steps.")
    raise Wrong(
        "the replicas agree, but not with one process.",
        "From the same start, one process ends with other weights. It halves the learning rate "
        "after each step whose mean loss is above that of the step before.",
    )


def _judge_agreement(histories: list[list[torch.Tensor]]) -> None:
    moments = [*zip(*histories, strict=False), tuple(own[-1] for own in histories)]
    start = histories[0][0]
    for moment, replicas in enumerate(moments):
        if (rank := training.odd_rank(list(replicas))) is None:
            continue
        seen = f"Rank {rank}'s weights differed from rank 0's"
        if moment == 0:
            raise Wrong(
                "the replicas differ before the first step.",
                f"{seen} in the first forward pass. What changes them after DDP has copied them?",
            )
        if torch.equal(moments[moment - 1][0], start):
            raise Wrong(
                "the replicas part in the first step.",
                f"{seen} after one update. Were the gradients averaged?",
            )
        raise Wrong(
            "the replicas part after some good steps.",
            f"{seen} in forward pass {moment + 1}. Which decision does each rank make alone?",
        )
