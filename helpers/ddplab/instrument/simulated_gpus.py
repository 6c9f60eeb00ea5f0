"""Simulated GPUs: a rank's choices of device are recorded, while its tensors stay on the CPU.

This is no fake CUDA. It answers the few calls that decide placement, fails them as a real node
would, and refuses everything else. PyTorch's own code still sees a machine with no GPU.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ddplab.analysis.words import counted
from ddplab.instrument import stack, torch_private
from ddplab.instrument.patching import patch
from ddplab.instrument.targets.gpus import CASTS, NEED_A_REAL_GPU
from ddplab.instrument.targets.training import DDP
from ddplab.trace.events import Event, GpuRequest, Refusal
from ddplab.trace.sites import Sites

_Device = torch.device
# The simulated GPU of each tensor that was moved to one.
_placed: WeakIdKeyDictionary = WeakIdKeyDictionary()


def gpus_of(value: Any) -> set[int | None]:
    """The simulated GPUs that hold the tensors in `value`. None stands for the CPU."""
    return {_placed.get(tensor) for tensor in _tensors(value)}


def common_gpu(value: Any) -> int | None:
    """The simulated GPU that holds all the tensors in `value`, if one does."""
    found = gpus_of(value)
    return found.pop() if len(found) == 1 else None


def name_devices(gpus: set[int | None]) -> str:
    """For example "cpu and cuda:1 (simulated)"."""
    names = ("cpu" if gpu is None else f"cuda:{gpu} (simulated)" for gpu in gpus)
    return " and ".join(sorted(names)) or "cpu"


def simulate(count: int, send: Callable[[Event], None], sites: Sites, is_script: bool) -> None:
    """Give this rank's node `count` simulated GPUs."""
    node = _Node(count, send, sites)
    replacements: dict[str, Callable[..., Any]] = {
        "torch.cuda:is_available": lambda original: True,
        "torch.cuda:device_count": node.device_count,
        "torch.cuda:current_device": node.current_device,
        "torch.cuda:set_device": node.set_device,
        # The same calls under the names that PyTorch's newer tutorials use.
        "torch.accelerator:is_available": lambda original: True,
        "torch.accelerator:current_accelerator": lambda *args, **kwargs: _Device("cuda"),
        "torch.accelerator:device_count": node.device_count,
        "torch.accelerator:current_device_index": node.current_device,
        "torch.accelerator:set_device_index": node.set_device,
        "torch:load": node.load,
        f"{DDP}.__init__": node.wrap,
        **dict.fromkeys(NEED_A_REAL_GPU, _refuse),
    }
    for owner in ("torch:Tensor", "torch.nn:Module"):
        replacements |= {
            f"{owner}.to": node.to,
            f"{owner}.cuda": node.cuda,
            f"{owner}.cpu": node.cpu,
            **{f"{owner}.{name}": _cast for name in CASTS},
        }
    for target, replacement in replacements.items():
        patch(target, partial(_for_user_code, replacement))
    # A notebook's `from torch import load` reaches a rank under the name of its own module.
    patch("torch.serialization:load", lambda original: torch.load)
    patch("torch:device", lambda original: _IndexMeansCuda("device", (), {"__module__": "torch"}))
    patch("torch.cuda:_lazy_init", lambda original: _refuse)  # wherever PyTorch would start CUDA


def _for_user_code(replacement: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """A function that is `original` to PyTorch's own code, and `replacement` to any other."""

    def chosen(*args: Any, **kwargs: Any) -> Any:
        if stack.in_torch(sys._getframe(1)):
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    return chosen


class _IndexMeansCuda(type):
    """The metaclass of a stand-in for `torch.device`, for which `device(1)` means cuda:1.

    It does on a machine with GPUs, and is an error on one without.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        if len(args) == 1 and isinstance(args[0], int):
            return _Device("cuda", args[0])
        return _Device(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Device)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    error = RuntimeError(
        "these GPUs are simulated, and this line needs a real one. They support set_device, "
        "current_device, device_count, .to, .cuda, device_ids and map_location. Make the tensor "
        "on the CPU and move it with .to(device)."
    )
    raise Refusal("needs-real-gpu").attach(error)


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, nn.Module):
        return list(chain(value.parameters(), value.buffers()))
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _cast(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a method that changes the dtype, and put the new tensors where the old ones were."""
    places = [_placed.get(tensor) for tensor in _tensors(value)]
    result = original(value, *args, **kwargs)
    for tensor, gpu in zip(_tensors(result), places, strict=True):
        _placed[tensor] = gpu
    return result


def _is_device(value: Any) -> bool:
    return isinstance(value, str | int | _Device) and not isinstance(value, bool)


class _Node:
    """One node's simulated GPUs, as a rank sees them.

    Each public method stands in for a PyTorch function, and gets that function first.
    """

    def __init__(self, count: int, send: Callable[[Event], None], sites: Sites) -> None:
        self._count = count
        self._send = send
        self._callers = stack.CallerLookup(sites)
        self._current = 0

    def _record(self, action: str, gpu: int | None) -> None:
        self._send(GpuRequest(action, gpu, self._callers.site()))

    def _gpu(self, device: Any) -> int | None:
        """The index that `device` names, or None if it isn't a GPU."""
        device = _Device("cuda", device) if isinstance(device, int) else _Device(device)
        if device.type != "cuda":
            return None
        gpu = self._current if device.index is None else device.index
        if gpu >= self._count:
            error = RuntimeError(
                f"CUDA error: invalid device ordinal (simulated). This node has "
                f"{counted(self._count, 'GPU')}, numbered from 0, and there is no cuda:{gpu}."
            )
            raise Refusal("no-such-gpu", gpu).attach(error)
        return gpu

    def device_count(self, original: Any) -> int:
        self._record("device_count", None)
        return self._count

    def current_device(self, original: Any) -> int:
        self._record("current_device", self._current)
        return self._current

    def set_device(self, original: Any, device: Any) -> None:
        # PyTorch checks the argument before it needs a GPU, so these errors are its own.
        index = torch_private.cuda_index(device)
        if index >= 0:
            self._current = self._gpu(index) or 0
            self._record("set_device", self._current)

    def to(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is not None:
            gpu = self._gpu(kwargs["device"])
            kwargs["device"] = kwargs["device"] if gpu is None else "cpu"
        elif args and _is_device(args[0]):
            gpu = self._gpu(args[0])
            args = args if gpu is None else ("cpu", *args[1:])
        elif args and isinstance(args[0], torch.Tensor):
            gpu = common_gpu(args[0])
        else:
            return _cast(original, value, *args, **kwargs)
        return self._place(value, _cast(original, value, *args, **kwargs), gpu, "to")

    def cuda(self, original: Any, value: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        gpu = self._gpu("cuda" if device is None else device)
        if gpu is None:
            raise RuntimeError(f"Invalid device, must be cuda device: {device} (simulated)")
        return self._place(value, value, gpu, "cuda")

    def cpu(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return self._place(value, original(value, *args, **kwargs), None, "cpu")

    def _place(self, value: Any, moved: Any, gpu: int | None, action: str) -> Any:
        if gpus_of(value) - {gpu}:
            self._record(action, gpu)
            if moved is value and isinstance(value, torch.Tensor):
                moved = value.clone()  # a model moves in place, but a tensor is copied
        for tensor in _tensors(moved):
            _placed[tensor] = gpu
        return moved

    def load(
        self, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        gpu = self._gpu(map_location) if _is_device(map_location) else None
        if isinstance(map_location, dict) or callable(map_location):
            raise RuntimeError("simulated GPUs take only a device as map_location.")
        loaded = original(f, "cpu", *args, **kwargs)
        self._record("map_location", gpu)
        for tensor in _tensors(loaded):
            _placed[tensor] = gpu
        return loaded

    def wrap(
        self,
        original: Any,
        wrapper: DistributedDataParallel,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        places = gpus_of(list(module.parameters()))  # DDP doesn't look at where buffers are
        if None in places and len(places) > 1:
            devices = name_devices(gpus_of(module))
            raise ValueError(
                f"DDP needs a model on one type of device, and this one is on {devices}."
            )
        gpu = places.pop() if len(places) == 1 else None
        count = 0 if device_ids is None else len(device_ids)
        if gpu is None or count > 1 or (count == 0 and output_device):
            # PyTorch's own checks apply as they are.
            original(wrapper, module, device_ids, output_device, *args, **kwargs)
        else:
            if count:
                self._check_device_ids(device_ids[0], gpu)
            if output_device is not None:
                self._gpu(output_device)
            original(wrapper, module, None, None, *args, **kwargs)
        self._record("wrap", gpu)

    def _check_device_ids(self, device: Any, gpu: int) -> None:
        named = self._gpu(device)
        if named != gpu:
            why = (
                "It must name that GPU; the .device of a simulated tensor doesn't."
                if named is None
                else "DDP would send the inputs there, and the first forward pass would find "
                "tensors on two devices."
            )
            error = RuntimeError(
                f"the model is on cuda:{gpu} (simulated), but device_ids names {device!r}. {why}"
            )
            raise Refusal("wrong-device-ids", named).attach(error)
        self._record("device_ids", named)
