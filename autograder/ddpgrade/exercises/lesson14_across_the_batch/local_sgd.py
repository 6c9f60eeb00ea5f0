"""`local_sgd`: steps that each rank takes alone, and one all-reduce of the weights for a period."""

import copy
from collections.abc import Collection

import torch
from torch import Tensor, nn

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect, odd_rank
from ddpgrade.kit.forbidden import FORBIDDEN, forbid
from ddpgrade.kit.training import Batch, updates, weights_of
from ddpgrade.kit.words import counted

_LR, _MOMENTUM = 0.05, 0.8
_CRITERION = nn.MSELoss()


def _train(answer: Answer, net: nn.Module, batches: list[Batch], period: int) -> Tensor:
    forbid("torch.distributed.algorithms.model_averaging.utils:average_parameters")
    model = copy.deepcopy(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=_LR, momentum=_MOMENTUM)
    answer(model, optimizer, batches, _CRITERION, period)
    return weights_of(model)


def _imitated(
    net: nn.Module, shares: list[list[Batch]], after: Collection[int], divide: bool = True
) -> Tensor:
    """Rank 0's weights, from replicas in one process that are averaged after these steps."""
    replicas = [copy.deepcopy(net) for _ in shares]
    runs = [
        updates(replica, batches, _CRITERION, _LR, momentum=_MOMENTUM)
        for replica, batches in zip(replicas, shares, strict=True)
    ]
    for step, _ in enumerate(zip(*runs, strict=True), start=1):
        if step in after:
            for copies in zip(*(replica.parameters() for replica in replicas), strict=True):
                total = torch.stack(copies).detach().sum(0)
                for own in copies:
                    own.data = total / (len(copies) if divide else 1)
    return weights_of(replicas[0])


@exercise(
    hints=[
        "Write the loop of one process first. Then decide after which steps to average: with 7 "
        "batches and a period of 3, those are the third, the sixth and the seventh.",
        "`enumerate(batches, start=1)` counts the steps that are done. To average, join all the "
        "flattened weights with `torch.cat`, all-reduce that vector, and divide it.",
        "Cut the vector up with `split([p.numel() for p in parameters])`, and write each piece "
        "back with `p.copy_(piece.view_as(p))`. Do all of it under `torch.no_grad()`.",
    ],
)
def local_sgd(trial: Trial) -> None:
    net = trial.seeded(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), 2)
    cases = [
        (
            net,
            PerRank(
                [(trial.randn(4, 3), trial.randn(4, 2)) for _ in range(steps)] for _ in trial.ranks
            ),
            period,
        )
        for steps, period in ((6, 3), (trial.randint(9, 11), 4), (2, 1))
    ]
    needed = 0
    by_case = trial.run_each(_train, cases, crashes=[FORBIDDEN])
    for (_, shares, period), results in zip(cases, by_case, strict=True):
        needed += _judge(net, list(shares), period, results)
    for calls in trial.trace:
        seen = f"For {needed} averagings, a rank made {counted(len(calls), 'call')}."
        ask = "Are all the weights in one message? Is the last step averaged twice?"
        expect(len(calls) <= needed, "it takes more than one call for an averaging.", seen, ask)
        for call in calls:
            expect(call.op == "all_reduce", "it must use an all-reduce.", f"It called {call.op}.")


def _judge(net: nn.Module, shares: list[list[Batch]], period: int, results: list[Tensor]) -> int:
    """Returns the number of averagings."""
    steps = len(shares[0])
    regular = range(period, steps + 1, period)
    after = {*regular, steps}
    wanted = _imitated(net, shares, after)
    if all(close(own, wanted, 1e-3) for own in results):
        return len(after)
    given = f"It had {steps} batches and a period of {period}."
    early = range(1, steps + 1, period)
    misses = {
        "the ranks' weights are never averaged.": [_imitated(net, shares, ())],
        "it doesn't average after the last step.": [_imitated(net, shares, regular)],
        "it adds the weights up, and doesn't divide.": [_imitated(net, shares, after, False)],
        "it averages after every step.": [_imitated(net, shares, range(steps + 1))],
        "its first averaging comes after one step, and not after a period.": [
            _imitated(net, shares, early),
            _imitated(net, shares, {*early, steps}),
        ],
    }
    for mistake, values in misses.items():
        expect(not any(close(results[0], value, 1e-3) for value in values), mistake, given)
    if odd_rank(results):
        ask = "Does it average the weights, or the gradients? Is the mean written back to all?"
        raise Wrong("the ranks end with different weights.", given, ask)
    ask = "Are the gradients cleared in each step? Does the optimizer keep its tensors and state?"
    raise Wrong("the ranks agree, but on the wrong weights.", given, ask)
