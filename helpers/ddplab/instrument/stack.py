"""Reading a rank's live stack: the user's line, and what made the call on its behalf."""

import os
import sys
import threading
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from ddplab.instrument.torch_private import DDP_CALLERS
from ddplab.trace import events
from ddplab.trace.events import SourceLine
from ddplab.trace.sites import Sites, is_ours, is_users, library_call

_TORCH = os.path.dirname(torch.__file__) + os.sep
_STACKS_KEPT = 2000

# Parts of a path under torch/, and the feature that lives there.
_FEATURES = {
    os.path.join("algorithms", "join"): events.JOIN,
    os.path.join("algorithms", "ddp_comm_hooks"): events.DDP_GRADIENT_SYNC,
    os.path.join("optim", "zero_redundancy"): events.ZERO,
    os.path.join("distributed", "fsdp"): events.FSDP,
    os.path.join("distributed", "checkpoint"): events.DISTRIBUTED_CHECKPOINT,
}


class Caller(NamedTuple):
    """Where a call comes from."""

    site: SourceLine | None
    origin: str | None  # the PyTorch feature between the user's line and the call
    ddp_caller: str | None  # which part of DDP's C++ code is making the call, if it is
    library: str | None  # the installed library's function between the user's line and PyTorch


class CallerLookup:
    """Finds the `Caller` of the running code.

    A training loop asks from the same few stacks in every step, so each is worked out once.
    """

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._last: tuple[int, CodeType | None, int, SourceLine | None] = (1, None, 0, None)
        # The code objects are kept, so that their ids in a key stay theirs.
        self._known: dict[tuple[int, ...], tuple[Caller, list[CodeType]]] = {}

    def site(self) -> SourceLine | None:
        """The user's line that is running."""
        return self.here().site

    def site_from_one_place(self) -> SourceLine | None:
        """`site`, for a caller that asks in every step. It looks first where it found it last."""
        depth, code, instruction, site = self._last
        try:
            frame = sys._getframe(depth)
        except ValueError:
            frame = sys._getframe(1)
        if frame.f_code is code and frame.f_lasti == instruction:
            return site
        depth, frame, site = 1, sys._getframe(1), self.site()
        while frame.f_back and not is_users(frame.f_code.co_filename):
            depth, frame = depth + 1, frame.f_back
        self._last = depth, frame.f_code, frame.f_lasti, site
        return site

    def here(self) -> Caller:
        codes, frame = [], sys._getframe(1)
        while not is_users((code := frame.f_code).co_filename):
            codes.append(code)
            if not (caller := frame.f_back):
                return self._work_out()
            frame = caller
        key = (*map(id, codes), id(code), frame.f_lasti)
        if not (known := self._known.get(key)):
            if len(self._known) >= _STACKS_KEPT:
                self._known.clear()
            known = self._known[key] = self._work_out(), [*codes, code]
        return known[0]

    def _work_out(self) -> Caller:
        frames = list(_outwards(sys._getframe()))
        if not frames and threading.current_thread() is not threading.main_thread():
            # On a GPU, backward runs in a thread of its own that has no Python frames.
            frames = list(_outwards(sys._current_frames()[threading.main_thread().ident or 0]))
        ddp_caller = origin = None
        if frames and in_torch(frames[0]):
            ddp_caller = origin = DDP_CALLERS.get(frames[0].f_code.co_name)
        for frame in takewhile(in_torch, frames):
            origin = _feature(frame.f_code.co_filename, frame.f_code.co_name) or origin
        lines = ((frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames)
        library = library_call((f.f_code.co_filename, f.f_code.co_qualname) for f in frames)
        return Caller(self._sites.innermost(lines), origin, ddp_caller, library)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """The stack outside ddplab, innermost first."""
    while frame is not None:
        if not is_ours(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


@cache
def _feature(filename: str, function: str) -> str | None:
    named = function if function.endswith(("_object", "_object_list")) else None
    return next((feature for part, feature in _FEATURES.items() if part in filename), named)
