"""Noticing what a program does with particular tensors, while every other runs as it always does.

An armed tensor's class is swapped for a subclass with a `__torch_function__`, and swapped back.
"""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

import torch
from torch import nn

from ddplab.instrument import checksums
from ddplab.instrument.hooks import hidden
from ddplab.instrument.patching import find

Use = Literal["read", "write"]

_OURS = "ddplab.instrument."
# The modules that only pass a call on.
_FORWARDERS = ("torch._tensor", "torch.overrides", "torch.utils._device", f"{_OURS}simulated_gpus")
_WITHOUT_SUBCLASSES = find("torch:_C.DisableTorchFunctionSubclass")
_storage_users = find("torch:_C._storage_Use_Count")
# What reads the values and gives no tensor, and what gives a tensor and reads no value.
_READS = {"item", "tolist", "equal", "allclose", "is_nonzero", "__bool__", "__float__", "__int__"}
_READS |= {"__index__", "__repr__", "__format__", "__contains__", "__reduce_ex__"}
_NO_READS = {"__get__", "__set__", "new", "type_as", "view_as", "reshape_as", "expand_as", "to"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_NO_WRITES = {"requires_grad_", "detach_", "share_memory_"}

_wires: dict[int, "Tripwire"] = {}  # by the id of an armed tensor


class Tripwire:
    """Calls `tripped` at the first use of the values of its tensors, or of new views of them."""

    def __init__(self, tripped: Callable[[Use], Any]) -> None:
        self._tripped = tripped
        self._tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        self._is_live = True

    def arm(self, tensor: torch.Tensor) -> None:
        if self._is_live and checksums.is_ordinary(tensor) and tensor.numel():
            key = id(tensor)
            self._tensors[key] = weakref.ref(tensor, lambda _: _wires.pop(key, None))
            _wires[key] = self
            tensor.__class__ = _ARMED[type(tensor)]

    def disarm(self) -> None:
        self._is_live = False
        tensors, self._tensors = self._tensors, {}
        for key, reference in list(tensors.items()):
            if (tensor := reference()) is not None and _wires.get(key) is self:
                _restore(tensor)

    def trip(self, use: Use) -> None:
        if self._is_live:
            self.disarm()
            self._tripped(use)


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares this one's storage."""
    storage = tensor.untyped_storage()
    return _storage_users(storage._cdata) > 2  # the tensor, and `storage`


def aliases(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that lie wholly in this one's memory. It searches the heap, which is slow."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    found = []
    for other in gc.get_referrers(torch.Tensor, nn.Parameter) if tensor.is_contiguous() else ():
        with contextlib.suppress(RuntimeError):  # a tensor may have no storage
            is_dense = checksums.is_ordinary(other) and other.is_contiguous()
            if is_dense and start <= other.data_ptr() <= end - other.nbytes:
                found.append(other)
    return found


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)


def _restore(tensor: torch.Tensor) -> Tripwire | None:
    if type(tensor) in _ARMED.values():
        tensor.__class__ = type(tensor).__mro__[1]
    return _wires.pop(id(tensor), None)


@hidden
def _torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    given = [each for each in tensors_in([args, list(kwargs.values())]) if type(each) is cls]
    if torch.compiler.is_compiling() or not given:
        with _WITHOUT_SUBCLASSES():
            return func(*args, **kwargs)
    # The function gets plain tensors, so that it does just what it would have done.
    armed = [(tensor, wire) for tensor in given if (wire := _restore(tensor))]
    result = func(*args, **kwargs)
    with contextlib.suppress(Exception):  # the tensors are plain again, and merely unwatched
        is_ours = _is_called_by_us()
        is_collective = "distributed" in (getattr(func, "__module__", None) or "")
        for tensor, wire in armed:
            targets = list(tensors_in([args[:1], kwargs.get("out")]))
            if not is_ours and (use := _use(func, tensor, targets, result, "out" in kwargs)):
                wire.trip(use)
            elif not is_collective:  # NCCL runs those in order
                for each in [tensor, *_views(tensor, result)]:
                    wire.arm(each)
    return result


def _use(func: Any, tensor: Any, targets: list[Any], result: Any, has_out: bool) -> Use | None:
    """What `func` did with the values of `tensor`. `targets` are its first argument and `out`."""
    name = getattr(func, "__name__", "")
    if name in _NO_WRITES or name.startswith("new_") or name.endswith("_like"):
        return None
    if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
        return "write" if any(tensor is each for each in targets) else "read"
    if has_out and targets and tensor is targets[-1]:
        return "write"
    is_first = bool(targets) and tensor is targets[0]
    if name in _NO_READS and (name.startswith("__") or not is_first):
        return None
    made = next(tensors_in(result), None) is not None
    return "read" if name in _READS or (made and not _views(tensor, result)) else None


def _views(tensor: torch.Tensor, result: Any) -> list[torch.Tensor]:
    """The results that share the tensor's storage, and aren't what it is itself a part of."""
    address = tensor.untyped_storage().data_ptr()
    with _WITHOUT_SUBCLASSES():
        return [
            each
            for each in tensors_in(result)
            if each.layout is torch.strided
            and each.untyped_storage().data_ptr() == address
            and each is not tensor._base
        ]


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _is_called_by_us() -> bool:
    """Whether another watcher is reading the tensor, which is no use by the program."""
    frame = sys._getframe(2)
    while frame.f_back and module_of(frame).startswith(_FORWARDERS):
        frame = frame.f_back
    return module_of(frame).startswith(_OURS)


_ARMED: dict[type, type] = {
    plain: type(
        plain.__name__,
        (plain,),
        {"__torch_function__": classmethod(_torch_function), "__module__": plain.__module__},
    )
    for plain in (torch.Tensor, nn.Parameter)
}
