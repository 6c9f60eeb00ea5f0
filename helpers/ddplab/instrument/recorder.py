"""Records a rank's communication as it happens, without adding any of its own.

Each call is reported before it is made, because a mismatched one may abort the process.
"""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ddplab.instrument import operators, stack, torch_private
from ddplab.instrument.hooks import Listeners
from ddplab.instrument.patching import patch
from ddplab.trace.codec import Sender
from ddplab.trace.events import (
    DDP_GRADIENT_SYNC,
    POINT_TO_POINT,
    Call,
    Group,
    Rank,
    Resumed,
    SourceLine,
    Waiting,
)
from ddplab.trace.sites import Sites

# A handle keeps its tensors alive, so completed ones are dropped once there are this many.
_HANDLES_BEFORE_PRUNING = 16
# A loop repeats a few calls, which are described once. Shapes may vary without end, hence a limit.
_REPEATABLE_CALLS = 2000


@dataclass(eq=False)
class Membership:
    """This rank's place in one group. `position` counts the collectives that it has made there."""

    group: Group
    position: int = 0


class Recorder:
    """The hooks that report a rank's calls and waits. Create one before the rank's first group."""

    def __init__(
        self, rank: Rank, send: Sender, sites: Sites, began: float, listeners: Listeners
    ) -> None:
        # Of a call that is repeated, this gets the first, with that one's counts and time.
        self.on_call: Callable[[Call], None] = lambda call: None
        self.before_gradient_wait: Callable[[], None] = lambda: None
        self._rank = rank
        self.send = self._send = send
        self._listeners = listeners
        self._send_waiting = send.shorthand(Waiting((), 0), "indices", "time")
        self._send_resumed = send.shorthand(Resumed(0), "time", "complete")
        self._send_resumed_soon = send.shorthand(Resumed(0), "time", "complete", soon=True)
        self._repeatable: dict[tuple[Any, ...], tuple[Call, Callable[..., None]]] = {}
        self._callers = stack.CallerLookup(sites)
        self.site = self._callers.site
        self._clock_offset = time.time() - began - time.perf_counter()
        self._indices = itertools.count()
        self._generations = 0
        # Holding a group keeps its sockets open after `destroy_process_group`, which would
        # otherwise break the connection of a peer that is still setting up. It also prevents the
        # hang that `ddplab.safe_exit` describes.
        self._groups: dict[dist.ProcessGroup, Membership] = {}
        self._handles: dict[dist.Work, int] = {}
        self._prune_at = _HANDLES_BEFORE_PRUNING
        self._backward_pass = -1
        self._synced_steps = 0
        self._gradient_calls: list[int] = []
        self._calls_from_threads = False

        torch_private.intercept_c10d(set(operators.OPERATORS), self._on_operator)
        torch_private.intercept_group_creation(self._on_group_creation)
        patch("torch.distributed:Work.wait", self._record_waits)

    def now(self) -> float:
        """Seconds since the launch began."""
        return time.perf_counter() + self._clock_offset

    def membership(self, process_group: dist.ProcessGroup) -> Membership | None:
        return self._groups.get(process_group)

    def _on_operator(self, name: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        member = self._groups.get(torch_private.unbox_group(arguments["process_group"]))
        if member is None:  # not made by init_process_group or new_group: its members are unknown
            return proceed()
        site, origin, ddp_caller = self._callers.here()
        if origin == DDP_GRADIENT_SYNC:
            self._note_gradient_sync()
        if ddp_caller == DDP_GRADIENT_SYNC and name == "allreduce_":
            fields = operators.describe_bucket(arguments)
        else:
            fields = operators.describe(name, arguments, member.group)
        position = 0
        if fields["op"] not in POINT_TO_POINT:
            position = member.position = member.position + 1
        index = self._report(member, position, site, origin, fields)
        call = self._latest

        if name == "monitored_barrier_":  # the one operator that blocks and returns no handle
            with self._waiting(index):
                return proceed()
        result = proceed()
        boxed = result[-1] if isinstance(result, tuple) else result
        if origin == DDP_GRADIENT_SYNC:
            self._gradient_calls.append(index)
        elif boxed is not None and (work := torch_private.unbox_work(boxed)):  # NCCL may give none
            self._remember(work, index)
            if ddp_caller:
                work.wait()  # DDP waits next, but in C++, where the wait can't be seen
        if not ddp_caller and origin != DDP_GRADIENT_SYNC:
            for listener in self._listeners.call:
                listener(
                    call, arguments, None if boxed is None else torch_private.unbox_work(boxed)
                )
        return result

    def _on_group_creation(
        self, name: str, place: int | None, size: int, ranks: list[int], proceed: Callable[[], Any]
    ) -> Any:
        if size < 0:  # MPI, which assigns the ranks itself
            return proceed()
        if not ranks:
            self._generations += 1
        member = Membership(Group(name, tuple(ranks or range(size)), self._generations - 1))
        fields = {"op": "new_group"} if ranks else {"op": "init_process_group", "peer": place}
        with self._waiting(self._report(member, 0, self.site(), None, fields)):
            created = proceed()
        if isinstance(created[0], dist.ProcessGroup):
            self._groups[created[0]] = member
        return created

    def _report(
        self,
        member: Membership,
        position: int,
        site: SourceLine | None,
        origin: str | None,
        fields: Mapping[str, Any],
    ) -> int:
        in_backward = torch_private.backward_pass() != -1
        if not in_backward and threading.current_thread() is not threading.main_thread():
            self._calls_from_threads = True
        if origin is None and (error := sys.exception()):
            origin = f"while handling {type(error).__name__}: {error}".splitlines()[0][:200]
        index = next(self._indices)
        key = (member, id(site), origin, in_backward, *fields.values())  # `Sites` keeps each site
        if known := self._repeatable.get(key):
            call, send_again = known
            send_again(index, position, self._synced_steps, self.now())
        else:
            call = Call(
                rank=self._rank,
                index=index,
                group=member.group,
                position=position,
                site=site,
                origin=origin,
                in_backward=in_backward,
                synced_steps=self._synced_steps,
                start=self.now(),
                **fields,
            )
            if len(self._repeatable) < _REPEATABLE_CALLS:
                self._repeatable[key] = (
                    call,
                    self._send.shorthand(call, "index", "position", "synced_steps", "start"),
                )
            self._send(call)
        self.on_call(call)
        self._latest: Call = call
        return index

    def _note_gradient_sync(self) -> None:
        """Arrange to report DDP's wait for its gradients, at the end of this backward pass.

        DDP waits in a callback that it queues after its last bucket. Ours is queued first, and
        queues another, so the pair brackets that wait.
        """
        backward_pass = torch_private.backward_pass()
        if backward_pass in (-1, self._backward_pass):
            return
        self._backward_pass = backward_pass
        self._synced_steps += 1
        self._gradient_calls = []

        def before_ddp_waits() -> None:
            self.before_gradient_wait()
            self._send_waiting(tuple(self._gradient_calls), self.now())
            torch_private.after_backward(lambda: self._send_resumed_soon(self.now(), True))

        torch_private.after_backward(before_ddp_waits)

    def _remember(self, work: dist.Work, index: int) -> None:
        if len(self._handles) >= self._prune_at:
            for completed in [handle for handle in list(self._handles) if handle.is_completed()]:
                self._handles.pop(completed, None)
            self._prune_at = 2 * len(self._handles) + _HANDLES_BEFORE_PRUNING
        self._handles[work] = index

    def _record_waits(self, wait: Any) -> Callable[..., bool]:
        def recorded_wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
            for listener in self._listeners.wait:
                listener(work)
            index = self._handles.pop(work, None)
            # A wait with a time limit ends by itself, so it is never part of a deadlock.
            if index is None or any((*args, *kwargs.values())):
                return wait(work, *args, **kwargs)
            with self._waiting(index):
                return wait(work, *args, **kwargs)

        return recorded_wait

    @contextmanager
    def _waiting(self, index: int) -> Iterator[None]:
        if self._calls_from_threads:  # one thread's wait says nothing about the whole rank
            yield
            return
        self._send_waiting((index,), self.now())
        complete = False
        try:
            yield
            complete = True
        finally:
            self._send_resumed(self.now(), complete)
