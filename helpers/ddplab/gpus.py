"""Asking, in a rank of `launch`, which simulated GPU a tensor or a model is on.

Only what was moved has a place. A tensor that is computed or copied from it counts as being on the
CPU, and so does one that is loaded without `map_location`. `.device` always tells the truth, "cpu".
"""

import torch
from torch import nn

from ddplab.instrument.simulated_gpus.devices import name_devices
from ddplab.instrument.simulated_gpus.requests import common_gpu, gpus_of


def simulated_gpu(value: torch.Tensor | nn.Module) -> int | None:
    """The index of the simulated GPU that a tensor or a whole model was moved to, or None."""
    return common_gpu(value)


def where(value: torch.Tensor | nn.Module) -> str:
    """The device's name: "cpu", or for example "cuda:1 (simulated)". Stands in for `.device`."""
    return name_devices(gpus_of(value))
