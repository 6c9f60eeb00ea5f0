"""Saving and loading. A file names each tensor's GPU, as one that was saved on a real GPU does."""

from typing import Any

import torch

from ddplab.instrument.simulated_gpus import callers
from ddplab.instrument.simulated_gpus.node import Node
from ddplab.instrument.simulated_gpus.places import CPU, Place, note_on, put

_BEFORE_PYTORCHS_OWN = 1


def install(node: Node) -> None:
    def location(storage: Any) -> str | None:
        note = note_on(storage)
        is_on_gpu = note and note.place.certain and note.place.gpu is not None
        return f"cuda:{note.place.gpu}" if note and is_on_gpu else None

    def restore(storage: Any, location: str) -> Any:
        """PyTorch calls this with the location that `map_location` has left or chosen."""
        if location != "cpu" and not location.startswith("cuda"):
            return None
        gpu = node.gpu(location)
        if gpu is not None:
            node.used(gpu, "load")
        put(storage.untyped(), CPU if gpu is None else Place(gpu))
        return storage

    def storage_to_gpu(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return restore(storage.clone(), f"cuda:{node.cuda_argument(device)}")

    torch.serialization.register_package(_BEFORE_PYTORCHS_OWN, location, restore)
    callers.replace("torch:UntypedStorage.cuda", storage_to_gpu)
