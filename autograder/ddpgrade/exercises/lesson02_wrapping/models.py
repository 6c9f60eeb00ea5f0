"""The models that this lesson's checks hand to an answer, and copies of their tensors."""

import torch
from torch import nn

from ddpgrade.kit import Trial

Tensors = dict[str, torch.Tensor]  # by name, as in a state dict


def small_network(trial: Trial, width: int) -> nn.Module:
    """A random model with `width` inputs, some buffers, and one frozen bias."""
    last = nn.Linear(width + 1, 2)
    last.bias.requires_grad_(False)
    model = nn.Sequential(nn.Linear(width, width + 1), nn.Tanh(), nn.BatchNorm1d(width + 1), last)
    return randomized(trial, model)


def tied_network(trial: Trial, width: int) -> nn.Module:
    """Like `small_network`, but in float64, with its first layer frozen and a weight used twice."""
    first, second, third = (nn.Linear(width, width) for _ in range(3))
    first.requires_grad_(False)
    third.weight = second.weight
    norm, last = nn.BatchNorm1d(width), nn.Linear(width, 2)
    model = nn.Sequential(first, second, nn.Tanh(), third, nn.Tanh(), norm, last).double()
    for parameter in randomized(trial, model).parameters():
        parameter.data /= 3  # so that float32 can't hold its values
    norm.register_buffer("samples_seen", torch.tensor(2**60 + trial.randint(0, 100) * 1024))
    norm.register_buffer("scratch", torch.zeros(2), persistent=False)  # not in the state dict
    return model


def randomized(trial: Trial, model: nn.Module) -> nn.Module:
    """`model`, with new random values in every parameter and buffer."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            tensor.fill_(trial.randint(1, 1000))
        else:
            values = trial.randn(*tensor.shape) / 2
            tensor.copy_(values.exp() if name.endswith("running_var") else values)
    return model


def snapshot(model: nn.Module) -> Tensors:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gradients(model: nn.Module) -> Tensors:
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def identical(a: torch.Tensor, b: object) -> bool:
    return isinstance(b, torch.Tensor) and a.dtype == b.dtype and a.equal(b)


def first_change(before: Tensors, after: Tensors) -> str | None:
    """The name of a tensor that isn't exactly what it was."""
    return next((name for name in before if not identical(before[name], after.get(name))), None)


def after_backward(model: nn.Module, batch: torch.Tensor, target: float) -> nn.Module:
    """`model`, with the gradients of a loss on `batch`.

    Without a target of its own, BatchNorm would give every rank one gradient for its bias.
    """
    batch = batch.to(next(model.parameters()).dtype)
    nn.functional.mse_loss(model(batch), batch[:, :2] + target).backward()
    return model


def mean_of(by_rank: list[Tensors]) -> Tensors:
    return {name: torch.stack([own[name] for own in by_rank]).mean(0) for name in by_rank[0]}
