"""Naming and choosing a simulated GPU, which both kinds of simulation do alike."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import nn

from ddplab.analysis.words import counted
from ddplab.instrument import torch_private
from ddplab.trace.events import Refusal

Device = torch.device  # under `launch`, that name is given to a stand-in


def is_device(value: Any) -> bool:
    return isinstance(value, str | int | Device) and not isinstance(value, bool)


def name_devices(gpus: set[int | None]) -> str:
    """For example "cpu and cuda:1 (simulated)"."""
    names = ("cpu" if gpu is None else f"cuda:{gpu} (simulated)" for gpu in gpus)
    return " and ".join(sorted(names)) or "cpu"


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, nn.Module):
        return list(chain(value.parameters(), value.buffers()))
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def half_moved(gpus: set[int | None]) -> ValueError:
    """DDP's error for a model that is partly on the CPU."""
    return ValueError(
        f"DDP needs a model on one type of device, and this one is on {name_devices(gpus)}."
    )


class Devices:
    """The GPUs that a rank can name, and its current one."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.current = 0

    def device_count(self) -> int:
        return self.count

    def current_device(self) -> int:
        return self.current

    def set_device(self, device: Any) -> None:
        # PyTorch checks the argument before it needs a GPU, so these errors are its own.
        index = torch_private.cuda_index(device)
        if index >= 0:
            self.choose(self.gpu(index) or 0)

    def choose(self, gpu: int) -> None:
        self.current = gpu

    def visible(self) -> int:
        return self.count

    def has(self) -> str:
        return counted(self.count, "GPU")

    def gpu(self, device: Any) -> int | None:
        """The index that `device` names, or None if it isn't a GPU."""
        device = Device("cuda", device) if isinstance(device, int) else Device(device)
        if device.type != "cuda":
            return None
        gpu = self.current if device.index is None else device.index
        if gpu >= self.visible():
            error = RuntimeError(
                f"CUDA error: invalid device ordinal (simulated). This node has {self.has()}, "
                f"numbered from 0, and there is no cuda:{gpu}."
            )
            raise Refusal("no-such-gpu", gpu).attach(error)
        return gpu

    def cuda_argument(self, device: Any) -> int:
        """The index that the argument of a call such as `.cuda(device)` names."""
        gpu = self.gpu("cuda" if device is None else device)
        if gpu is None:
            raise RuntimeError(f"Invalid device, must be cuda device: {device} (simulated)")
        return gpu

    def answers(self) -> dict[str, Callable[..., Any]]:
        """What stands in for PyTorch's functions that count and choose GPUs."""
        return {
            "torch.cuda:is_available": lambda: self.visible() > 0,
            "torch.cuda:device_count": self.device_count,
            "torch.cuda:current_device": self.current_device,
            "torch.cuda:set_device": self.set_device,
            # The same calls under the names that PyTorch's newer tutorials use.
            "torch.accelerator:is_available": lambda: self.visible() > 0,
            "torch.accelerator:current_accelerator": lambda check_available=False: Device("cuda"),
            "torch.accelerator:device_count": self.device_count,
            "torch.accelerator:current_device_index": self.current_device,
            "torch.accelerator:set_device_index": self.set_device,
        }
