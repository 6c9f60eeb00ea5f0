"""A patch of the process group under which a call's result arrives only when it is waited for.

Code that uses a tensor before its `wait()` is in a race, which it often wins on one machine. Here
it always loses. Each call is really made, on copies, and the caller's tensors are filled in `wait`.
"""

import copy
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ddplab.instrument.patching import patch

# The methods of a process group that are held back, and their names in torch.distributed.
_METHODS = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "broadcast": "broadcast",
    "send": "send",
    "recv": "recv",
    "recv_anysource": "recv",
}
# Asking a handle this often whether it is complete is waiting for it. Hooks may each ask once.
_POLLS, _POLLS_IN_BACKWARD = 2, 50

BACKWARD = ("backward", "last layer")  # the parts of a step that make up the backward pass


class Moment(NamedTuple):
    """A step of the training loop, counted from 1, and a part of it, such as "forward"."""

    step: int
    part: str


@dataclass
class Transfer:
    """One call: when it was started, and when its handle was waited for."""

    op: str
    started: Moment
    blocking: bool  # made without async_op=True
    from_thread: bool
    values: list[Tensor]  # of its tensors, when the call was made
    waited: Moment | None = None
    touched: bool = False  # its tensor changed between the call and the wait


class SlowNetwork:
    """The patch. Create one in a rank, before the answer runs, and keep `moment` up to date."""

    def __init__(self) -> None:
        self.moment = Moment(0, "construction")
        self._handles: list[_Handle] = []
        for method, op in _METHODS.items():
            patch(f"torch.distributed:ProcessGroup.{method}", partial(self._held, op=op))
        patch("torch:Future.wait", self._delivering)

    @property
    def transfers(self) -> list[Transfer]:
        return [handle.transfer for handle in self._handles]

    def _held(self, method: Callable[..., dist.Work], op: str) -> Callable[..., "_Handle"]:
        def start(group: dist.ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> _Handle:
            alone = isinstance(tensors, Tensor)
            originals = [tensors] if alone else list(tensors)
            # Unlike a clone, a deep copy keeps any strides that the backend would refuse.
            copies = [copy.deepcopy(tensor.detach()) for tensor in originals]
            work = method(group, copies[0] if alone else copies, *args, **kwargs)
            for tensor in originals:
                if op == "recv" and tensor.is_floating_point():
                    tensor.data.fill_(math.nan)  # not whatever torch.empty left there
            blocking = any(not getattr(options, "asyncOp", True) for options in args)
            from_thread = threading.current_thread() is not threading.main_thread()
            values = [tensor.detach().clone() for tensor in originals]
            transfer = Transfer(op, self.moment, blocking, from_thread, values)
            self._handles.append(_Handle(self, transfer, work, originals, copies))
            return self._handles[-1]

        return start

    def _delivering(self, wait: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A future may be derived from any handle's, so a wait for it is a wait for them all."""

        def deliver_and_wait(future: Any) -> Any:
            if not future.done():
                for handle in self._handles:
                    if handle.future is not None:
                        handle.wait()
            return wait(future)

        return deliver_and_wait


@dataclass(eq=False, repr=False)
class _Handle:
    """Stands in for a `dist.Work`."""

    network: SlowNetwork
    transfer: Transfer
    work: dist.Work
    tensors: list[Tensor]  # the caller's
    copies: list[Tensor]  # what the real call works on
    future: torch.futures.Future[list[Tensor]] | None = None
    polls: int = 0

    def wait(self, timeout: Any = None) -> bool:
        if self.transfer.waited is None:
            self.transfer.waited = self.network.moment
            self.work.wait()
            values = self.transfer.values
            for tensor, before, result in zip(self.tensors, values, self.copies, strict=True):
                if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
                    self.transfer.touched = True
                if self.transfer.op != "send":
                    tensor.data.copy_(result)
            if self.future is not None:
                self.future.set_result(self.tensors)
        return True

    def is_completed(self) -> bool:
        self.polls += 1
        if self.polls >= (_POLLS_IN_BACKWARD if self.network.moment.part in BACKWARD else _POLLS):
            self.wait()
        return self.transfer.waited is not None

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self.future is None:
            self.future = torch.futures.Future()
            if self.transfer.waited is not None:
                self.future.set_result(self.tensors)
        return self.future

    def result(self) -> list[Tensor]:
        return self.tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self.work, name)
