"""Measuring the memory that a process's tensors occupy, for `plots.memory` to draw."""

import gc
import time
from collections.abc import Iterable

import torch


def bytes_of(tensors: Iterable[torch.Tensor | None]) -> int:
    """The memory that these tensors keep alive in this process.

    A view counts as its whole storage, a storage counts once, and a `DTensor` as its local shard.
    """
    from torch.distributed.tensor import DTensor

    sizes = {}
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            with torch.no_grad():
                tensor = tensor.to_local()
        if tensor is None:
            continue
        try:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
        except RuntimeError:  # sparse, or a wrapper around other tensors
            continue
    sizes.pop(0, None)  # meta and freed tensors have no address, and no memory
    return sum(sizes.values())


def live_bytes(settle: float = 0.1) -> int:
    """The memory of every tensor that Python can reach, whoever holds it, and of their gradients.

    A tensor that has only ever existed in C++ isn't seen. It first waits `settle` seconds,
    because gloo's threads let go of a finished collective's tensors a moment late.
    """
    time.sleep(settle)
    gc.collect()
    # Not isinstance, which would wake the lazy proxies among the objects.
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    return bytes_of([*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)])
