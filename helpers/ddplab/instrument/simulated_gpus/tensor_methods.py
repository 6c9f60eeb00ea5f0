"""The calls that move a tensor, or ask where it is."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ddplab.instrument.simulated_gpus import callers
from ddplab.instrument.simulated_gpus.devices import Device, is_device
from ddplab.instrument.simulated_gpus.node import Node
from ddplab.instrument.simulated_gpus.places import CPU, Place, Places, note_on, put, storage_of

Function = Callable[..., Any]


class TensorMethods:
    """Each handler gets the calling frame, PyTorch's function, and that function's arguments."""

    def __init__(self, node: Node, places: Places) -> None:
        self._node, self._places = node, places
        self.handlers: dict[str, Function] = {
            "device": self._device,
            "is_cuda": self._telling(lambda gpu: True),
            "is_cpu": self._telling(lambda gpu: False),
            "get_device": self._telling(lambda gpu: gpu),
            "grad": self._grad,
            "to": self._to,
            "_parse_to": self._parse_to,
            "cuda": self._cuda,
            "cpu": self._cpu,
            "type": self._type,
            "type_as": self._type_as,
            "pin_memory": self._pin_memory,
            "is_pinned": self._is_pinned,
            "numpy": self._numpy,
            "__array__": self._numpy,
            "__repr__": self._repr,
        }

    def _gpu_for(self, caller: FrameType, tensor: torch.Tensor) -> int | None:
        """The tensor's GPU, if it is on one and the caller may know."""
        if not callers.is_script(caller) or tensor.is_meta:
            return None
        return self._places.of(tensor).gpu

    def _telling(self, answer: Callable[[int], Any]) -> Function:
        def tell(caller: FrameType, function: Function, tensor: torch.Tensor) -> Any:
            gpu = self._gpu_for(caller, tensor)
            return function(tensor) if gpu is None else answer(gpu)

        return tell

    def _device(self, caller: FrameType, function: Function, *args: Any, **kwargs: Any) -> Any:
        if function is Device:
            if len(args) == 1 and isinstance(args[0], Device):
                return args[0]  # it may stand for a place
            is_index = len(args) == 1 and isinstance(args[0], int)
            return Device("cuda", *args) if is_index else Device(*args, **kwargs)
        if (real := function(*args)).type != "cpu":
            return real
        return self._places.device(self._places.of(*args), callers.is_script(caller))

    def _grad(self, caller: FrameType, function: Function, tensor: torch.Tensor) -> Any:
        if (grad := function(tensor)) is not None:
            note = note_on(storage := storage_of(grad))
            if not note or not note.place.certain:
                put(storage, self._places.of(tensor))
        return grad

    def _to(
        self, caller: FrameType, function: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        place: Place | None = self._places.of(tensor)
        if kwargs.get("device") is not None:
            if place := self._places.named(kwargs["device"], callers.is_script(caller)):
                kwargs["device"] = "cpu"
        elif args and is_device(args[0]):
            if place := self._places.named(args[0], callers.is_script(caller)):
                args = ("cpu", *args[1:])
        elif args and isinstance(args[0], torch.Tensor):
            place = self._places.of(args[0])
        moved = function(tensor, *args, **kwargs)
        return self._places.arrive(moved, place) if place else moved

    def _parse_to(self, caller: FrameType, function: Function, *args: Any, **kwargs: Any) -> Any:
        """`Module.to` reads its arguments with this, and then moves each tensor."""
        by_script = callers.is_script(caller) or callers.is_script(caller.f_back or caller)
        place = None
        if kwargs.get("device") is not None:
            if place := self._places.named(kwargs["device"], by_script):
                kwargs["device"] = "cpu"
        elif args and is_device(args[0]):
            if place := self._places.named(args[0], by_script):
                args = ("cpu", *args[1:])
        elif args and isinstance(args[0], torch.Tensor) and not args[0].is_meta:
            place = self._places.of(args[0])
        device, *rest = function(*args, **kwargs)
        return (self._places.device(place, True) if place else device, *rest)

    def _cuda(
        self,
        caller: FrameType,
        function: Function,
        tensor: torch.Tensor,
        device: Any = None,
        non_blocking: bool = False,
        **kwargs: Any,
    ) -> torch.Tensor:
        place = Place(self._node.cuda_argument(device))
        self._places.of(tensor)
        return self._places.arrive(tensor.to("cpu", **kwargs), place)

    def _cpu(
        self, caller: FrameType, function: Function, tensor: torch.Tensor, **kwargs: Any
    ) -> Any:
        self._places.of(tensor)
        return self._places.arrive(function(tensor, **kwargs), CPU)

    def _type(
        self,
        caller: FrameType,
        function: Function,
        tensor: torch.Tensor,
        dtype: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        place = self._places.of(tensor)
        if dtype is None:
            on_gpu = self._gpu_for(caller, tensor) is not None
            return function(tensor).replace("torch.", "torch.cuda." if on_gpu else "torch.")
        if not isinstance(dtype, torch.dtype):  # a type such as torch.cuda.FloatTensor, or its name
            name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
            if ".cuda." in name:
                dtype, place = name.replace(".cuda.", "."), Place(place.gpu or self._node.current)
            elif callers.is_script(caller):
                place = CPU
        return self._places.arrive(function(tensor, dtype, *args, **kwargs), place)

    def _type_as(
        self, caller: FrameType, function: Function, tensor: torch.Tensor, other: torch.Tensor
    ) -> torch.Tensor:
        self._places.of(tensor)
        return self._places.arrive(function(tensor, other), self._places.of(other))

    def _pin_memory(
        self, caller: FrameType, function: Function, tensor: torch.Tensor, device: Any = None
    ) -> torch.Tensor:
        self._needs_cpu("pin_memory", tensor)
        if self._is_pinned(caller, function, tensor):
            return tensor
        return self.pinned(tensor.clone())

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor, noted as being in pinned memory."""
        put(storage := storage_of(tensor), CPU)
        if note := note_on(storage):
            note.is_pinned = True
        return tensor

    def _is_pinned(
        self, caller: FrameType, function: Function, tensor: torch.Tensor, device: Any = None
    ) -> bool:
        note = note_on(storage_of(tensor))
        return note is not None and note.is_pinned

    def _numpy(
        self, caller: FrameType, function: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if callers.is_script(caller) and not kwargs.get("force"):
            self._needs_cpu("numpy", tensor)
        return function(tensor, *args, **kwargs)

    def _needs_cpu(self, operation: str, tensor: torch.Tensor) -> None:
        place = self._places.of(tensor)
        if place.certain and place.gpu is not None:
            self._node.rejected("needs-cpu", operation, [place.gpu])

    def _repr(
        self, caller: FrameType, function: Function, tensor: torch.Tensor, **kwargs: Any
    ) -> str:
        text, note = function(tensor, **kwargs), note_on(storage_of(tensor))
        if note is None or note.place.gpu is None or not text.endswith(")"):
            return text
        return f"{text[:-1]}, device='cuda:{note.place.gpu}' (simulated))"
