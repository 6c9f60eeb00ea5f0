"""Reports tensors that are used before the asynchronous call that has them is waited for."""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ddplab.instrument import checksums, torch_private, tripwire
from ddplab.instrument.hooks import Listeners, Watcher
from ddplab.instrument.patching import find
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.targets.data import OTHER_WAITS, WORK
from ddplab.trace.events import POINT_TO_POINT, Call, SourceLine
from ddplab.trace.misuse import EarlyUse, Followed

_CALLS_OF_A_LINE = 64
_SEARCHES_OF_A_LINE, _MOST_SEARCHES = 2, 16
_MOST_PENDING = 256
_OURS = "ddplab.instrument."
_PUBLIC_FUNCTIONS = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
_C10D_STATE = find("torch.distributed.distributed_c10d:_world")


@dataclass(eq=False)
class _Pending:
    """A call that nothing has waited for. Its outputs are armed, and its inputs may be read."""

    call: Call
    work: weakref.ref[dist.Work]
    is_nccl: bool
    outputs: tripwire.Tripwire = field(init=False)
    inputs: list[tuple[weakref.ref[torch.Tensor], int]] = field(default_factory=list)  # versions
    overtaken: bool = False  # a later call of its group has been waited for


class UnwaitedWatcher(Watcher):
    """Follows the tensors of each line's first asynchronous calls, until the wait."""

    part = "asynchronous calls"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._site = recorder.site
        self._calls: Counter[int] = Counter()  # by the id of the site, which `Sites` keeps
        self._searches: Counter[int] = Counter()
        self._pending: list[_Pending] = []
        self._latest: dist.Work | None = None  # held, so that the program gets the same object
        self._hears_gpu = False
        listeners.call.append(self.guarded(self._call))
        listeners.wait.append(self.guarded(self._waited))
        for name in OTHER_WAITS:
            self.hook(f"{WORK}.{name}", self._waited)
        self.hook(f"{WORK}.is_completed", self._polling, self._polled)

    def _call(self, call: Call, arguments: dict[str, Any], work: dist.Work | None) -> None:
        is_async = work is not None and arguments.get("async_op", True)
        for pending in list(self._pending):
            self._check_inputs(pending)
            if "barrier" in call.op:  # it waits for the calls before it
                self._release(pending)
            elif not is_async and pending.call.group is call.group:
                pending.overtaken = True
        line = id(call.site)
        if work is None or not is_async or self._calls[line] >= _CALLS_OF_A_LINE:
            return
        self._calls[line] += 1
        if "barrier" not in call.op and _is_programs_own():
            self._follow(call, arguments, work)

    def _follow(self, call: Call, arguments: dict[str, Any], work: dist.Work) -> None:
        inputs, outputs = _inputs_and_outputs(call, arguments)
        group = torch_private.unbox_group(arguments["process_group"])
        is_nccl = "nccl" in _C10D_STATE.pg_map.get(group, ("",))[0]  # simulated GPUs' too
        pending = _Pending(call, weakref.ref(work), is_nccl)
        if is_nccl and not self._hears_gpu:  # not before simulated GPUs have replaced these
            self._hears_gpu = True
            for module in ("torch.cuda", "torch.accelerator"):
                self.hook(f"{module}:synchronize", self._synchronize)
        pending.outputs = tripwire.Tripwire(
            self.guarded(lambda use: self._report(pending, use, self._site()))
        )
        written = {tensor.untyped_storage().data_ptr() for tensor in outputs}
        pending.inputs = [
            (weakref.ref(tensor), torch_private.version(tensor))
            for tensor in inputs
            # A view's version also counts the changes to the rest of its base.
            if not (tensor._is_view() or tensor.is_inference())
            and tensor.untyped_storage().data_ptr() not in written
        ]
        line = id(call.site)
        may_search = self._searches[line] < _SEARCHES_OF_A_LINE
        if may_search and self._searches.total() < _MOST_SEARCHES and len(outputs) == 1:
            # As in all_reduce(p.grad.data), the program may go on with another name for it.
            self._searches[line] += 1
            outputs += tripwire.aliases(outputs[0]) if tripwire.has_aliases(outputs[0]) else []
        self._latest = work
        self._pending.append(pending)
        for tensor in outputs:
            pending.outputs.arm(tensor)
        if len(self._pending) > _MOST_PENDING:
            self._release(self._pending[0])
        if self._calls[line] == 1 and call.op not in POINT_TO_POINT:
            self.send.soon(Followed("wait", call.site))

    def _waited(self, work: dist.Work) -> None:
        if not self._pending:
            return
        earlier = list(self._pending)
        while earlier and earlier[-1].work() is not work:
            earlier.pop()
        if earlier:
            waited = earlier.pop()
            self._check_inputs(waited)
            self._release(waited)
        for pending in earlier:  # NCCL has a stream for transfers, and another for collectives
            alike = (pending.call.op in POINT_TO_POINT) == (waited.call.op in POINT_TO_POINT)
            pending.overtaken |= alike and pending.call.group is waited.call.group

    def _synchronize(self, *args: Any, **kwargs: Any) -> None:
        for pending in [pending for pending in self._pending if pending.is_nccl]:
            self._release(pending)

    def _polling(self, work: dist.Work) -> dist.Work | None:
        if not self._pending:
            return None
        frame: Any = sys._getframe()  # the recorder polls too, and that tells the program nothing
        while frame.f_back and tripwire.module_of(frame) in (__name__, Watcher.__module__):
            frame = frame.f_back
        return None if tripwire.module_of(frame).startswith(_OURS) else work

    def _polled(self, work: dist.Work, is_completed: bool) -> None:
        if is_completed:
            self._waited(work)

    def _check_inputs(self, pending: _Pending) -> None:
        for reference, version in pending.inputs:
            if (tensor := reference()) is not None and torch_private.version(tensor) != version:
                self._report(pending, "write", None)
                return

    def _report(self, pending: _Pending, use: tripwire.Use, site: SourceLine | None) -> None:
        call = pending.call
        self._release(pending)
        self._calls[id(call.site)] = _CALLS_OF_A_LINE
        if not (pending.overtaken and pending.is_nccl):  # NCCL runs a group's calls in order
            self.send(EarlyUse(call.op, call.site, use, site, pending.overtaken))

    def _release(self, pending: _Pending) -> None:
        pending.outputs.disarm()
        pending.inputs = []
        if pending in self._pending:
            self._pending.remove(pending)
        if pending.work() is self._latest:
            self._latest = None

    def close(self) -> None:
        for pending in list(self._pending):
            self._check_inputs(pending)
            self._release(pending)


def _inputs_and_outputs(call: Call, arguments: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The tensors that a call only reads on this rank, and those that it writes."""
    is_root = call.peer == call.rank
    only_reads = call.op in ("send", "broadcast" if is_root else "reduce")
    inputs: list[torch.Tensor] = []
    outputs: list[torch.Tensor] = []
    for name, value in arguments.items():
        is_input = name.startswith("input") or (name == "tensors" and only_reads)
        found = filter(checksums.is_ordinary, tripwire.tensors_in(value))
        (inputs if is_input else outputs).extend(found)
    return inputs, outputs


def _is_programs_own() -> bool:
    """Whether the running call comes from outside PyTorch, through `torch.distributed`.

    PyTorch's own features wait in C++, and a coalesced call is waited for by another handle.
    """
    frame: Any = sys._getframe()
    through_public_function = False
    while frame := frame.f_back:
        module = tripwire.module_of(frame)
        if module in _PUBLIC_FUNCTIONS:
            through_public_function = True
        elif not module.startswith((_OURS, "torch.overrides", "torch.utils._device")):
            is_outside = through_public_function and not module.startswith("torch.")
            return is_outside and not _C10D_STATE.pg_coalesce_state
    return False
