"""Reading a rank's live stack: the user's line, and what made the call on its behalf."""

import os
import sys
import threading
from functools import cache
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

import torch

from ddplab.torch_private import DDP_CALLERS
from ddplab.trace.events import DDP_GRADIENT_SYNC, SourceLine
from ddplab.trace.sites import Sites, is_users

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Parts of a path under torch/, and the feature that lives there.
_FEATURES = {
    os.path.join("algorithms", "join"): "Join",
    os.path.join("algorithms", "ddp_comm_hooks"): DDP_GRADIENT_SYNC,
    os.path.join("optim", "zero_redundancy"): "ZeroRedundancyOptimizer",
    os.path.join("distributed", "fsdp"): "FSDP",
    os.path.join("distributed", "checkpoint"): "distributed checkpoint",
}


class Place(NamedTuple):
    """Where a call comes from."""

    site: SourceLine | None
    origin: str | None  # the PyTorch feature between the user's line and the call
    ddp_caller: str | None  # which part of DDP's C++ code is making the call, if it is


def site(sites: Sites) -> SourceLine | None:
    """The user's line that is running."""
    return _site(sites, _frames())


def place(sites: Sites) -> Place:
    frames = _frames()
    ddp_caller = origin = None
    if frames and in_torch(frames[0]):
        ddp_caller = origin = DDP_CALLERS.get(frames[0].f_code.co_name)
    for frame in takewhile(in_torch, frames):
        origin = _feature(frame.f_code.co_filename, frame.f_code.co_name) or origin
    return Place(_site(sites, frames), origin, ddp_caller)


def _site(sites: Sites, frames: list[FrameType]) -> SourceLine | None:
    if frames and is_users(frames[-1].f_code.co_filename):
        frames = frames[-1:]
    return sites.innermost([(frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames])


def _frames() -> list[FrameType]:
    """The stack outside ddplab, from the innermost frame to the first of the user's."""
    found = _outwards(sys._getframe(2))
    if not found and threading.current_thread() is not threading.main_thread():
        # On a GPU, backward runs in a thread of its own that has no Python frames.
        found = _outwards(sys._current_frames()[threading.main_thread().ident or 0])
    return found


def _outwards(frame: FrameType | None) -> list[FrameType]:
    found = []
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_OURS):
            found.append(frame)
            if is_users(filename):
                break
        frame = frame.f_back
    return found


def in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


@cache
def _feature(filename: str, function: str) -> str | None:
    named = function if function.endswith(("_object", "_object_list")) else None
    return next((feature for part, feature in _FEATURES.items() if part in filename), named)
