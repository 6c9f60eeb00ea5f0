"""Checks of the arguments of `launch`, made before any process is started."""

import inspect
import math
import numbers
import os
import sys
from typing import Any

from ddplab.link import Link

MAX_WORLD_SIZE = 16
START_METHOD_VARIABLE = "DDPLAB_START_METHOD"


def check_call(fn: Any, args: tuple[Any, ...]) -> None:
    if not callable(fn):
        raise TypeError(
            f"launch needs a function, and got {type(fn).__name__}. Pass the function itself and "
            "then its arguments: launch(train, data), not launch(train(data))."
        )
    name = getattr(fn, "__name__", type(fn).__name__)
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"{name} uses yield or async, so calling it would run none of its code.")
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # some built-in functions don't publish theirs
        return
    try:
        signature.bind(*args)
    except TypeError as error:
        raise TypeError(
            f"{name}({', '.join(signature.parameters)}) can't be called with the {len(args)} "
            f"argument{'s' * (len(args) != 1)} given to launch: {error}. The rank is not passed "
            "as an argument; ask dist.get_rank() for it."
        ) from None


def check_cluster(world_size: Any, nodes: Any, backend: Any, simulated_gpus: Any) -> None:
    _check_count("world_size", world_size)
    _check_count("nodes", nodes)
    if world_size % nodes:
        raise ValueError(f"{world_size} ranks can't be split evenly over {nodes} nodes.")
    if backend not in (None, "gloo", "nccl"):
        raise ValueError(f'backend must be "gloo" (CPU) or "nccl" (NVIDIA GPUs), not {backend!r}.')
    if simulated_gpus is not None:
        _check_count("simulated_gpus", simulated_gpus)
        if backend == "nccl":
            raise ValueError('Simulated GPUs compute on the CPU, so they can\'t use "nccl".')


def check_link(link: Any, nodes: int, backend: str | None = None) -> None:
    if link is None:
        return
    if not isinstance(link, Link):
        raise TypeError(f"link must be a ddplab.Link(latency, bandwidth), not {link!r}.")
    if backend == "nccl":
        raise ValueError('An emulated link carries tensors on the CPU, so it can\'t use "nccl".')
    if link.between_nodes and nodes == 1:
        raise ValueError("A link between nodes needs two nodes or more, and there is one.")
    if sys.platform == "win32":
        raise ValueError("An emulated link needs Linux or macOS. On Windows, use WSL.")


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not 1 <= int(value) <= MAX_WORLD_SIZE:
        raise ValueError(f"{name} must be from 1 to {MAX_WORLD_SIZE}, not {value}.")


def check_options(init: Any, timeout: Any) -> None:
    if not isinstance(init, bool):
        raise TypeError(f"init must be True or False, not {init!r}.")
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    if math.isnan(timeout) or timeout <= 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout}.")


def choose_start_method(requested: Any, backend: str | None = None) -> str:
    """The requested start method, or else "fork" where that is safe and "spawn" where it isn't.

    The variable DDPLAB_START_METHOD=spawn gives Linux the default of the other systems.
    """
    if requested not in (None, "fork", "spawn"):
        raise ValueError(f'start_method must be "fork" or "spawn", not {requested!r}.')
    unsafe = "with NCCL" if backend == "nccl" else sys.platform != "linux" and f"on {sys.platform}"
    if requested == "fork" and unsafe:
        raise ValueError(f'Forking ranks is not safe {unsafe}. Use start_method="spawn".')
    default = os.environ.get(START_METHOD_VARIABLE) or "fork"
    if default not in ("fork", "spawn"):
        raise ValueError(f'{START_METHOD_VARIABLE} must be "fork" or "spawn", not {default!r}.')
    return requested or ("spawn" if unsafe else default)
