"""Ranks that take different paths: a report on one rank, and a step that one rank skips."""

import copy
import math
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.exercises.lesson06_debugging import training
from ddpgrade.exercises.lesson06_debugging.training import Batch
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError, facts
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.training import weights_of
from ddpgrade.kit.words import brief, listed

_HUGE = 1e30  # as a target, it overflows the squared error but not its gradient


def _report(answer: Answer, counts: list[tuple[int, int]]) -> Any:
    return answer(*mine(counts))


@exercise(
    hints=[
        "Follow each rank through the function, and count the collectives that it makes. Remember "
        "the ones inside `total`.",
        "There are two ways to miss them: being any rank but 0, and having seen nothing. A rank "
        "with nothing to add can still add 0.",
        "Work out both totals in the first lines, before any `if` or `return`. Only then let the "
        "rank decide what is returned.",
    ],
)
def progress_report(trial: Trial) -> None:
    counts = [(trial.randint(1, seen // 2), seen) for seen in trial.uneven_sizes(8)]
    counts[-1] = (41, 43)  # far from the others, so that a mean of accuracies stands out
    _judge_report(trial, counts, "some ranks skip a collective.")
    _judge_report(
        trial,
        [(0, 0)] * (trial.world_size - 1) + counts[:1],
        "a rank that has seen nothing skips a collective.",
    )


def _judge_report(trial: Trial, counts: list[tuple[int, int]], hang: str) -> None:
    given = f"The ranks' (correct, seen) were {listed(map(str, counts))}."

    def explain(error: LaunchError) -> Wrong | None:
        if "ZeroDivisionError" in error.diagnosis.cause:
            return Wrong("it divides by one rank's own count.", given, *facts(error))
        if not training.out_of_step(error):
            return None
        return Wrong(hang, given, *facts(error), "Which lines does each rank reach?")

    first, *others = trial.run(_report, counts, explain=explain).results
    if not isinstance(first, float):
        raise Wrong("rank 0 must return a float.", given, f"It returned {brief(first)}.")
    correct, seen = map(sum, zip(*counts, strict=True))
    if not close(first, correct / seen):
        own = counts[0][1] > 0 and close(first, counts[0][0] / counts[0][1])
        raise Wrong(
            "rank 0 reports only its own samples." if own else "the accuracy is wrong.",
            given,
            f"Rank 0 returned {brief(first)}; over all {seen} samples it is "
            f"{brief(correct / seen)}.",
        )
    for rank, result in enumerate(others, 1):
        if result is not None:
            raise Wrong(
                "the other ranks must return None.", f"Rank {rank} returned {brief(result)}."
            )


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # With momentum, a step on a zero gradient moves the weights, and so differs from no step.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def _guard(answer: Answer, net: nn.Module, steps: list[list[Batch]]) -> list[tuple[Any, Any]]:
    model, optimizer = DDP(net), _optimizer(net)
    return [
        (answer(model, optimizer, nn.MSELoss(), *mine(batches)), weights_of(net))
        for batches in steps
    ]


def _explain_skip(error: LaunchError) -> Wrong | None:
    if not training.out_of_step(error):
        return None
    return Wrong(
        "the ranks don't skip together.",
        "One rank's loss was not finite, and from then on their calls didn't pair up.",
        *facts(error),
        "How could a rank with a good batch know that it must skip?",
    )


@exercise(
    hints=[
        "`backward()` is a collective. What decides whether a rank calls it, and is that the same "
        "on every rank?",
        "The ranks need one shared answer to the question 'is any loss bad?', and every rank must "
        "help to find it, on good steps too.",
        "Turn `torch.isfinite(loss)` into a number, all_reduce it so that one bad rank shows in "
        "the result, and branch on that result.",
    ],
)
def guarded_step(trial: Trial) -> None:
    net = training.line(trial)
    faults = {2: (trial.world_size - 1, math.nan), 4: (0, math.inf), 6: (0, _HUGE)}
    steps = [[training.batch(trial) for _ in range(trial.world_size)] for _ in range(8)]
    for step, (rank, value) in faults.items():
        steps[step][rank][1][0] = value
    by_rank = trial.run(_guard, net, steps, explain=_explain_skip).results

    alone = copy.deepcopy(net)
    optimizer = _optimizer(alone)
    for step, outcomes in enumerate(zip(*by_rank, strict=True)):
        when = f"In call {step + 1}, every loss was finite."
        if step in faults:
            culprit, target = faults[step]
            loss = "nan" if math.isnan(target) else "inf"
            when = f"In call {step + 1}, rank {culprit}'s loss was {loss}."
            if target == _HUGE and any(stepped is True for stepped, _ in outcomes):
                raise Wrong(
                    "it steps although a loss is infinite.",
                    when,
                    "The loss overflowed. Its gradient was enormous, but finite.",
                )
        else:
            inputs, targets = training.joined(steps[step])
            optimizer.zero_grad()
            nn.MSELoss()(alone(inputs), targets).backward()
            optimizer.step()
        for rank, (_, weights) in enumerate(outcomes):
            _judge_weights(rank, weights, weights_of(alone), step in faults, when)
        said = [stepped for stepped, _ in outcomes]
        expect_type(said, bool, "True or False", "A tensor gives up its value to bool().")
        if set(said) != {step not in faults}:
            raise Wrong(
                "the result doesn't say whether it stepped.",
                when,
                f"The ranks returned {listed(map(str, said))}.",
            )


def _judge_weights(
    rank: int, weights: torch.Tensor, expected: torch.Tensor, bad: bool, when: str
) -> None:
    if not weights.isfinite().all():
        raise Wrong(
            "a bad gradient reaches the weights.",
            when,
            f"Afterwards rank {rank}'s weights were not finite. Averaging hands one rank's bad "
            "gradient to all of them. Both nan and inf are bad, and 0 times either is nan. "
            "A MAX or MIN over the losses themselves can lose a nan.",
        )
    if close(weights, expected):
        return
    if bad:
        raise Wrong(
            "it changes the weights in a step that must be skipped.",
            when,
            f"Rank {rank}'s weights moved. With momentum, even a gradient of 0 moves them.",
        )
    raise Wrong(
        "a good step differs from one process's.",
        when,
        f"Rank {rank}'s weights are not what one process gets from the joined batch. Is an "
        "earlier gradient still there, or was the step skipped?",
    )
