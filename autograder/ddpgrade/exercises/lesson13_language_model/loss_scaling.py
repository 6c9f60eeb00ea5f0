"""`scaled_step`: a step with a scaled loss, which every rank skips if any rank overflows."""

import copy
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import Crash, hangs, raised
from ddpgrade.kit.expect import close, expect, expect_type, factor_between
from ddpgrade.kit.forbidden import FORBIDDEN, forbid
from ddpgrade.kit.training import Batch, joined, updates, weights_of
from ddplab.trace.events import DDP_ORIGINS

_LR, _MOMENTUM = 0.05, 0.9
_CRITERION = nn.MSELoss()
_ONE_RANK_SKIPS = (
    "a rank leaves out its backward pass.",
    "In one step, only one rank's loss was NaN. What do the others do inside `backward()`?",
)
_CRASHES = [
    FORBIDDEN,
    Crash(hangs, *_ONE_RANK_SKIPS),
    Crash(raised("Expected to have finished reduction"), *_ONE_RANK_SKIPS, show="nothing"),
]


class Overflow(NamedTuple):
    """One rank gets this value in one parameter's gradient or, without a parameter, in its loss."""

    rank: int
    value: float
    parameter: int | None = None

    def __str__(self) -> str:
        where = "its loss" if self.parameter is None else "one number of one gradient"
        return f"rank {self.rank} had {self.value} in {where}"


class Step(NamedTuple):
    batches: list[Batch]  # by rank
    scale: float
    overflow: Overflow | None


class Taken(NamedTuple):
    """One step on one rank."""

    returned: Any
    scale: float  # by which the backward pass was multiplied
    weights: Tensor


def _train(answer: Answer, net: nn.Module, steps: list[Step], max_norm: float) -> list[Taken]:
    forbid("torch.amp:GradScaler")
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=_LR, momentum=_MOMENTUM)
    return [_take(answer, model, optimizer, step, max_norm) for step in steps]


def _take(answer: Answer, model: nn.Module, optimizer: Any, step: Step, max_norm: float) -> Taken:
    inputs, targets = mine(step.batches)
    loss, scales, spoiling = _CRITERION(model(inputs), targets), [0.0], None
    if (bad := step.overflow) and bad.rank == dist.get_rank():
        if bad.parameter is None:
            loss = loss * bad.value
        else:
            spoiling = [*model.parameters()][bad.parameter].register_hook(
                lambda gradient: gradient.put(torch.tensor([1]), torch.tensor([bad.value]))
            )
    loss.register_hook(lambda gradient: scales.append(gradient.item()))
    returned = answer(model, optimizer, loss.clone(), step.scale, max_norm)
    if spoiling:
        spoiling.remove()
    return Taken(returned, scales[-1], weights_of(model))


@exercise(
    hints=[
        "List the stages in order: clear, backward, unscale, test, clip, step. After which of them "
        "do all the ranks hold the same numbers, infinities included?",
        "Always run the backward pass, on `loss * scale`. Then divide each `.grad` by `scale` in "
        "place. `isfinite().all()` rules out both inf and NaN, and every gradient needs the test.",
        "If any gradient isn't finite, return False without calling `optimizer.step()`. Otherwise "
        "call `nn.utils.clip_grad_norm_`, step and return True. Clear the gradients first.",
    ],
)
def scaled_step(trial: Trial) -> None:
    net = trial.seeded(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), 2)
    last = trial.world_size - 1

    def step(overflow: Overflow | None = None, size: float = 1) -> Step:
        batches = [(trial.randn(5, 4), size * trial.randn(5, 2)) for _ in trial.ranks]
        return Step(batches, 2.0 ** trial.randint(5, 9), overflow)

    # The first step needs no clipping, and the second does.
    steps = [step(), step(size=200), step(Overflow(last, math.inf, 0)), step()]
    steps += [step(Overflow(0, -math.inf, -1)), step(Overflow(last, math.nan, 2)), step()]
    steps += [step(Overflow(trial.randint(0, last), math.nan)), step()]
    sound = [joined(each.batches) for each in steps if not each.overflow]
    first = next(updates(copy.deepcopy(net), sound, _CRITERION, _LR, max_norm=math.inf))
    max_norm = 3 * first.norm
    by_rank = trial.run(_train, net, steps, max_norm, crashes=_CRASHES).results

    before = weights_of(net)
    alone = updates(net, sound, _CRITERION, _LR, max_norm=max_norm, momentum=_MOMENTUM)
    for number, (each, taken) in enumerate(zip(steps, zip(*by_rank, strict=True), strict=True)):
        expect_type([own.returned for own in taken], bool, "True or False")
        if each.overflow:
            _judge_skip(each.overflow, taken, before)
        else:
            unclipped = next(alone).norm / max_norm
            _judge_step(number, each, taken, before, weights_of(net), unclipped)
        before = taken[0].weights
    for call in (call for calls in trial.trace for call in calls):
        expect(
            call.origin in DDP_ORIGINS,
            "it calls a collective of its own.",
            f"Rank {call.rank} called {call.op} at {call.site}.",
            "What does DDP's all-reduce make of one rank's infinity?",
        )


def _judge_skip(overflow: Overflow, taken: tuple[Taken, ...], before: Tensor) -> None:
    story = f"In one step, {overflow}."
    if not all(own.weights.isfinite().all() for own in taken):
        ask = (
            "Is every number of every gradient tested, for inf, -inf and NaN? One result of "
            "`model.parameters()` can be looped over only once."
        )
        raise Wrong("an overflow reaches the weights.", story, ask)
    if not all(torch.equal(own.weights, before) for own in taken):
        why = "Even on a gradient of zeros, an optimizer with momentum moves the weights."
        raise Wrong("it takes a step despite an overflow.", story, why)
    expect(not any(own.returned for own in taken), "it returns True for a skipped step.", story)


def _judge_step(
    number: int, step: Step, taken: tuple[Taken, ...], before: Tensor, wanted: Tensor, norm: float
) -> None:
    """`norm` is the gradient's, as a multiple of `max_norm`."""
    story = f"In step {number}, the scale was {step.scale:g} and nothing overflowed."
    for own in taken:
        seen = f"The gradient that reached the loss was {own.scale:g}."
        expect(own.scale == step.scale, "its backward pass isn't scaled.", story, seen)
        if close(own.weights - before, wanted - before, 1e-3):
            expect(own.returned, "it returns False for a step that it took.", story)
            continue
        if torch.equal(own.weights, before):
            ask = "Is something left of an earlier step's overflow?" if number > 1 else ""
            raise Wrong("it skips a sound step.", story, ask)
        factor = factor_between(own.weights - before, wanted - before, 0.02) or math.nan
        seen = f"The weights moved {factor:.3g} times as far as one process's."
        if number == 0 and (close(factor, step.scale, 0.02) or close(factor, 1 / norm, 0.02)):
            raise Wrong("it doesn't unscale the gradients.", story, seen)
        if number == 0 and close(factor * norm * step.scale, 1, 0.02):
            raise Wrong("it clips before it unscales.", story, seen)
        if number == 1 and (own.weights - before).norm() > 2 * (wanted - before).norm():
            raise Wrong("it doesn't clip the gradient to `max_norm`.", story)
        ask = "Are the last step's gradients cleared? Is the norm that of all gradients together?"
        raise Wrong("its weights aren't those of one process.", story, ask)
