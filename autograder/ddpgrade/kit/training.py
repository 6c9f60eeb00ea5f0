"""Training in one process, which is what a check compares the ranks' training with."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]  # inputs and targets
Criterion = Callable[[Tensor, Tensor], Tensor]
Model = TypeVar("Model", bound=nn.Module)


class Update(NamedTuple):
    """One step's loss, and the norm of its gradient before clipping; NaN without `max_norm`."""

    loss: float
    norm: float


def updates(
    model: nn.Module,
    batches: Iterable[Batch],
    criterion: Criterion,
    optimizer: torch.optim.Optimizer | float,
    *,
    max_norm: float | None = None,
    momentum: float = 0,
) -> Iterator[Update]:
    """Train `model` in place, and yield after each step, while its gradients are still there.

    A number as `optimizer` is the learning rate of SGD with `momentum`. Prefer that outside the
    ranks, since a process's first optimizer costs it seconds of imports.
    """
    velocities: dict[Tensor, Tensor] = {}
    for inputs, targets in batches:
        model.zero_grad()
        with torch.enable_grad():
            loss = criterion(model(inputs), targets)
            loss.backward()
        norm = math.nan
        if max_norm is not None:
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm).item()
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.step()
        else:
            _descend(model, optimizer, momentum, velocities)
        yield Update(loss.item(), norm)


@torch.no_grad()
def _descend(
    model: nn.Module, lr: float, momentum: float, velocities: dict[Tensor, Tensor]
) -> None:
    for parameter in model.parameters():
        if parameter.grad is not None:
            step = parameter.grad
            if momentum:
                step = velocities[parameter] = momentum * velocities.get(parameter, 0) + step
            parameter.add_(step, alpha=-lr)


def trained(model: Model, batches: Iterable[Batch], criterion: Criterion, lr: float) -> Model:
    """A copy of `model`, after a step of plain SGD on each batch."""
    model = copy.deepcopy(model)
    list(updates(model, batches, criterion, lr))
    return model


@contextmanager
def one_thread() -> Iterator[None]:
    """For many tiny steps outside the ranks: on a busy machine, each waits for every thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def joined(batches: Iterable[Batch]) -> Batch:
    """The ranks' batches as the one batch that a single process would have."""
    inputs, targets = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(targets)


def flat(tensors: Iterable[Tensor]) -> Tensor:
    """A copy of all their numbers, as one vector."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def weights_of(model: nn.Module) -> Tensor:
    return flat(model.parameters())


def gradient_of(model: nn.Module) -> Tensor:
    """As one vector, with zeros for a parameter that has no gradient."""
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
