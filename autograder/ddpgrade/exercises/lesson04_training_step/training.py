"""A few steps of training by the student's function, beside the same steps in one process."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, Trial, Wrong, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close, factor_between
from ddpgrade.kit.training import flat, weights_of
from ddpgrade.kit.words import counted
from ddplab import Run
from ddplab.trace.events import DDP_GRADIENT_SYNC, Call

Batch = tuple[Tensor, Tensor]
Criterion = Callable[[Tensor, Tensor], Tensor]
# Gives the student's arguments after the model and the optimizer, from a rank's batches.
Arguments = Callable[["Task", list[Batch]], tuple[Any, ...]]

FEATURES, CLASSES = 5, 4


@dataclass(frozen=True)
class Task:
    """`batches[step][rank]` is a list of micro-batches; it has one item without accumulation."""

    model: nn.Module
    criterion: Criterion
    batches: list[list[list[Batch]]]
    max_norm: float = math.inf


@dataclass
class Step:
    """One call of the student's function, on one rank."""

    returned: Any = None
    weights: Tensor = field(default_factory=lambda: torch.empty(0))
    applied: list[Tensor] = field(default_factory=list)  # the gradient at each optimizer.step()


@dataclass(frozen=True)
class Reference:
    """The same step in one process. `local_losses` are over each rank's samples alone."""

    loss: float
    local_losses: list[float]
    norm: float  # before clipping
    gradient: Tensor  # after it
    weights: Tensor


@dataclass(frozen=True)
class Training:
    run: Run
    steps: list[tuple[Step, ...]]  # by step, then by rank
    references: list[Reference]


def small_model(trial: Trial) -> nn.Module:
    model = nn.Sequential(nn.Linear(FEATURES, 7), nn.Tanh(), nn.Linear(7, CLASSES))
    return trial.seeded(model, shrink=2)


def plain_task(trial: Trial, micro_batches: Sequence[int]) -> Task:
    """A step for each count. The criterion varies with the world size, so none can be assumed."""
    classify, rows = trial.world_size % 2 == 0, trial.randint(3, 6)

    def batch() -> Batch:
        scores = trial.randn(rows, CLASSES)
        return trial.randn(rows, FEATURES), scores.argmax(1) if classify else scores

    ranks = range(trial.world_size)
    batches = [[[batch() for _ in range(count)] for _ in ranks] for count in micro_batches]
    return Task(small_model(trial), nn.CrossEntropyLoss() if classify else nn.MSELoss(), batches)


def train(
    trial: Trial,
    task: Task,
    arguments: Arguments,
    explain: Callable[[LaunchError], Wrong | None] | None = None,
) -> Training:
    run = trial.run(_train_on_rank, task, arguments, explain=explain)
    steps = list(zip(*(steps for steps, _ in run.results), strict=True))
    return Training(run, steps, references=run.results[0][1])


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # Not Adam, which would hide a gradient of the wrong size.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def _gradient(model: nn.Module) -> Tensor:
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return flat(grads)


def _translate_autograd_warning() -> None:
    """In a rank: torch's own words are a long paragraph for the authors of operators."""
    show = warnings.showwarning

    def translated(message: Warning | str, *details: Any, **options: Any) -> None:
        if str(message).startswith("c10d::") and "autograd kernel" in str(message):
            print("Warning: backward() ran through a collective. All-reduce a detached copy.")
        else:
            show(message, *details, **options)

    warnings.showwarning = translated


def _train_on_rank(
    answer: Answer, task: Task, arguments: Arguments
) -> tuple[list[Step], list[Reference]]:
    _translate_autograd_warning()
    # In a rank, because making an optimizer costs the notebook seconds of imports.
    references = _train_alone(task) if dist.get_rank() == 0 else []
    model = DistributedDataParallel(task.model)
    optimizer = _optimizer(model)
    steps: list[Step] = []
    optimizer.register_step_pre_hook(lambda *_: steps[-1].applied.append(_gradient(model)))
    for by_rank in task.batches:
        steps.append(Step())
        returned = answer(model, optimizer, *arguments(task, mine(by_rank)))
        steps[-1].returned = returned.detach() if isinstance(returned, Tensor) else returned
        steps[-1].weights = weights_of(model)
    return steps, references


def _train_alone(task: Task) -> list[Reference]:
    model = copy.deepcopy(task.model)
    optimizer = _optimizer(model)

    def loss_over(batches: list[Batch]) -> Tensor:
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        return task.criterion(model(inputs), targets)

    references = []
    for by_rank in task.batches:
        local = [loss_over(batches).item() for batches in by_rank]
        loss = loss_over([batch for batches in by_rank for batch in batches])
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), task.max_norm).item()
        optimizer.step()
        references.append(Reference(loss.item(), local, norm, _gradient(model), weights_of(model)))
    return references


def synced_passes(calls: Sequence[Call]) -> int:
    """A rank's backward passes in which DDP all-reduced, however many buckets each took."""
    return len({call.synced_steps for call in calls if call.origin == DDP_GRADIENT_SYNC})


def gradient_rounds(training: Training) -> int:
    return max(map(synced_passes, training.run.trace))


def require_same_weights(
    training: Training, explain: Callable[[int, Tensor], Wrong | None] | None = None
) -> None:
    """After each step, every rank must hold one process's weights.

    The gradients are only consulted to say why not. `explain(step, gradient)` may recognise a
    mistake that is the exercise's own.
    """
    for index, (ranks, alone) in enumerate(zip(training.steps, training.references, strict=True)):
        if all(close(step.weights, alone.weights) for step in ranks):
            continue
        when = f"In call {index + 1} on {counted(len(ranks), 'rank')}"
        got = _common_gradient(training, ranks, when)
        if index and close(got, alone.gradient + training.references[index - 1].gradient):
            raise Wrong(
                "gradients are left over from the step before.",
                f"{when}, the optimizer was given this step's gradient plus the last one's.",
                "backward() adds to whatever is in .grad.",
            )
        if explain and (mistake := explain(index, got)):
            raise mistake
        if close(got, alone.gradient):
            raise Wrong(
                "the gradient is right, but the weights are not.",
                f"{when}, something other than one plain optimizer.step() changed them.",
            )
        if factor := factor_between(got, alone.gradient):
            raise Wrong(
                f"the gradient is too {'large' if factor > 1 else 'small'}.",
                f"{when}, the optimizer was given {factor:.3f} times one process's gradient.",
                "DDP divides the sum of the ranks' gradients by the world size, and by no more.",
            )
        raise Wrong(
            "the ranks agree, but not with one process.",
            f"{when}, the gradient differs from the joined batch's by "
            f"{(got - alone.gradient).norm() / alone.gradient.norm():.0%} of its length.",
            "Does every sample count once, and nothing from an earlier call?",
        )


def _common_gradient(training: Training, ranks: Sequence[Step], when: str) -> Tensor:
    """The one gradient that all ranks stepped with, or the reason why there is none."""
    for rank, step in enumerate(ranks):
        if not step.applied:
            some = any(other.applied for other in ranks)
            raise Wrong(
                "only some ranks update their weights." if some else "the weights never change.",
                f"{when}, rank {rank} didn't step its optimizer. DDP shares gradients, no more.",
            )
        if len(step.applied) > 1:
            raise Wrong(
                "it takes more than one step.",
                f"{when}, rank {rank} called optimizer.step() {len(step.applied)} times.",
            )
        if not step.applied[0].any():
            raise Wrong(
                "the optimizer steps with no gradient.",
                f"{when}, every .grad was None or zero at optimizer.step(). Check the order.",
            )
        if not step.applied[0].isfinite().all():
            raise Wrong(
                "the gradient isn't finite.",
                f"{when}, rank {rank} stepped with nan or inf. Is something divided by zero?",
            )
    got = ranks[0].applied[0]
    if not all(close(step.applied[0], got) for step in ranks):
        advice = (
            "DDP did average gradients, but something local was added or done to them afterwards."
            if gradient_rounds(training)
            else "DDP never averaged them. It does so only after a forward pass through the "
            "wrapper, outside no_sync()."
        )
        raise Wrong("the ranks step with different gradients.", f"{when}, they part ways.", advice)
    return got
