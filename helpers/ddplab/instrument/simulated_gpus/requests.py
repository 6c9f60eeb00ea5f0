"""Simulated GPUs under `launch`: a rank's choices of device are recorded.

This is no fake CUDA. It answers the few calls that decide placement, fails them as a real node
would, and refuses everything else. PyTorch's own code still sees a machine with no GPU.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ddplab.instrument import stack
from ddplab.instrument.patching import patch
from ddplab.instrument.simulated_gpus.devices import (
    Device,
    Devices,
    half_moved,
    is_device,
    tensors_in,
)
from ddplab.instrument.targets.gpus import CASTS, NEED_A_REAL_GPU
from ddplab.instrument.targets.training import DDP
from ddplab.trace.events import Event, GpuRequest, Refusal
from ddplab.trace.sites import Sites

# The simulated GPU of each tensor that was moved to one.
_placed: WeakIdKeyDictionary = WeakIdKeyDictionary()


def gpus_of(value: Any) -> set[int | None]:
    """The simulated GPUs that hold the tensors in `value`. None stands for the CPU."""
    return {_placed.get(tensor) for tensor in tensors_in(value)}


def common_gpu(value: Any) -> int | None:
    """The simulated GPU that holds all the tensors in `value`, if one does."""
    found = gpus_of(value)
    return found.pop() if len(found) == 1 else None


def install(count: int, send: Callable[[Event], None], sites: Sites) -> None:
    node = _Node(count, send, sites)
    replacements: dict[str, Callable[..., Any]] = {
        **{target: _alone(answer) for target, answer in node.answers().items()},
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


def _alone(answer: Callable[..., Any]) -> Callable[..., Any]:
    """A replacement that has no use for the original."""
    return lambda original, *args, **kwargs: answer(*args, **kwargs)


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
            return Device("cuda", args[0])
        return Device(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Device)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    error = RuntimeError(
        "these GPUs are simulated, and this line needs a real one. They support set_device, "
        "current_device, device_count, .to, .cuda, device_ids and map_location. Make the tensor "
        "on the CPU and move it with .to(device)."
    )
    raise Refusal("needs-real-gpu").attach(error)


def _cast(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a method that changes the dtype, and put the new tensors where the old ones were."""
    places = [_placed.get(tensor) for tensor in tensors_in(value)]
    result = original(value, *args, **kwargs)
    for tensor, gpu in zip(tensors_in(result), places, strict=True):
        _placed[tensor] = gpu
    return result


class _Node(Devices):
    """One node's simulated GPUs, as a rank sees them.

    A method that takes `original` stands in for that function of PyTorch's.
    """

    def __init__(self, count: int, send: Callable[[Event], None], sites: Sites) -> None:
        super().__init__(count)
        self._send = send
        self._callers = stack.CallerLookup(sites)

    def _record(self, action: str, gpu: int | None) -> None:
        self._send(GpuRequest(action, gpu, self._callers.site()))

    def device_count(self) -> int:
        self._record("device_count", None)
        return self.count

    def current_device(self) -> int:
        self._record("current_device", self.current)
        return self.current

    def choose(self, gpu: int) -> None:
        self.current = gpu
        self._record("set_device", gpu)

    def to(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is not None:
            gpu = self.gpu(kwargs["device"])
            kwargs["device"] = kwargs["device"] if gpu is None else "cpu"
        elif args and is_device(args[0]):
            gpu = self.gpu(args[0])
            args = args if gpu is None else ("cpu", *args[1:])
        elif args and isinstance(args[0], torch.Tensor):
            gpu = common_gpu(args[0])
        else:
            return _cast(original, value, *args, **kwargs)
        return self._place(value, _cast(original, value, *args, **kwargs), gpu, "to")

    def cuda(self, original: Any, value: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._place(value, value, self.cuda_argument(device), "cuda")

    def cpu(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return self._place(value, original(value, *args, **kwargs), None, "cpu")

    def _place(self, value: Any, moved: Any, gpu: int | None, action: str) -> Any:
        if gpus_of(value) - {gpu}:
            self._record(action, gpu)
            if moved is value and isinstance(value, torch.Tensor):
                moved = value.clone()  # a model moves in place, but a tensor is copied
        for tensor in tensors_in(moved):
            _placed[tensor] = gpu
        return moved

    def load(
        self, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        gpu = self.gpu(map_location) if is_device(map_location) else None
        if isinstance(map_location, dict) or callable(map_location):
            raise RuntimeError("simulated GPUs take only a device as map_location.")
        loaded = original(f, "cpu", *args, **kwargs)
        self._record("map_location", gpu)
        for tensor in tensors_in(loaded):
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
            raise half_moved(gpus_of(module))
        gpu = places.pop() if len(places) == 1 else None
        count = 0 if device_ids is None else len(device_ids)
        if gpu is None or count > 1 or (count == 0 and output_device):
            # PyTorch's own checks apply as they are.
            original(wrapper, module, device_ids, output_device, *args, **kwargs)
        else:
            if count:
                self._check_device_ids(device_ids[0], gpu)
            if output_device is not None:
                self.gpu(output_device)
            original(wrapper, module, None, None, *args, **kwargs)
        self._record("wrap", gpu)

    def _check_device_ids(self, device: Any, gpu: int) -> None:
        named = self.gpu(device)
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
