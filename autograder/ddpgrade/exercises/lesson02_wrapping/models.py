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


def first_change(before: Tensors, after: Tensors) -> str | None:
    """The name of a tensor that isn't exactly what it was."""
    return next((n for n in before if n not in after or not before[n].equal(after[n])), None)
