"""Training with the student's step function, compared call by call with one process."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, PerRank, Trial, Wrong
from ddpgrade.kit.crashes import Crash
from ddpgrade.kit.expect import close, expect, factor_between
from ddpgrade.kit.training import Batch, Criterion, gradient_of, joined, updates, weights_of
from ddpgrade.kit.words import counted
from ddplab.trace.events import DDP_GRADIENT_SYNC, Call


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


class SoloStep(NamedTuple):
    """The same step in one process, on the joined batch."""

    loss: float
    norm: float  # before clipping
    gradient: Tensor  # after it
    weights: Tensor
    local_losses: list[float]  # over each rank's samples alone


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
    by_rank, (solo, *_) = zip(*trial.run(_train, work, calls, crashes=crashes).results, strict=True)
    for index, (alone, *ranks) in enumerate(zip(solo, *by_rank, strict=True)):
        if all(close(step.weights, alone.weights) for step in ranks):
            continue
        when = f"In call {index + 1} on {counted(len(ranks), 'rank')}"
        got = _common_gradient(ranks, when, synced=any(map(synced_passes, trial.trace)))
        if index and close(got, alone.gradient + solo[index - 1].gradient):
            seen = f"{when}, the optimizer was given this step's gradient plus the last one's."
            advice = "backward() adds to whatever is in .grad."
            raise Wrong("gradients are left over from the step before.", seen, advice)
        judge_gradient(index, got, alone)
        if close(got, alone.gradient):
            seen = f"{when}, something other than one plain optimizer.step() changed them."
            raise Wrong("the gradient is right, but the weights are not.", seen)
        if factor := factor_between(got, alone.gradient):
            raise Wrong(
                f"the gradient is too {'large' if factor > 1 else 'small'}.",
                f"{when}, the optimizer was given {factor:.3f} times one process's gradient.",
                "DDP divides the sum of the ranks' gradients by the world size, and by no more.",
            )
        gap = (got - alone.gradient).norm() / alone.gradient.norm()
        seen = f"{when}, the gradient differs from the joined batch's by {gap:.0%} of its length."
        advice = "Does every sample count once, and nothing from an earlier call?"
        raise Wrong("the ranks agree, but not with one process.", seen, advice)
    return [([own[index].returned for own in by_rank], alone) for index, alone in enumerate(solo)]


def _common_gradient(ranks: Sequence[RankStep], when: str, synced: bool) -> Tensor:
    """The one gradient that all ranks stepped with. Raises the reason if there is none."""
    for rank, (_, applied, _) in enumerate(ranks):
        seen = f"{when}, rank {rank} didn't step its optimizer. DDP shares gradients, no more."
        expect(any(step.applied for step in ranks), "the weights never change.", seen)
        expect(applied, "only some ranks update their weights.", seen)
        seen = f"{when}, rank {rank} called optimizer.step() {len(applied)} times."
        expect(len(applied) == 1, "it takes more than one step.", seen)
        seen = f"{when}, every .grad was None or zero at optimizer.step(). Check the order."
        expect(applied[0].any(), "the optimizer steps with no gradient.", seen)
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


def _train(
    answer: Answer, work: Workload, calls: list[Any]
) -> tuple[list[RankStep], list[SoloStep]]:
    _translate_autograd_warning()
    # In a rank, because making an optimizer costs the notebook seconds of imports.
    solo = list(_train_alone(work)) if dist.get_rank() == 0 else []
    model, steps = DistributedDataParallel(work.model), []
    optimizer = _optimizer(model)
    optimizer.register_step_pre_hook(lambda *_: applied.append(gradient_of(model)))
    for arguments in calls:
        applied: list[Tensor] = []
        returned = answer(model, optimizer, *arguments)
        returned = returned.detach() if isinstance(returned, Tensor) else returned
        steps.append(RankStep(returned, applied, weights_of(model)))
    return steps, solo


def _train_alone(work: Workload) -> Iterator[SoloStep]:
    model, criterion = copy.deepcopy(work.model), work.criterion
    optimizer = _optimizer(model)
    for by_rank in work.batches:
        shares = [joined(micro_batches) for micro_batches in by_rank]
        local = [criterion(model(inputs), targets).item() for inputs, targets in shares]
        (step,) = updates(model, [joined(shares)], criterion, optimizer, max_norm=work.max_norm)
        yield SoloStep(step.loss, step.norm, gradient_of(model), weights_of(model), local)


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # Not Adam, which would hide a gradient of the wrong size.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def _translate_autograd_warning() -> None:
    """Replace PyTorch's warning, a long paragraph for the authors of operators, with one line."""
    show = warnings.showwarning

    def translated(message: Warning | str, *details: Any, **options: Any) -> None:
        if str(message).startswith("c10d::") and "autograd kernel" in str(message):
            print("Warning: backward() ran through a collective. All-reduce a detached copy.")
        else:
            show(message, *details, **options)

    warnings.showwarning = translated
