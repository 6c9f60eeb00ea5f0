"""A stand-in for the time that a GPU spends computing, which takes no core of this machine."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn


class EmulatedCompute(nn.Module):
    """A layer that passes its input on after `forward` seconds, and its gradient after `backward`.

    Put it after the layer whose time it stands for. It sleeps, so many ranks can "compute" at once
    on a few cores. `backward` is twice `forward` unless it is given. With `per_sample`, both are
    the time for one row of the input.
    """

    def __init__(self, forward: float, backward: float | None = None, per_sample: bool = False):
        super().__init__()
        self.seconds = forward, 2 * forward if backward is None else backward
        self.per_sample = per_sample
        if not all(0 <= seconds < math.inf for seconds in self.seconds):
            raise ValueError(f"EmulatedCompute takes times in seconds, not {self.seconds}.")

    def forward(self, inputs: Tensor) -> Tensor:
        samples = len(inputs) if self.per_sample else 1
        return _Sleep.apply(inputs, *(samples * seconds for seconds in self.seconds))

    def extra_repr(self) -> str:
        return "forward={:g}, backward={:g}".format(*self.seconds) + (
            ", per_sample=True" * self.per_sample
        )


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, forward: float, backward: float) -> Tensor:
        ctx.seconds = backward
        time.sleep(forward)
        return inputs.clone()  # a view couldn't be changed in place, as ReLU(inplace=True) does

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        time.sleep(ctx.seconds)
        return gradient, None, None
