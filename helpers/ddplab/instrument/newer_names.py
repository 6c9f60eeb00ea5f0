"""Gives a torch before 2.13 the names, the option and the default that the lessons teach.

Only a launched function gets them. A script must fail here if it would fail under torchrun.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from ddplab import torch_versions
from ddplab.instrument.hooks import hidden
from ddplab.instrument.patching import add_alias, patch
from ddplab.instrument.targets.training import DDP

# torch 2.13 renamed these, and warns of the old names.
_RENAMED = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


def add() -> None:
    for old, new in _RENAMED.items():
        add_alias(f"torch.distributed:{new}", f"torch.distributed:{old}")
    if torch_versions.is_older(torch.__version__, "2.13"):
        patch(f"{DDP}.__init__", _with_forward_sync_buffers)
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # 2.10's flight recorder is off


def _with_forward_sync_buffers(original: Any) -> Callable[..., None]:
    @functools.wraps(original)
    @hidden
    def init(self: Any, *args: Any, forward_sync_buffers: Any = None, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if forward_sync_buffers is not None:  # only now, so that wrapping still broadcasts them
            self.broadcast_buffers = forward_sync_buffers

    return init
