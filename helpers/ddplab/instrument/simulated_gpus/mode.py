"""The function mode that sees each of a script's calls of PyTorch, and runs it on the CPU."""

import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ddplab.instrument.patching import find
from ddplab.instrument.simulated_gpus import autocast, callers, rules
from ddplab.instrument.simulated_gpus.generators import Generators
from ddplab.instrument.simulated_gpus.nccl import Nccl
from ddplab.instrument.simulated_gpus.node import Node
from ddplab.instrument.simulated_gpus.places import CPU, Place, Places, note_on, put, storage_of
from ddplab.instrument.simulated_gpus.tensor_methods import TensorMethods

_active_modes = find("torch.overrides:_get_current_function_mode_stack")
_default_device = find("torch.utils._device:")
_FACTORIES = _default_device._device_constructors()
_C10D = "torch.distributed.distributed_c10d"
# They run the script's own code, or only look at their tensors.
_UNTOUCHED = frozenset(
    ("__get__", "__set__", "backward", "size", "dim", "numel", "item", "untyped_storage", "set_")
)


class GpuMode(TorchFunctionMode):
    """Turns devices into the CPU, and gives each result the place that it would have had."""

    def __init__(self, node: Node, places: Places, generators: Generators, nccl: Nccl) -> None:
        super().__init__()
        self._node, self._places, self._generators, self._nccl = node, places, generators, nccl
        self._methods = TensorMethods(node, places)

    def install(self) -> None:
        """Switch it on for good: here, in later threads, and inside backward."""

        def enter_thread(*event: Any) -> None:
            sys.setprofile(None)
            self.__enter__()

        self.__enter__()
        threading.setprofile(enter_thread)  # the one hook that runs first in each new thread
        callers.around("torch.autograd:_engine_run_backward", self._in_backward)

    def _in_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A mode is off during a call that it handles, but hooks and recomputation need it."""
        if self in _active_modes():
            return run(*args, **kwargs)
        with self:
            return run(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None)
        key = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if module == "torch.autograd":
            return self._differentiate(func, args, kwargs)
        handler = self._methods.handlers.get(key)
        if not handler and name in _UNTOUCHED:
            return func(*args, **kwargs)
        caller = callers.behind_dispatch(sys._getframe(1))
        if handler:
            return handler(caller, func, *args, **kwargs)
        if module == _C10D:
            return self._nccl.run(caller, func, args, kwargs)
        return self._compute(caller, func, name.strip("_"), args, dict(kwargs))

    def _differentiate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`torch.autograd.backward` or `grad`. A gradient is where its input is."""
        grads = func(*args, **kwargs)
        if isinstance(grads, tuple):
            for grad, tensor in zip(grads, args[1], strict=False):
                if grad is not None and isinstance(tensor, torch.Tensor):
                    put(storage_of(grad), self._places.of(tensor))
        return grads

    def _compute(
        self, caller: FrameType, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        is_factory = func in _FACTORIES
        if name in rules.FROM_DATA:  # a list of tensors is only data to these
            tensors = [value for value in args[:1] if isinstance(value, torch.Tensor)]
        elif is_factory:  # a tensor is only a size or a value to the others
            tensors = []
        else:
            tensors = _tensors((*args, *kwargs.values()))
        place = self._common_place(caller, name, tensors) if tensors else Place(None, is_factory)
        device, by_script = kwargs.get("device"), callers.is_script(caller)
        if device is None and is_factory:
            device, by_script = _default_device.CURRENT_DEVICE, True
        if device is not None:
            if not (named := self._places.named(device, by_script)):
                return func(*args, **kwargs)
            place, kwargs["device"] = named, "cpu"
        if pins := kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False

        call = func
        if place != CPU and torch.is_autocast_enabled("cuda"):
            call = partial(autocast.run_cast, name, call)
        if place.gpu is not None and name in rules.RANDOM:
            call = partial(self._generators.drawing, place.gpu, call)
        if place.gpu is not None and name in rules.ATTENTION:
            call = partial(_attend, self._node.has_mesh, call)
        result = call(*args, **kwargs)

        if pins:
            return self._methods.pinned(result)
        if device is not None and isinstance(result, torch.Tensor):
            if name in rules.UNINITIALISED and place.certain and place.gpu is not None:
                result.detach().zero_()
            return self._places.arrive(result, place)
        if name in rules.LENGTHS_ON_CPU:
            put(storage_of(result[1]), CPU)
        for tensor in _tensors((result,)):
            if not note_on(storage := storage_of(tensor)):  # else it is a view, or was changed
                put(storage, place)
        return result

    def _common_place(self, caller: FrameType, name: str, tensors: list[torch.Tensor]) -> Place:
        """Where a call on these tensors runs. One that CUDA would reject is reported."""
        places = [self._places.of(tensor) for tensor in tensors]
        if len(set(places)) == 1:
            return places[0]
        if all(place.gpu is None for place in places):
            return Place(None, False)
        # A scalar on the CPU goes with any device.
        known = [
            place.gpu
            for place, tensor in zip(places, tensors, strict=True)
            if place.certain and (place.gpu is not None or (tensor.dim() and tensor.numel()))
        ]
        gpu = next(place.gpu for place in places if place.gpu is not None)
        if name in rules.INDICES_ON_CPU and places[0].certain and places[0].gpu is not None:
            return places[0]
        is_strict = name in rules.ONE_DEVICE or (name == "getitem" and places[0] == CPU)
        # A scalar on a GPU may be read as a number: an index, a dimension or a factor.
        pairs = zip(places, tensors, strict=True)
        if not any(place.gpu is not None and tensor.dim() for place, tensor in pairs):
            is_strict = name in rules.ARITHMETIC and len(tensors) == 2
        if len(set(known)) > 1 and is_strict and callers.is_model(caller):
            self._node.rejected("one-device", name, known)
        is_certain = is_strict or all(place.certain for place in places)
        if len(set(known)) == 1 and known[0] is not None and is_certain:
            return Place(known[0])
        return Place(gpu, False)


def _attend(on_mesh: bool, attention: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The script may allow only kernels that the CPU lacks, and DTensor can't shard the CPU's."""
    if not on_mesh:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return attention(*args, **kwargs)
    from torch.distributed.tensor.experimental import implicit_replication  # slow to import

    with sdpa_kernel(SDPBackend.MATH), implicit_replication():  # its causal mask is no DTensor
        return attention(*args, **kwargs)


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among these values, and in those of them that are lists of tensors."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found
