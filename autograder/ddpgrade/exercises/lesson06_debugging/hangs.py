"""Repairs of hangs: a report on one rank, a step that one rank skips, and uneven inputs."""

import copy
import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, hangs, raised
from ddpgrade.kit.expect import close, expect, expect_type, odd_rank
from ddpgrade.kit.training import Batch, flat, gradient_of, joined, updates, weights_of
from ddpgrade.kit.words import brief, briefly, listed
from ddplab.trace.events import DDP_GRADIENT_SYNC, JOIN

LR, MOMENTUM, FEATURES, ROWS = 0.1, 0.9, 3, 8


def random_batch(trial: Trial, rows: int = ROWS) -> Batch:
    return trial.randn(rows, FEATURES), trial.randn(rows, 1)


def _paths_differ(error: LaunchError) -> bool:
    """Whether the ranks took different paths, as opposed to passing one line different tensors."""
    sites = {call.site for call in error.diagnosis.calls}
    return error.kind == "deadlock" or (error.kind == "mismatch" and len(sites) > 1)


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
    idle = [(0, 0)] * (trial.world_size - 1)
    _judge_report(trial, idle + counts[:1], "a rank that has seen nothing skips a collective.")
    _judge_report(trial, [(0, counts[0][1]), *idle], "some ranks skip a collective.")


def _judge_report(trial: Trial, counts: list[tuple[int, int]], hang: str) -> None:
    given = f"The ranks' (correct, seen) were {listed(counts)}."
    crashes = [
        Crash(
            raised(ZeroDivisionError), "it divides by zero.", "Which count is never 0?", given=given
        ),
        Crash(_paths_differ, hang, "Which lines does each rank reach?", given=given),
    ]
    correct, seen = map(PerRank, zip(*counts, strict=True))
    first, *others = trial.call(correct, seen, crashes=crashes)
    if not isinstance(first, float):
        raise Wrong("rank 0 must return a float.", given, f"It returned {brief(first)}.")
    total = sum(seen)
    if not close(first, accuracy := sum(correct) / total):
        own = correct[0] > 0 and close(first, correct[0] / seen[0])
        raise Wrong(
            "rank 0 reports only its own samples." if own else "the accuracy is wrong.",
            given,
            f"Rank 0 returned {brief(first)}; over all {total} samples it is {brief(accuracy)}.",
        )
    for rank, result in enumerate(others, 1):
        returned = f"Rank {rank} returned {brief(result)}."
        expect(result is None, "the other ranks must return None.", returned)


SKIPS_ALONE = Crash(
    _paths_differ,
    "the ranks don't skip together.",
    "How could a rank with a good batch know that it must skip?",
    given="In some calls a rank's loss was not finite, and the ranks' collectives didn't pair up.",
)


class GuardedCall(NamedTuple):
    """One call of `guarded_step`, on one rank."""

    returned: Any
    weights: Tensor
    momentum: Tensor


def _shifted_loss(shift: float, outputs: Tensor, targets: Tensor) -> Tensor:
    """A loss of any size, whose gradient is that of the mean squared error."""
    return nn.functional.mse_loss(outputs, targets) + shift


def _guard(
    answer: Answer, net: nn.Module, batches: list[Batch], shifts: list[float]
) -> list[GuardedCall]:
    # With momentum, a step on a zero gradient differs from no step.
    optimizer = torch.optim.SGD(net.parameters(), lr=LR, momentum=MOMENTUM)
    model, calls = DDP(net), []
    for batch, shift in zip(batches, shifts, strict=True):
        returned = answer(model, optimizer, partial(_shifted_loss, shift), *batch)
        states = (optimizer.state.get(parameter, {}) for parameter in net.parameters())
        momentum = flat(state.get("momentum_buffer", torch.empty(0)) for state in states)
        calls.append(GuardedCall(returned, weights_of(net), momentum))
    return calls


@exercise(
    hints=[
        "`backward()` is a collective. What decides whether a rank calls it, and is that the same "
        "on every rank?",
        "The ranks need one shared answer to the question 'is any loss bad?', and every rank must "
        "help to find it, on good steps too.",
        "Turn `torch.isfinite(loss)` into a number, all-reduce it so that one bad rank shows in "
        "the result, and branch on that result.",
    ],
)
def guarded_step(trial: Trial) -> None:
    net = trial.seeded(nn.Linear(FEATURES, 1), shrink=3)
    last = trial.world_size - 1
    # By step, then by rank. A bad target spoils the gradient too, and a shift only the loss.
    bad_targets = {2: {last: math.nan}, 4: {0: math.inf}, 8: dict.fromkeys(trial.ranks, math.nan)}
    shifts = {6: {0: math.inf}, 7: {last // 2: -math.inf}, 9: {0: 1e30}, 10: {last: -1e30}}
    steps = [[random_batch(trial) for _ in trial.ranks] for _ in range(11)]
    for step, targets in bad_targets.items():
        for rank, value in targets.items():
            steps[step][rank][1][0] = value
    unusual = [bad_targets.get(step) or shifts.get(step, {}) for step in range(len(steps))]
    bad = [not all(map(math.isfinite, losses.values())) for losses in unusual]
    by_rank = trial.run(
        _guard,
        net,
        PerRank(map(list, zip(*steps, strict=True))),
        PerRank([shifts.get(i, {}).get(r, 0.0) for i in range(len(steps))] for r in trial.ranks),
        crashes=[SKIPS_ALONE],
    ).results

    good_batches = (joined(batches) for step, batches in enumerate(steps) if not bad[step])
    one_process = updates(net, good_batches, nn.MSELoss(), LR, momentum=MOMENTUM)
    for step, *calls in zip(range(len(steps)), *by_rank, strict=True):
        said = [call.returned for call in calls]
        losses = [f"rank {rank}'s loss was {loss}" for rank, loss in unusual[step].items()]
        when = f"In call {step + 1}, {listed(losses) if losses else 'every loss was finite'}."
        if not bad[step]:
            if all(close(call.weights, weights_of(net)) for call in calls):
                raise Wrong("it doesn't step although every loss is finite.", when)
            next(one_process)
        elif step in shifts and not any(close(call.weights, weights_of(net)) for call in calls):
            why = "Its gradient was finite, as it can be when a loss overflows."
            raise Wrong("it steps although a loss is infinite.", when, why)
        for rank, call in enumerate(calls):
            _judge_step(trial, rank, call.weights, weights_of(net), bad[step], when)
            if bad[step] and not close(call.momentum, by_rank[rank][step - 1].momentum):
                mistake = "it changes the optimizer's state in a step that must be skipped."
                raise Wrong(mistake, when, f"Rank {rank}'s momentum changed.")
        expect_type(said, bool, "True or False", "A tensor gives up its value to bool().")
        if set(said) != {not bad[step]}:
            seen = f"The ranks returned {listed(said)}."
            raise Wrong("the result doesn't say whether it stepped.", when, seen)


def _judge_step(
    trial: Trial, rank: int, weights: Tensor, expected: Tensor, bad: bool, when: str
) -> None:
    if not weights.isfinite().all():
        by_extremes = any(
            call.reduction in ("MAX", "MIN") and "float" in str(call.dtype)
            for call in trial.trace[rank]
        )
        raise Wrong(
            "a bad gradient reaches the weights.",
            when,
            f"Afterwards rank {rank}'s weights were not finite. Averaging hands one rank's bad "
            "gradient to all of them. Both nan and inf are bad, and 0 times either is nan.",
            "If that MAX or MIN is over the losses themselves, it can lose a nan." * by_extremes,
        )
    if close(weights, expected):
        return
    if bad:
        seen = f"Rank {rank}'s weights moved. With momentum, even a gradient of 0 moves them."
        raise Wrong("it changes the weights in a step that must be skipped.", when, seen)
    raise Wrong(
        "a good step differs from one process's.",
        when,
        f"Rank {rank}'s weights are not what one process gets from the joined batch. Is an "
        "earlier gradient still there?",
    )


def _epoch(answer: Answer, net: nn.Module, shard: list[Batch]) -> tuple[Any, Tensor, int]:
    passes: list[None] = []
    net.register_forward_hook(lambda *_: passes.append(None))
    optimizer = torch.optim.SGD(net.parameters(), lr=LR)
    loss = answer(DDP(net), optimizer, nn.HuberLoss(), iter(shard))
    return loss, weights_of(net), len(passes)


def _epoch_alone(
    net: nn.Module, shards: list[list[Batch]], by_active: bool = False
) -> tuple[Tensor, list[float]]:
    """One process's weights and each batch's loss, where a finished rank adds no gradient."""
    net, losses = copy.deepcopy(net), []
    for step in range(max(map(len, shards))):
        active = [shard[step] for shard in shards if step < len(shard)]
        own = torch.stack([nn.HuberLoss()(net(inputs), targets) for inputs, targets in active])
        losses += own.tolist()
        net.zero_grad()
        (own.sum() / len(active if by_active else shards)).backward()
        nn.utils.vector_to_parameters(weights_of(net) - LR * gradient_of(net), net.parameters())
    return weights_of(net), losses


def _uneven_crashes(given: str) -> list[Crash]:
    def in_join(error: LaunchError) -> bool:
        return any(call.origin == JOIN for call in error.diagnosis.calls)

    def has_barrier(error: LaunchError) -> bool:
        return any(call.op == "barrier" for calls in error.run.trace for call in calls)

    def never_synced(error: LaunchError) -> bool:
        return all(call.origin != DDP_GRADIENT_SYNC for calls in error.run.trace for call in calls)

    def has_own_call(error: LaunchError) -> bool:
        made = (call for calls in error.run.trace for call in calls)
        return any(call.origin is None or call.is_object_collective for call in made)

    crash = partial(Crash, given=given)
    return [
        crash(
            raised("has no len()"),
            "it asks a stream for its length.",
            "Count the batches as they come.",
        ),
        crash(
            [hangs, in_join, never_synced],
            "Join waits for an averaging of gradients that never comes.",
            "Does each batch go through the wrapper, and then through backward()?",
        ),
        crash(
            [hangs, in_join, has_own_call],
            "it makes a collective that Join doesn't answer.",
            "A finished rank stands in only for DDP's own calls. One of yours inside the block "
            "shifts every later pair, so the lines above may be innocent.",
        ),
        crash([_paths_differ, has_barrier], "a barrier can't stand in for a missing step."),
        crash(
            _paths_differ,
            "a rank that runs out of batches leaves the others waiting.",
            "Who answers the calls of the ranks that still have work?",
        ),
    ]


@exercise(
    hints=[
        "The broken loop has two kinds of collective: DDP's and its own. `Join` stands in for a "
        "finished rank in only one kind.",
        "Inside the `Join` block, keep a local total of the losses and a local count. When is "
        "every rank sure to be at the same line again?",
        "After the block, all-reduce the total and the count, and divide. Give the tensor a "
        "`dtype`, since a rank without batches may still hold the int 0.",
    ],
)
def train_uneven(trial: Trial) -> None:
    counts = trial.uneven_sizes(2)
    _judge_epoch(trial, counts)
    if trial.world_size > 1:
        _judge_epoch(trial, [0, counts[1], *[0] * (trial.world_size - 2)])


def _judge_epoch(trial: Trial, counts: list[int]) -> None:
    net = trial.seeded(nn.Linear(FEATURES, 1), shrink=3)
    shards = PerRank(
        [random_batch(trial, trial.randint(2, ROWS)) for _ in range(count)] for count in counts
    )
    given = f"The ranks had {listed(counts)} batches."
    run = trial.run(_epoch, net, shards, crashes=_uneven_crashes(given))
    means, replicas, passes = zip(*run.results, strict=True)
    if any(made < count for made, count in zip(passes, counts, strict=True)):
        raise Wrong("it leaves batches out.", given, f"They made {listed(passes)} forward passes.")
    if (rank := odd_rank(replicas)) is not None:
        seen = f"Rank {rank}'s differ from rank 0's. Did every batch go through the wrapper?"
        raise Wrong("the replicas end with different weights.", given, seen)
    expected, losses = _epoch_alone(net, shards)
    if not close(replicas[0], expected):
        if close(replicas[0], _epoch_alone(net, shards, by_active=True)[0]):
            advice = "That is a fair choice, but here a finished rank counts as a gradient of 0."
            raise Wrong("it averages over only the ranks that are still working.", advice)
        advice = "Take one whole step for each batch, starting from a clean gradient."
        raise Wrong("the weights differ from one process's.", given, advice)
    expect_type(means, float)
    mean = sum(losses) / len(losses)
    if not all(close(own, mean) for own in means):
        agree = all(close(own, means[0]) for own in means)
        raise Wrong(
            "the mean loss is wrong." if agree else "the ranks return different losses.",
            given,
            f"They returned {briefly(means)}; the mean over all {len(losses)} batches is "
            f"{brief(mean)}. Every batch counts the same, whatever its size and its rank.",
        )
