"""Records a rank's communication as it happens, without adding any of its own.

Each call is reported before it is made, because a mismatched one may abort the process.
"""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from ddplab.instrument import operators, stack, torch_private
from ddplab.instrument.gradient_sync import REPEATED_FIELDS, GradientSync, Membership
from ddplab.instrument.hooks import Listeners, Watcher, hidden
from ddplab.instrument.link import EmulatedLink
from ddplab.instrument.targets.communication import NEW_PROCESS_GROUP
from ddplab.instrument.torch_private import BACKWARD_CODE, BELOW_KERNEL, backward_pass, unbox_group
from ddplab.trace.codec import Sender
from ddplab.trace.events import (
    COMMUNICATION,
    DDP_GRADIENT_SYNC,
    POINT_TO_POINT,
    Call,
    Group,
    Rank,
    Resumed,
    Waiting,
)
from ddplab.trace.sites import Sites

# A handle keeps its tensors alive, so completed ones are dropped once there are this many.
_HANDLES_BEFORE_PRUNING = 16
# A loop repeats a few calls, which are described once. Shapes may vary without end, hence a limit.
_REPEATABLE_CALLS = 2000


class _Reported(NamedTuple):
    """A call that is being made. One that is repeated has the `call` of the first of them."""

    index_: int
    call: Call
    send_again: Callable[..., None] | None


class Recorder(Watcher):
    """The hooks that report a rank's calls and waits. Create one before the rank's first group."""

    part = COMMUNICATION

    def __init__(
        self,
        rank: Rank,
        send: Sender,
        sites: Sites,
        began: float,
        listeners: Listeners,
        link: EmulatedLink | None = None,
    ) -> None:
        super().__init__(send)
        self.default_group: Group | None = None
        self.clock_offset = time.time() - began - time.perf_counter()
        self._rank = rank
        self._listeners = listeners
        self._link = link
        self._send_waiting = send.shorthand(Waiting((), 0), "indices", "time")
        self._send_resumed = send.shorthand(Resumed(0), "time", "complete")
        self._repeatable: dict[tuple[Any, ...], _Reported] = {}
        self.callers = stack.CallerLookup(sites)
        self.site = self.callers.site
        self.indices = itertools.count()
        self.sync = GradientSync(self, self.indices, self.now, self.site)
        self.other_calls = 0  # the other all-reduces, and the other calls in backward passes
        self.before_call: Callable[[], None] | None = None
        self._generations = 0
        # Holding a group keeps its sockets open after `destroy_process_group`, which would
        # otherwise break the connection of a peer that is still setting up. It also prevents the
        # hang that `ddplab.safe_exit` describes.
        self._groups: dict[dist.ProcessGroup, Membership] = {}
        self._handles: dict[dist.Work, int] = {}
        self._prune_at = _HANDLES_BEFORE_PRUNING
        self.calls_from_threads = False

        for name in operators.OPERATORS:
            torch_private.intercept_c10d(name, partial(self._kernel, name))
        self.hook(NEW_PROCESS_GROUP, self._before_group, self._after_group, self._wait_failed)
        self.hook("torch.distributed:Work.wait", self._before_wait, self._waited, self._wait_failed)

    def now(self) -> float:
        """Seconds since the launch began."""
        return time.perf_counter() + self.clock_offset

    def membership(self, process_group: dist.ProcessGroup) -> Membership | None:
        return self._groups.get(process_group)

    def _kernel(self, name: str, redispatch: Any, parameters: list[str]) -> Callable[..., Any]:
        before, after = self.guarded(self._before_call), self.guarded(self._after_call)
        known_bucket, resume = self.guarded(self._report_known_bucket), self.guarded(self._resume)
        may_be_bucket, blocks = name == "allreduce_", name == "monitored_barrier_"
        if self._link:
            redispatch = self._link.carrying(name, redispatch, parameters)

        @hidden
        def kernel(keys: Any, *args: Any) -> Any:
            if may_be_bucket and known_bucket(sys._getframe().f_back, args):
                return redispatch(keys & BELOW_KERNEL, *args)
            arguments = dict(zip(parameters, args, strict=False))
            token, complete = before(name, arguments), False
            try:
                result, complete = redispatch(keys & BELOW_KERNEL, *args), True
            finally:
                if token and blocks:
                    resume(complete)
            if token and (work := after(*token, arguments, result)):
                work.wait()  # DDP waits next, but in C++, where the wait can't be seen
            return result

        return torch_private.outside_dynamo(kernel)

    def _report_known_bucket(self, frame: Any, args: tuple[Any, ...]) -> bool:
        by_ddp = frame is None or frame.f_code is BACKWARD_CODE  # on a GPU there is no frame
        is_plain = by_ddp and not self._listeners.bucket
        return is_plain and self.sync.report_if_known(args[0][0], args[1])

    def _before_call(
        self, name: str, arguments: dict[str, Any]
    ) -> tuple[_Reported, stack.Caller] | None:
        if self.before_call:
            self.before_call()
        member = self._groups.get(unbox_group(arguments["process_group"]))
        if member is None:  # not made by init_process_group or new_group: its members are unknown
            return None
        caller = self.callers.here()
        syncing = caller.origin == DDP_GRADIENT_SYNC and self.sync.note_pass()
        fields = operators.describe(name, arguments, member.group)
        position = 0
        if fields["op"] not in POINT_TO_POINT:
            position = member.position = member.position + 1
        reported = self._report(member, position, caller, fields)
        if syncing and name == "allreduce_":
            for listener in self._listeners.bucket[:]:
                listener(arguments["tensors"][0])
        if syncing and name == "allreduce_" and caller.ddp_caller and reported.send_again:
            self.sync.note_bucket(arguments, member, reported.call, reported.send_again)
        elif name == "allreduce_" or reported.call.in_backward:
            self.other_calls += 1
        if name == "monitored_barrier_":  # the one operator that blocks and returns no handle
            self._wait_for(reported.index_)
        return reported, caller

    def _after_call(
        self, reported: _Reported, caller: stack.Caller, arguments: dict[str, Any], result: Any
    ) -> dist.Work | None:
        """Note the call's handle, and return it if DDP is about to wait for it."""
        if caller.origin == DDP_GRADIENT_SYNC:
            self.sync.indices.append(reported.index_)
            return None
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else torch_private.unbox_work(boxed)  # NCCL may give none
        if work:
            self._remember(work, reported.index_)
        if caller.ddp_caller:
            return work
        for listener in self._listeners.call[:]:
            listener(reported.call, arguments, work)
        return None

    def _before_group(
        self, size: int, place: int | None, ranks: list[int], *args: Any, **kwargs: Any
    ) -> Membership | None:
        if size < 0:  # MPI, which assigns the ranks itself
            return None
        name = args[2] if len(args) > 2 else kwargs["group_name"]
        self._generations += not ranks
        member = Membership(Group(name, tuple(ranks or range(size)), self._generations - 1))
        fields = {"op": "new_group"} if ranks else {"op": "init_process_group", "peer": place}
        if not ranks:
            self.default_group = member.group
        caller = self.callers.here()._replace(origin=None)
        self._wait_for(self._report(member, 0, caller, fields).index_)
        return member

    def _after_group(self, member: Membership, created: tuple[Any, Any]) -> None:
        self._resume(True)
        if isinstance(created[0], dist.ProcessGroup):
            self._groups[created[0]] = member

    def _report(
        self, member: Membership, position: int, caller: stack.Caller, fields: Mapping[str, Any]
    ) -> _Reported:
        site, origin, _, library = caller
        in_backward = backward_pass() != -1
        if not in_backward and threading.current_thread() is not threading.main_thread():
            self.calls_from_threads = True
        if origin is None and (error := sys.exception()):
            origin = f"while handling {type(error).__name__}: {error}".splitlines()[0][:200]
        index = next(self.indices)
        # `Sites` keeps each site, so its id stays its own.
        key = (member, id(site), origin, library, in_backward, *fields.values())
        if (known := self._repeatable.get(key)) and known.send_again:
            known.send_again(index, position, self.sync.steps, self.now())
            return _Reported(index, known.call, known.send_again)
        call = Call(
            rank=self._rank,
            index=index,
            group=member.group,
            position=position,
            site=site,
            origin=origin,
            library=library,
            in_backward=in_backward,
            synced_steps=self.sync.steps,
            start=self.now(),
            **fields,
        )
        reported = _Reported(index, call, None)
        if len(self._repeatable) < _REPEATABLE_CALLS:
            again = self.send.shorthand(call, *REPEATED_FIELDS)
            reported = self._repeatable[key] = _Reported(index, call, again)
        self.send(call)
        return reported

    def _remember(self, work: dist.Work, index: int) -> None:
        if len(self._handles) >= self._prune_at:
            for completed in [handle for handle in list(self._handles) if handle.is_completed()]:
                self._handles.pop(completed, None)
            self._prune_at = 2 * len(self._handles) + _HANDLES_BEFORE_PRUNING
        self._handles[work] = index

    def _before_wait(self, work: dist.Work, *args: Any, **kwargs: Any) -> int | None:
        for listener in self._listeners.wait[:]:
            listener(work)
        index = self._handles.pop(work, None)
        # A wait with a time limit ends by itself, so it is never part of a deadlock.
        if index is None or any((*args, *kwargs.values())):
            return None
        self._wait_for(index)
        return index

    def _wait_for(self, index: int) -> None:
        if not self.calls_from_threads:  # one thread's wait says nothing about the whole rank
            self._send_waiting((index,), self.now())

    def _waited(self, token: Any, result: Any) -> None:
        self._resume(True)

    def _wait_failed(self, token: Any, error: BaseException) -> None:
        self._resume(False)

    def _resume(self, complete: bool) -> None:
        self._send_resumed(self.now(), complete)
