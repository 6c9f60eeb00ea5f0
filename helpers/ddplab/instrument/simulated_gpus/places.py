"""Where each of a script's tensors would be on a real node.

The place is noted on the storage, so views, `.data` and parameters share it. Some tensors are made
where no call is seen, as in C++. Their place is a guess, and no finding rests on a guess.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch

from ddplab.instrument import torch_private
from ddplab.instrument.patching import find
from ddplab.instrument.simulated_gpus.devices import Device
from ddplab.instrument.simulated_gpus.node import Node


class Place(NamedTuple):
    gpu: int | None  # None is the CPU
    certain: bool = True


CPU = Place(None)
_NOTE = "_ddplab_place"
_without_modes = find("torch:_C.DisableTorchFunction")

# Bytes on each GPU: now, and at most since the peak was last reset.
allocated: Counter[int] = Counter()
peak: Counter[int] = Counter()


class Note:
    """A storage's place. It lives as long as the storage, and counts its bytes meanwhile."""

    __slots__ = ("_counter", "_size", "is_pinned", "place")

    def __init__(self, place: Place, size: int) -> None:
        self.place, self._size, self.is_pinned = place, size, False
        self._counter = allocated  # the module's names may be gone when the last note goes
        if place.gpu is not None:
            allocated[place.gpu] += size
            peak[place.gpu] = max(peak[place.gpu], allocated[place.gpu])

    def __del__(self) -> None:
        if self.place.gpu is not None:
            self._counter[self.place.gpu] -= self._size


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage, unless it has none of its own, as a sparse tensor or a DTensor."""
    try:
        with _without_modes():
            if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
                return None
            return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        return None


def note_on(storage: Any) -> Note | None:
    return getattr(storage, _NOTE, None)


def put(storage: torch.UntypedStorage | None, place: Place) -> None:
    if storage is not None:
        setattr(storage, _NOTE, Note(place, storage.nbytes()))


class Places:
    """Finds and changes the places of a process's tensors."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._devices: dict[tuple[Place, bool], torch.device] = {}
        self._meanings: dict[int, Place] = {}

    def of(self, tensor: torch.Tensor) -> Place:
        storage = storage_of(tensor)
        if note := note_on(storage):
            return note.place
        if storage is None:
            return Place(self._node.current if self._node.has_started else None, False)
        if not storage.resizable() or storage.is_shared():  # NumPy's, or a loader worker's
            place = CPU
        elif self._node.has_started and torch_private.backward_pass() != -1:
            place = Place(self._node.current, False)
        else:
            place = Place(None, False)
        put(storage, place)
        return place

    def device(self, place: Place, for_script: bool) -> torch.device:
        """What `.device` gives: the place's name to the script, and the CPU to PyTorch.

        Each place has objects of its own, so a tensor that is made on one gets that very place.
        """
        if (device := self._devices.get((place, for_script))) is None:
            device = Device(f"cuda:{place.gpu}" if for_script and place.gpu is not None else "cpu")
            self._devices[place, for_script], self._meanings[id(device)] = device, place
        return device

    def named(self, device: Any, by_script: bool) -> Place | None:
        """The place that a `device` argument names. None for another type of device, as "meta"."""
        if place := self._meanings.get(id(device)):
            return place
        if (gpu := self._node.gpu(device)) is not None:
            return Place(gpu)
        if Device(device).type != "cpu":
            return None
        if by_script:
            return CPU
        # PyTorch may have meant the GPU: to it, a "cuda" mesh is on the CPU.
        return Place(self._node.current if self._node.has_mesh else None, False)

    def arrive(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        """The result of a call that makes or moves a tensor: a copy, if it is somewhere else."""
        storage = storage_of(tensor)
        if storage is None:
            return tensor
        if place.certain and place.gpu is not None:
            self._node.used(place.gpu, "tensor")
        note = note_on(storage)
        was = note.place if note else None if storage.resizable() else CPU
        if was is None or torch.nn.parameter.is_lazy(tensor):  # which has nothing to copy
            put(storage, place)
        elif was.gpu != place.gpu and place.certain:
            tensor = tensor.clone()
            put(storage_of(tensor), place)
        elif was.gpu != place.gpu:  # a move or not: the one storage now stands for both places
            put(storage, Place(place.gpu if was.gpu is None else was.gpu, False))
        return tensor
