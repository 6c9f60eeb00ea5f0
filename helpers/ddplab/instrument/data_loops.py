"""Reports a rank's loops over a DataLoader or a sampler: what each read, and what followed it."""

import copy
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from ddplab.instrument.dataset_contents import attributes, length_of
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.open_loop import OpenLoop
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.tallies import IndexTally, StreamTally
from ddplab.instrument.targets.data import LOADER, NEXT_DATA, NEXT_INDEX
from ddplab.trace.events import FSDP, Call, SourceLine
from ddplab.trace.observations import ModelId

_FIRST_LOOPS = 3
_MOST_SERIES = 256
_MOST_DATASETS_DESCRIBED = 16
_MOST_UNREPORTED = 8


def is_watched(number: int) -> bool:
    """Whether a line's n-th loop is: 1 to 3, 15 and 16, 31 and 32, 63 and 64, and so on."""
    return number <= _FIRST_LOOPS or (number >= 15 and (number + number % 2).bit_count() == 1)


class DataLoopWatcher(Watcher):
    """The hooks on loaders and samplers, which send a `DataLoop` for each watched loop.

    A loop is reported when a later one begins, since the calls that follow it matter too.
    """

    part = "data loaders"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._recorder = recorder
        self._listeners = listeners
        self._on_backward = self.guarded(self._backward)
        self._loops: Counter[tuple[SourceLine | None, int]] = Counter()
        self._skipped: Counter[tuple[SourceLine | None, int]] = Counter()
        self._by_iterator: dict[int, OpenLoop] = {}
        self._unreported: list[OpenLoop] = []
        self._starting: OpenLoop | None = None  # workers ask for indices as they are started
        self._latest: OpenLoop | None = None
        listeners.call.append(self.guarded(self._call))
        self.hook(f"{LOADER}:DataLoader.__iter__", self._begin, self._begun, self._not_begun)
        self.hook(NEXT_INDEX, self._loop_of, self._request, needed=self._unreported)
        for target in NEXT_DATA:
            self.hook(target, self._loop_of, self._deliver, self._stop, needed=self._unreported)
        self.hook("torch.utils.data:DistributedSampler.__iter__", _used_directly, self._sample)

    def _begin(self, loader: data.DataLoader) -> tuple[OpenLoop | None]:
        own = attributes(loader)
        if reused := self._by_iterator.pop(id(own.get("_iterator")), None):  # persistent workers
            reused.iterator = lambda: None
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        loop = self._starting = self._open(loader.dataset, sampler, loader.num_workers)
        if loop and isinstance(loop.tally, IndexTally) and own.get("in_order") is False:
            loop.tally.ignore_samples()  # its batches don't come in the order of the requests
        return (loop,)

    def _begun(self, token: tuple[OpenLoop | None], iterator: Any) -> None:
        self._starting = None
        if loop := token[0]:
            key, forget = id(iterator), self._by_iterator.pop
            loop.iterator = weakref.ref(iterator, lambda _: forget(key, None))
            self._by_iterator[key] = loop

    def _not_begun(self, token: Any, error: BaseException) -> None:
        self._starting = None

    def _loop_of(self, iterator: Any) -> OpenLoop | None:
        return self._by_iterator.get(id(iterator), self._starting)

    def _request(self, loop: OpenLoop, indices: Any) -> None:
        loop.tally.request(indices)

    def _deliver(self, loop: OpenLoop, batch: Any) -> None:
        if loop.tally.is_full:
            self._report(loop)
            return
        if not loop.batches:
            loop.without_grad = not torch.is_grad_enabled()
        loop.tally.deliver(batch)
        loop.batches += 1
        loop.awaits_backward, loop.settled = True, False
        self._latest = loop

    def _stop(self, loop: OpenLoop, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            loop.complete, loop.awaits_backward, loop.ended = True, False, self._recorder.now()
            self._let_go(loop)
        elif isinstance(loop.tally, IndexTally):  # a program may skip a batch that fails
            loop.tally.deliver(None)

    def _sample(self, sampler: data.DistributedSampler, indices: Iterator[int]) -> None:
        if loop := self._open(sampler.dataset, sampler, None):
            loop.tally.request(list(copy.copy(indices)))
            self._deliver(loop, None)
            loop.complete = True

    def _open(self, dataset: Any, sampler: Any, workers: int | None) -> OpenLoop | None:
        """Report the loops that are over, and start another, if it is its turn to be watched."""
        for loop in list(self._unreported):
            # One sum may serve several evaluations, so those wait until training goes on.
            is_known = loop.trained_batches or loop.settled or not loop.batches
            if (is_known and loop.iterator() is None) or len(self._unreported) > _MOST_UNREPORTED:
                self._report(loop)
        self._latest = None
        is_stream = workers is not None and isinstance(dataset, data.IterableDataset)
        site, size = key = self._recorder.site(), 0 if is_stream else length_of(dataset)
        opened = None
        if key in self._loops or len(self._loops) < _MOST_SERIES:
            number = self._loops[key] = self._loops[key] + 1
            if is_watched(number):
                first = number == 1 and len(self._loops) <= _MOST_DATASETS_DESCRIBED
                tally: IndexTally | StreamTally = StreamTally(workers or 0)
                if not is_stream:
                    tally = IndexTally(dataset, size, sampler, first)
                    if number > _FIRST_LOOPS:  # samples cost more than all the rest
                        tally.ignore_samples()
                opened = OpenLoop(tally, site, number, self._skipped[key], self._recorder.now())
                self._unreported.append(opened)
            else:
                self._skipped[key] += 1
        self._listen()
        return opened

    def _listen(self) -> None:
        drop(self._listeners.after_backward, self._on_backward)
        if self._unreported:
            self._listeners.after_backward.append(self._on_backward)

    def _backward(self, model: ModelId | None) -> None:
        """Note a backward pass, which synchronised the gradients of `model` if there is one."""
        loop = self._latest
        if loop is None or loop.iterator() is None:  # it may have run inside a training loop
            loop = self._latest = self._enclosing() or loop
        if loop and loop.awaits_backward:
            loop.awaits_backward = False
            loop.trained_batches += 1
            loop.model = model or loop.model
        elif loop and loop.trained_batches:
            loop.model = loop.model or model
        elif loop:
            self._latest = None
        for earlier in self._unreported:
            earlier.settled = True
        if not self._unreported:
            self._listen()

    def _enclosing(self) -> OpenLoop | None:
        """The innermost loop that goes on, and whose batch has had no backward pass."""
        waiting = (loop for loop in reversed(self._unreported) if loop.awaits_backward)
        return next(
            (loop for loop in waiting if loop.iterator() is not None and not loop.without_grad),
            None,
        )

    def _call(self, call: Call, arguments: Any, work: Any) -> None:
        """Note a collective, which may be the gather or the sum that ends an evaluation."""
        if not self._unreported or call.in_backward or call.origin == FSDP or "barrier" in call.op:
            return
        if call.op != "broadcast" or call.peer != 0:
            for earlier in self._unreported:
                earlier.combined = earlier.combined or not earlier.settled
        if self._latest:
            self._latest.note_call(call)

    def _let_go(self, loop: OpenLoop) -> None:
        self._by_iterator.pop(id(loop.iterator()), None)
        loop.iterator = lambda: None

    def _report(self, loop: OpenLoop) -> None:
        self._let_go(loop)
        if loop not in self._unreported:
            return
        self._unreported.remove(loop)
        if loop.batches and (report := loop.report(self._recorder.now())):
            self.send.soon(report)

    def close(self) -> None:
        for loop in list(self._unreported):
            self._report(loop)


def _used_directly(sampler: data.DistributedSampler) -> data.DistributedSampler | None:
    """The sampler, unless a loader or a subclass's own `__iter__` is asking for its indices."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == LOADER:
            return None
    return sampler if type(sampler).__iter__ is data.DistributedSampler.__iter__ else None
