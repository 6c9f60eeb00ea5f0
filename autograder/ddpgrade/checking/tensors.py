"""Models and gradients as single vectors, which checks compare."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from ddpgrade.checking.evidence import close
from ddpgrade.checking.trial import Trial

Model = TypeVar("Model", bound=nn.Module)


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def weights_of(model: nn.Module) -> Tensor:
    return flat(model.parameters())


def seeded(trial: Trial, model: Model, shrink: int) -> Model:
    """`model`, with weights that follow from the trial's seed: normal ones, over `shrink`."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(trial.randn(*parameter.shape) / shrink)
    return model


def factor_between(got: Tensor, wanted: Tensor, tolerance: float = 1e-3) -> float | None:
    """The number that `wanted` was multiplied by, if that is all that happened to it."""
    got, wanted = got.double(), wanted.double()
    factor = (got @ wanted / (wanted @ wanted)).item()
    return factor if close(got, factor * wanted, tolerance) else None
