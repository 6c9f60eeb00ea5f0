"""Who is asking. A script and its libraries see GPUs; PyTorch and ddplab see the CPU."""

import functools
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ddplab.instrument.patching import patch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = str(Path(__file__).parents[2]) + os.sep


def _under_torch(*paths: str) -> tuple[str, ...]:
    return tuple(_TORCH + path.replace("/", os.sep) for path in paths)


# Parts of PyTorch that run as on a GPU: autocast, GradScaler, and a loader's pinning.
_TOLD_OF_GPUS = _under_torch("amp/", "cuda/amp/", "utils/data/")
_LAYERS = _under_torch("nn/modules/")
# Thin wrappers, which only pass their caller's arguments on.
_WRAPPERS = _under_torch(
    "_tensor.py", "functional.py", "nn/functional.py", "distributed/c10d_logger.py"
)


@cache
def _is_script(filename: str) -> bool:
    return not filename.startswith((_TORCH, _OURS))


def is_script(frame: FrameType) -> bool:
    """Whether the frame is the script's or a library's, other than PyTorch and ddplab."""
    return _is_script(frame.f_code.co_filename)


def is_model(frame: FrameType) -> bool:
    """Whether the frame is the script's, or that of one of PyTorch's layers."""
    return is_script(frame) or frame.f_code.co_filename.startswith(_LAYERS)


def behind_dispatch(frame: FrameType) -> FrameType:
    """The frame that made a call, given the one from which the call reached a function mode."""
    while outer := frame.f_back:
        code = frame.f_code
        if code.co_name == "handle_torch_function":  # called by the function itself
            frame = outer.f_back or outer
        elif code.co_name == "__torch_function__" or code.co_filename.startswith(_WRAPPERS):
            frame = outer
        else:
            break
    return frame


def answer(target: str, function: Callable[..., Any], to_torch: Any = None) -> None:
    """Let `function` answer the script's calls of the target. PyTorch's go on as before.

    Or they get `to_torch`, if that is given.
    """

    def wrap(original: Any) -> Callable[..., Any]:
        @functools.wraps(original)
        def chosen(*args: Any, **kwargs: Any) -> Any:
            frame = sys._getframe(1)
            if is_script(frame) or frame.f_code.co_filename.startswith(_TOLD_OF_GPUS):
                return function(*args, **kwargs)
            return original(*args, **kwargs) if to_torch is None else to_torch

        return chosen

    patch(target, wrap)


def replace(target: str, replacement: Any) -> None:
    """Put `replacement` in the target's place, for every caller."""
    patch(target, lambda original: replacement)


def around(target: str, function: Callable[..., Any]) -> None:
    """Make every call of the target a call of `function(original, *args, **kwargs)`."""

    def wrap(original: Any) -> Callable[..., Any]:
        @functools.wraps(original)
        def surrounded(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        return surrounded

    patch(target, wrap)


def construct(
    target: str, make: Callable[..., Any], is_made: Callable[[Any], bool] = lambda value: False
) -> None:
    """Let `make` answer the script's calls of a class, which stays a class.

    What `is_made` accepts counts as an instance.
    """

    def wrap(original: Any) -> type:
        class StandIn(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                return (make if is_script(sys._getframe(1)) else original)(*args, **kwargs)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, original) or is_made(value)

            def __getattr__(cls, name: str) -> Any:
                return getattr(original, name)

        module, _, name = target.partition(":")
        return StandIn(name, (), {"__module__": module})  # where pickle will look for it

    patch(target, wrap)
