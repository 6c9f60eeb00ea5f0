"""CUDA's autocast, done by the CPU's, for one call at a time so that it spares CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch

from ddplab.instrument.simulated_gpus.rules import IN_FLOAT32


def run_cast(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of tensors that are on a GPU, inside `torch.autocast("cuda")`."""
    in_place = function.__name__ == f"{name}_"
    if name in IN_FLOAT32 and not in_place and kwargs.get("out") is None:
        args = tuple(_widened(value) for value in args)
        kwargs = {key: _widened(value) for key, value in kwargs.items()}
    was_on, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", was_on)
        torch.set_autocast_dtype("cpu", dtype)


def _widened(value: Any) -> Any:
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
