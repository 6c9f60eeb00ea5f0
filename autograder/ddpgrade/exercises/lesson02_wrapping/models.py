"""The models that this lesson's checks hand to an answer."""

import torch
from torch import nn

from ddpgrade.kit import Trial

State = dict[str, torch.Tensor]


def small_network(trial: Trial, width: int) -> nn.Module:
    """`width` inputs, and new random values in every parameter and buffer. One bias is frozen."""
    last = nn.Linear(width + 1, 2)
    last.bias.requires_grad_(False)
    model = nn.Sequential(nn.Linear(width, width + 1), nn.Tanh(), nn.BatchNorm1d(width + 1), last)
    return randomized(trial, model)


def randomized(trial: Trial, model: nn.Module) -> nn.Module:
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            tensor.fill_(trial.randint(1, 1000))
        else:
            values = trial.randn(*tensor.shape) / 2
            tensor.copy_(values.exp() if name.endswith("running_var") else values)
    return model


def snapshot(model: nn.Module) -> State:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gradients(model: nn.Module) -> State:
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def first_change(before: State, after: State) -> str | None:
    """The name of a tensor that isn't exactly what it was."""
    changed = (n for n in before if n not in after or not torch.equal(before[n], after[n]))
    return next(changed, None)
