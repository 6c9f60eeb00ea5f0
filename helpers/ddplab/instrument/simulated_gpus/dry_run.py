"""Simulated GPUs under `ddplab run`: a script for CUDA and NCCL trains on the CPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import DefaultDeviceType

from ddplab.instrument.patching import find
from ddplab.instrument.simulated_gpus import (
    callers,
    checkpoints,
    properties,
    streams,
    sync_batch_norm,
)
from ddplab.instrument.simulated_gpus.generators import Generators
from ddplab.instrument.simulated_gpus.mode import GpuMode
from ddplab.instrument.simulated_gpus.nccl import Nccl
from ddplab.instrument.simulated_gpus.node import Node
from ddplab.instrument.simulated_gpus.parallel import Parallel
from ddplab.instrument.simulated_gpus.places import CPU, Places
from ddplab.instrument.targets.gpus import DO_NOTHING, NOT_SIMULATED, TENSOR_TYPES
from ddplab.trace.events import Refusal
from ddplab.trace.placement import RanUncompiled
from ddplab.trace.sites import Sites


def install(count: int, send: Callable[[Any], None], sites: Sites) -> None:
    # This imports the compiler, which must find PyTorch's own classes. It couldn't trace the mode,
    # and code that it made for the CPU would say little about a GPU.
    torch.compiler.set_stance("force_eager")
    find("torch.distributed.fsdp:")
    DefaultDeviceType.set_device_type("cuda")  # whose autocast a recomputation restores
    node = Node(count, send, sites)
    places, generators = Places(node), Generators(node)
    nccl = Nccl(node, places)
    _answer_devices(node, places)
    _refuse_the_rest()
    for part in (properties, streams, checkpoints):
        part.install(node)
    generators.install()
    nccl.install()
    Parallel(node, places, nccl).install()
    callers.around("torch.nn:SyncBatchNorm.forward", partial(_sync_batch_norm, places))
    callers.around("torch:compile", partial(_compile, node))
    GpuMode(node, places, generators, nccl).install()


def _answer_devices(node: Node, places: Places) -> None:
    @contextmanager
    def on_device(device: Any) -> Iterator[None]:
        before = node.current
        if device is not None and not (isinstance(device, int) and device < 0):
            node.current = node.cuda_argument(device)
        try:
            yield
        finally:
            node.current = before

    for target, function in node.answers().items():
        # Real GPUs, if the machine has any, stay hidden from PyTorch.
        callers.answer(target, function, False if target.endswith("is_available") else None)
    callers.replace("torch.cuda:current_device", node.current_device)  # for our watchers too
    callers.answer("torch.accelerator:current_device_idx", node.current_device)
    callers.answer("torch.accelerator:set_device_idx", node.set_device)
    callers.answer("torch.cuda:init", node.start)
    callers.answer("torch.cuda:is_initialized", lambda: node.has_started)
    callers.construct("torch.cuda:device", on_device)
    callers.construct("torch.cuda:device_of", lambda obj: on_device(places.of(obj).gpu))
    callers.construct("torch.accelerator:device_index", on_device)
    callers.answer(
        "torch:get_default_device", lambda: places.device(places.of(torch.empty(0)), True)
    )
    callers.answer("torch:get_device_module", partial(_device_module, torch.get_device_module))
    for target in DO_NOTHING:
        callers.replace(target, lambda *args, **kwargs: None)
    for name in TENSOR_TYPES:
        on_cpu = getattr(torch, name)
        callers.construct(
            f"torch.cuda:{name}",
            partial(_make_on_gpu, on_cpu),
            partial(_is_on_gpu, places, on_cpu),
        )


def _device_module(original: Any, device: Any = None) -> Any:
    return original("cuda" if device is None else device)


def _make_on_gpu(tensor_type: Any, *args: Any, device: Any = None) -> torch.Tensor:
    return tensor_type(*args).cuda(device)


def _is_on_gpu(places: Places, tensor_type: Any, value: Any) -> bool:
    return isinstance(value, tensor_type) and places.of(value).gpu is not None


def _refuse_the_rest() -> None:
    for target, what in NOT_SIMULATED.items():
        stand_in = callers.construct if isinstance(find(target), type) else callers.answer
        stand_in(target, partial(_refuse, what))
    callers.around("torch:set_default_tensor_type", _set_default_tensor_type)
    # Wherever else PyTorch would start CUDA.
    callers.replace("torch.cuda:_lazy_init", lambda: _refuse(_outermost_call()))


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    if "cuda" in (kind if isinstance(kind, str) else kind.__module__):
        _refuse("a default tensor type on CUDA (torch.set_default_device works)")
    original(kind)


def _outermost_call() -> str:
    """The function of PyTorch's that the script has called."""
    name, frame = "this line's call", sys._getframe(1)
    while frame.f_back and not callers.is_script(frame):
        if (module := frame.f_globals.get("__name__", "")).startswith("torch"):
            name = f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return name


def _refuse(what: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    error = RuntimeError(
        f"these GPUs are simulated, and only real ones can run {what}. Switch that off for the "
        "dry run."
    )
    raise Refusal("needs-real-gpu").attach(error)


def _sync_batch_norm(
    places: Places, original: Any, layer: nn.SyncBatchNorm, input: torch.Tensor
) -> torch.Tensor:
    if layer.training and dist.is_initialized() and places.of(input) != CPU:
        return sync_batch_norm.forward(layer, input)
    return original(layer, input)


def _compile(node: Node, original: Any, *args: Any, **kwargs: Any) -> Any:
    if callers.is_script(sys._getframe(2)):
        node.send(RanUncompiled())
    # With `fullgraph`, torch 2.12 would warn that nothing was compiled.
    return original(*args, **kwargs | {"fullgraph": False})
