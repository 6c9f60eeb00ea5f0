"""Values, lists and ranks as they stand in a verdict."""

import math
import reprlib
from collections.abc import Iterable
from typing import Any

import torch

from ddplab.analysis.diagnosis import name_ranks
from ddplab.analysis.words import counted, listed

__all__ = ["brief", "briefly", "counted", "listed", "name_ranks"]


def brief(value: Any) -> str:
    """A short form of any value: "0.333", or "a tensor of float32 and shape [2, 3]"."""
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"a tensor of {dtype} and shape {list(value.shape)}"
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:z.3f}"
    return reprlib.repr(value)


def briefly(values: Iterable[Any]) -> str:
    """For example "0.333, 0.500 and 1.000"."""
    return listed(map(brief, values))
