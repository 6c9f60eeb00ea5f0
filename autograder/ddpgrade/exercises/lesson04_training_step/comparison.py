"""Training with the student's step function, compared call by call with one process."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, PerRank, Trial, Wrong
from ddpgrade.kit.crashes import Crash
from ddpgrade.kit.expect import close, expect, factor_between
from ddpgrade.kit.training import (
    Batch,
    Criterion,
    gradient_of,
    joined,
    one_thread,
    updates,
    weights_of,
)
from ddpgrade.kit.words import counted
from ddplab.trace.events import DDP_GRADIENT_SYNC, Call

LR, MOMENTUM = 0.1, 0.9  # of SGD. Adam would hide a gradient of the wrong size.


class Workload(NamedTuple):
    """What is trained, and on which data."""

    batches: list[list[list[Batch]]]  # by step, then by rank, then by micro-batch
    model: nn.Module
    criterion: Criterion
    max_norm: float = math.inf


class RankStep(NamedTuple):
    """One call of the student's function, on one rank."""

    returned: Any
    applied: list[Tensor]  # the gradient at each optimizer.step()
    weights: Tensor
    samples_held: int  # the most at one time between their forward and their backward pass


class SoloStep(NamedTuple):
    """The same step in one process, on the joined batch."""

    loss: float
    norm: float  # before clipping
    gradient: Tensor  # after it
    weights: Tensor
    local_losses: list[float]  # over each rank's samples alone
    local_gradients: list[Tensor]


def train(
    trial: Trial,
    work: Workload,
    arguments: Callable[[list[Batch]], Sequence[Any]],
    judge_gradient: Callable[[int, Tensor, SoloStep], None] = lambda *_: None,
    crashes: Sequence[Crash] = (),
) -> list[tuple[list[Any], SoloStep]]:
    """For each step, what the ranks returned and one process's step. Their weights must be equal.

    The answer gets the model, the optimizer and `arguments(its micro-batches)`. Gradients only
    explain wrong weights: `judge_gradient(index, gradient, alone)` raises the exercise's verdicts.
    """
    calls = PerRank([arguments(step[rank]) for step in work.batches] for rank in trial.ranks)
    by_rank = trial.run(_train, work.model, calls, crashes=crashes).results
    with one_thread():
        solo = list(_train_alone(work))
    for index, (alone, *ranks) in enumerate(zip(solo, *by_rank, strict=True)):
        if all(close(step.weights, alone.weights) for step in ranks):
            continue
        when = f"In call {index + 1} on {counted(len(ranks), 'rank')}"
        before = solo[index - 1].weights if index else weights_of(work.model)
        _expect_one_step(ranks, when, before)
        got = _common_gradient(ranks, when, synced=any(map(synced_passes, trial.trace)))
        if close(got, alone.gradient):
            seen = f"{when}, something other than one plain optimizer.step() changed them."
            raise Wrong("the gradient is right, but the weights are not.", seen)
        if index and close(got, alone.gradient + solo[index - 1].gradient):
            seen = f"{when}, the optimizer was given this step's gradient plus the last one's."
            advice = "backward() adds to whatever is in .grad."
            raise Wrong("gradients are left over from the step before.", seen, advice)
        judge_gradient(index, got, alone)
        if factor := factor_between(got, alone.gradient):
            raise _wrong_size(factor, when, trial.world_size, first_call=index == 0)
        gap = (got - alone.gradient).norm() / alone.gradient.norm()
        seen = f"{when}, the gradient differs from the joined batch's by {gap:.0%} of its length."
        advice = "Does every sample count once, and nothing from an earlier call?"
        raise Wrong("the ranks agree, but not with one process.", seen, advice)
    return [([own[index].returned for own in by_rank], alone) for index, alone in enumerate(solo)]


def _wrong_size(factor: float, when: str, world_size: int, first_call: bool) -> Wrong:
    seen = f"{when}, the optimizer was given {factor:.3f} times one process's gradient."
    if factor < 0:
        return Wrong("the gradient points the wrong way.", seen)
    mistake = f"the gradient is too {'large' if factor > 1 else 'small'}."
    # A mistake about the world size shows in every call, so also in the first.
    if first_call and any(close(factor, world_size**power, 1e-3) for power in (-2, -1, 1, 2)):
        advice = "DDP divides the sum of the ranks' gradients by the world size, and by no more."
        return Wrong(mistake, seen, advice)
    return Wrong(mistake, seen)


def _expect_one_step(ranks: Sequence[RankStep], when: str, before: Tensor) -> None:
    """Every rank must have stepped its optimizer once. `before` are the weights before the call."""
    for rank, (_, applied, weights, _) in enumerate(ranks):
        seen = f"{when}, rank {rank} didn't step its optimizer."
        if not applied:
            expect(close(weights, before), "it changes the weights without the optimizer.", seen)
            seen += " DDP shares gradients, no more."
            expect(any(step.applied for step in ranks), "the weights never change.", seen)
            raise Wrong("only some ranks update their weights.", seen)
        seen = f"{when}, rank {rank} called optimizer.step() {len(applied)} times."
        expect(len(applied) == 1, "it takes more than one step.", seen)


def _common_gradient(ranks: Sequence[RankStep], when: str, synced: bool) -> Tensor:
    """The one gradient that all ranks stepped with. Raises the reason if there is none."""
    for rank, (_, applied, _, _) in enumerate(ranks):
        seen = f"{when}, every .grad was None or zero at optimizer.step()."
        advice = "Does backward() run, with nothing zeroed between it and the step?"
        expect(applied[0].any(), "the optimizer steps with no gradient.", seen, advice)
        seen = f"{when}, rank {rank} stepped with nan or inf. Is something divided by zero?"
        expect(applied[0].isfinite().all(), "the gradient isn't finite.", seen)
    if all(close(step.applied[0], ranks[0].applied[0]) for step in ranks):
        return ranks[0].applied[0]
    advice = (
        "DDP did average gradients, but something local was added or done to them afterwards."
        if synced
        else "DDP never averaged them. It does so only after a forward pass through the "
        "wrapper, outside no_sync()."
    )
    raise Wrong("the ranks step with different gradients.", f"{when}, they part ways.", advice)


def synced_passes(calls: Sequence[Call]) -> int:
    """A rank's backward passes in which DDP all-reduced, however many buckets each took."""
    return len({call.synced_steps for call in calls if call.origin == DDP_GRADIENT_SYNC})


def _train(answer: Answer, net: nn.Module, calls: list[Any]) -> list[RankStep]:
    _translate_autograd_warning()
    model, steps = DistributedDataParallel(net), []
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)
    optimizer.register_step_pre_hook(lambda *_: applied.append(gradient_of(model)))
    held = [0]

    def count_samples(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        if output.requires_grad:
            held.append(held[-1] + len(output))
            output.register_hook(lambda _: held.append(0))

    net.register_forward_hook(count_samples)
    for arguments in calls:
        applied: list[Tensor] = []
        held[:] = [0]
        returned = answer(model, optimizer, *arguments)
        returned = returned.detach() if isinstance(returned, Tensor) else returned
        steps.append(RankStep(returned, applied, weights_of(model), max(held)))
    return steps


def _train_alone(work: Workload) -> Iterator[SoloStep]:
    model, criterion = copy.deepcopy(work.model), work.criterion
    shares = [list(map(joined, by_rank)) for by_rank in work.batches]
    steps = updates(
        model, map(joined, shares), criterion, LR, max_norm=work.max_norm, momentum=MOMENTUM
    )
    for by_rank in shares:
        losses, gradients = [], []
        for local in updates(model, by_rank, criterion, 0):  # a rate of 0 only measures
            losses.append(local.loss)
            gradients.append(gradient_of(model))
        loss, norm = next(steps)
        yield SoloStep(loss, norm, gradient_of(model), weights_of(model), losses, gradients)


def _translate_autograd_warning() -> None:
    """Replace PyTorch's warning, a long paragraph for the authors of operators, with one line."""
    show = warnings.showwarning

    def translated(message: Warning | str, *details: Any, **options: Any) -> None:
        if str(message).startswith("c10d::") and "autograd kernel" in str(message):
            print("Warning: backward() ran through a collective. All-reduce a detached copy.")
        else:
            show(message, *details, **options)

    warnings.showwarning = translated
