"""Reports a rank's loops over a DataLoader or a sampler: what each read, and what followed it."""

import copy
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from ddplab.instrument.dataset_contents import attributes, length_of
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.tallies import IndexTally, StreamTally
from ddplab.instrument.targets.data import LOADER, NEXT_DATA, NEXT_INDEX
from ddplab.trace.data_loops import DataLoop
from ddplab.trace.events import FSDP, Call, Group, SourceLine
from ddplab.trace.observations import ModelId

_FIRST_LOOPS = 3
_MOST_SERIES = 256
_MOST_DATASETS_DESCRIBED = 16
_MOST_UNREPORTED = 8


def is_watched(number: int) -> bool:
    """Whether a line's n-th loop is: 1 to 3, 15 and 16, 31 and 32, 63 and 64, and so on."""
    return number <= _FIRST_LOOPS or (number >= 15 and (number + number % 2).bit_count() == 1)


@dataclass(eq=False)
class _OpenLoop:
    """What is known so far of a loop that has not been reported yet."""

    tally: IndexTally | StreamTally
    site: SourceLine | None
    number: int
    skipped: int
    began: float
    ended: float = 0.0
    iterator: Callable[[], Any] = lambda: None  # a weak reference, while the loop goes on
    batches: int = 0
    trained_batches: int = 0
    awaits_backward: bool = False
    without_grad: bool = False
    complete: bool = False
    settled: bool = False  # training has gone on, so later calls aren't about this loop
    model: ModelId | None = None
    gathered: bool = False
    combined: bool = False
    summed_over: Group | None = None
    summed_at: SourceLine | None = None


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
        self._by_iterator: dict[int, _OpenLoop] = {}
        self._unreported: list[_OpenLoop] = []
        self._starting: _OpenLoop | None = None  # workers ask for indices as they are started
        self._latest: _OpenLoop | None = None
        listeners.call.append(self.guarded(self._call))
        self.hook(f"{LOADER}:DataLoader.__iter__", self._begin, self._begun, self._not_begun)
        self.hook(NEXT_INDEX, self._loop_of, lambda loop, indices: loop.tally.request(indices))
        for target in NEXT_DATA:
            self.hook(target, self._loop_of, self._deliver, self._stop)
        self.hook("torch.utils.data:DistributedSampler.__iter__", _used_directly, self._sample)

    def _begin(self, loader: data.DataLoader) -> tuple[_OpenLoop | None]:
        own = attributes(loader)
        if reused := self._by_iterator.pop(id(own.get("_iterator")), None):  # persistent workers
            reused.iterator = lambda: None
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        loop = self._starting = self._open(loader.dataset, sampler, loader.num_workers)
        if loop and isinstance(loop.tally, IndexTally) and own.get("in_order") is False:
            loop.tally.ignore_samples()  # its batches don't come in the order of the requests
        return (loop,)

    def _begun(self, token: tuple[_OpenLoop | None], iterator: Any) -> None:
        self._starting = None
        if loop := token[0]:
            key, forget = id(iterator), self._by_iterator.pop
            loop.iterator = weakref.ref(iterator, lambda _: forget(key, None))
            self._by_iterator[key] = loop

    def _not_begun(self, token: Any, error: BaseException) -> None:
        self._starting = None

    def _loop_of(self, iterator: Any) -> _OpenLoop | None:
        return self._by_iterator.get(id(iterator), self._starting)

    def _deliver(self, loop: _OpenLoop, batch: Any) -> None:
        if loop.tally.is_full:
            self._report(loop)
            return
        if not loop.batches:
            loop.without_grad = not torch.is_grad_enabled()
        loop.tally.deliver(batch)
        loop.batches += 1
        loop.awaits_backward, loop.settled = True, False
        self._latest = loop

    def _stop(self, loop: _OpenLoop, error: BaseException) -> None:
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

    def _open(self, dataset: Any, sampler: Any, workers: int | None) -> _OpenLoop | None:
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
                opened = _OpenLoop(tally, site, number, self._skipped[key], self._recorder.now())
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

    def _enclosing(self) -> _OpenLoop | None:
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
        loop = self._latest
        if loop is None or loop.summed_over:
            return
        if "gather" in call.op:
            loop.gathered = True
        elif call.reduction in ("SUM", "AVG") and not loop.gathered:
            loop.summed_over, loop.summed_at = call.group, call.site

    def _let_go(self, loop: _OpenLoop) -> None:
        self._by_iterator.pop(id(loop.iterator()), None)
        loop.iterator = lambda: None

    def _report(self, loop: _OpenLoop) -> None:
        self._let_go(loop)
        if loop not in self._unreported:
            return
        self._unreported.remove(loop)
        # A lone batch that training merely follows, as in next(iter(loader)), isn't trained on.
        trained = loop.trained_batches >= (1 if loop.complete else 2)
        if loop.batches and (read := loop.tally.summary()):
            self.send.soon(
                DataLoop(
                    read=read,
                    complete=loop.complete,
                    site=loop.site,
                    number=loop.number,
                    skipped=loop.skipped,
                    times=(loop.began, loop.ended or self._recorder.now()),
                    trained=trained,
                    without_grad=loop.without_grad,
                    model=loop.model,
                    summed_over=None if trained else loop.summed_over,
                    summed_at=None if trained else loop.summed_at,
                    combined=loop.combined,
                )
            )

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
