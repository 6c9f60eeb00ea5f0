"""NCCL, played by gloo. A group keeps the name of the backend that the script asked for."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddplab.instrument.patching import find
from ddplab.instrument.simulated_gpus import callers
from ddplab.instrument.simulated_gpus.devices import tensors_in
from ddplab.instrument.simulated_gpus.node import Node
from ddplab.instrument.simulated_gpus.places import CPU, Place, Places
from ddplab.instrument.targets.communication import NEW_PROCESS_GROUP
from ddplab.instrument.targets.gpus import C10D

_world = find(f"{C10D}:_world")
_signature = cache(inspect.signature)
_POINT_TO_POINT = ("send", "recv", "isend", "irecv")
_GATHERS_INTO_ONE = ("all_gather_single", "all_gather_into_tensor")
_UNNAMED = "undefined"  # PyTorch's name for the backend of a group that was made without one


class Nccl:
    """Makes NCCL groups, and checks what is given to them."""

    def __init__(self, node: Node, places: Places) -> None:
        self._node, self._places = node, places
        self._has_device_id = False

    def install(self) -> None:
        warnings.filterwarnings("ignore", "Multiple backends are registered")  # gloo's two devices
        callers.around(NEW_PROCESS_GROUP, self._new_group)
        callers.around(f"{C10D}:_get_default_timeout", lambda original, backend: original("gloo"))
        for module in ("torch.distributed", C10D):
            callers.answer(f"{module}:is_nccl_available", lambda: True)
            callers.around(f"{module}:init_process_group", self._init_process_group)
            callers.around(f"{module}:barrier", self._barrier)
        callers.around("torch.distributed:is_backend_available", _is_backend_available)

    def _init_process_group(self, original: Any, *args: Any, **kwargs: Any) -> None:
        call = _signature(original).bind(*args, **kwargs)
        device = call.arguments.get("device_id")
        gpu = None if device is None else self._node.gpu(device)
        if gpu is not None:
            if getattr(device, "index", gpu) is None:
                raise ValueError("Please use a device_id with index (simulated).")
            call.arguments["device_id"] = None
            call.arguments["backend"] = call.arguments.get("backend") or "nccl"
        original(*call.args, **call.kwargs)
        self._has_device_id = gpu is not None
        if gpu is not None:
            self.communicates("init_process_group", None, [Place(gpu)])

    def _new_group(
        self, create: Any, size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        if "nccl" not in backend and "gloo" not in backend and backend != _UNNAMED:
            return create(size, rank, ranks, backend, *args, **kwargs)
        kwargs["device_id"] = None
        if backend == "gloo":
            return create(size, rank, ranks, backend, *args, **kwargs)
        kwargs["backend_options"] = None
        group, store = create(size, rank, ranks, dist.Backend("gloo"), *args, **kwargs)
        if group in _world.pg_map:  # which `get_backend` reads, and `new_group` inherits from
            _world.pg_map[group] = (backend, _world.pg_map[group][1])
        return group, store

    def _barrier(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = _signature(original).bind(*args, **kwargs)
        if isinstance(ids := call.arguments.pop("device_ids", None), list) and ids:
            place = Place(self._node.gpu(ids[0]))
            self.communicates("barrier", call.arguments.get("group"), [place])
        return original(*call.args, **call.kwargs)

    def run(self, caller: FrameType, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a collective, send or recv."""
        group, name = kwargs.get("group"), function.__name__
        self._check(caller, name, group, tensors_in((args, kwargs)))
        if name in _GATHERS_INTO_ONE and _backend(group) != "gloo":
            with torch.no_grad():  # unlike NCCL, gloo fails here on a tensor that requires grad
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _check(self, caller: FrameType, name: str, group: Any, tensors: list[torch.Tensor]) -> None:
        places = [self._places.of(tensor) for tensor in tensors]
        if callers.is_script(caller) or _is_older_name(caller):
            self.communicates(name, group, places)
        elif caller.f_code.co_name.endswith(("_object", "_object_list")):
            # NCCL sends objects from the current device. Whether `device_id` changes that has not
            # been seen on a real GPU, so then nothing is concluded.
            named = [place for place in places if place.certain and place.gpu is not None]
            if _backend(group) == "nccl" and (named or not self._has_device_id):
                self.communicates(name, group, named or [Place(self._node.current)])

    def communicates(self, operation: str, group: Any, places: list[Place]) -> None:
        """Report a call on this group, with tensors in these places, if the group is NCCL's."""
        group = group or dist.group.WORLD
        backend = _backend(group)
        if backend in ("nccl", "cuda:nccl") and CPU in places:
            self._node.rejected("nccl-needs-gpu", operation, [None])
        if ("nccl" in backend or backend == _UNNAMED) and operation not in _POINT_TO_POINT:
            for place in places:
                if place.certain and place.gpu is not None:
                    self._node.used(place.gpu, "nccl", group.group_name)


def _is_older_name(frame: FrameType) -> bool:
    """Whether the frame is that of a call such as `all_gather_into_tensor`, which calls another."""
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
    return module == C10D and name.endswith(("_tensor", "_base"))


def _backend(group: Any) -> str:
    """The backend that the script asked for, or "" if this rank is not in such a group."""
    return _world.pg_map.get(group or dist.group.WORLD, ("",))[0]


def _is_backend_available(original: Any, backend: str) -> bool:
    return original(backend.lower().replace("nccl", "gloo"))
