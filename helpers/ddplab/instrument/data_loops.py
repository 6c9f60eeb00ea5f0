"""Reports a rank's loops over a DataLoader or a sampler: what each read, and what followed it."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from ddplab.instrument.hooks import Listeners, Watcher
from ddplab.instrument.patching import patch
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.tallies import IndexTally, StreamTally
from ddplab.instrument.targets.data import LOADER_ITERATOR
from ddplab.trace.data_loops import DataLoop
from ddplab.trace.events import FSDP, Call, Group, SourceLine
from ddplab.trace.observations import ModelId


@dataclass(eq=False)
class _OpenLoop:
    """What is known so far of a loop that has not been reported yet."""

    tally: IndexTally | StreamTally
    site: SourceLine | None
    batches: int = 0
    trained_batches: int = 0
    awaits_backward: bool = False
    complete: bool = False
    over: bool = False
    model: ModelId | None = None
    gathered: bool = False
    summed_over: Group | None = None
    summed_at: SourceLine | None = None


class DataLoopWatcher(Watcher):
    """The hooks on loaders and samplers, which send a `DataLoop` for each loop.

    A loop is reported when the next one has begun, since the calls that follow it matter too.
    """

    part = "data loaders"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._site = recorder.site
        self._note = recorder.send.soon
        listeners.after_backward.append(self.guarded(self.backward))
        listeners.call.append(self.guarded(lambda call, arguments, work: self.call(call)))
        self._by_iterator: weakref.WeakKeyDictionary[Any, _OpenLoop] = weakref.WeakKeyDictionary()
        self._unreported: list[_OpenLoop] = []
        self._latest: _OpenLoop | None = None
        self._inside_loader = 0
        intercept_loaders(self._begin, self._request, self._deliver)
        patch("torch.utils.data:DistributedSampler.__iter__", self._watch_sampler_used_directly)

    def _begin(self, iterator: Any, loader: data.DataLoader, proceed: Callable[[], None]) -> None:
        self._in_loader(proceed)
        if previous := self._by_iterator.get(iterator):  # persistent workers reuse an iterator
            previous.over = True
        tally: IndexTally | StreamTally
        if isinstance(loader.dataset, data.IterableDataset):
            tally = StreamTally(loader.num_workers)
        else:
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            tally = IndexTally(loader.dataset, sampler)
        self._by_iterator[iterator] = self._open(tally)

    def _request(self, iterator: Any, proceed: Callable[[], Any]) -> Any:
        indices = self._in_loader(proceed)
        if loop := self._by_iterator.get(iterator):
            loop.tally.request(indices)
        return indices

    def _deliver(self, iterator: Any, proceed: Callable[[], Any]) -> Any:
        loop = self._by_iterator.get(iterator)
        if loop is None:
            return proceed()
        if loop.tally.is_full:
            self._report(loop)
            del self._by_iterator[iterator]
            return proceed()
        try:
            batch = proceed()
        except StopIteration:
            loop.complete = loop.over = True
            loop.awaits_backward = False
            raise
        self._take(loop, batch)
        return batch

    def _in_loader(self, proceed: Callable[[], Any]) -> Any:
        self._inside_loader += 1
        try:
            return proceed()
        finally:
            self._inside_loader -= 1

    def _watch_sampler_used_directly(self, original: Any) -> Callable[..., Iterator[int]]:
        def watched(sampler: data.DistributedSampler) -> Iterator[int]:
            indices = list(original(sampler))
            if not self._inside_loader and type(sampler).__iter__ is watched:
                loop = self._open(IndexTally(sampler.dataset, sampler))
                loop.tally.request(indices)
                self._take(loop, None)
                loop.complete = loop.over = True
            return iter(indices)

        return watched

    def _open(self, tally: IndexTally | StreamTally) -> _OpenLoop:
        alive = list(self._by_iterator.values())
        for loop in [loop for loop in self._unreported if loop.over or loop not in alive]:
            self._report(loop)
        self._unreported.append(_OpenLoop(tally, self._site()))
        return self._unreported[-1]

    def _take(self, loop: _OpenLoop, batch: Any) -> None:
        loop.tally.deliver(batch)
        loop.batches += 1
        loop.awaits_backward = True
        self._latest = loop

    def backward(self, model: ModelId | None) -> None:
        """Note a backward pass, which synchronised the gradients of `model` if there is one."""
        loop = self._latest
        if loop and loop.awaits_backward:
            loop.awaits_backward = False
            loop.trained_batches += 1
            loop.model = model or loop.model
        elif loop and loop.trained_batches:
            loop.model = loop.model or model
        elif loop:  # training has gone on, so later sums aren't about this loop
            self._latest = None

    def call(self, call: Call) -> None:
        """Note a collective, which may be the gather or the sum that ends an evaluation."""
        loop = self._latest
        if loop is None or loop.summed_over or call.in_backward:
            return
        if "gather" in call.op and call.origin != FSDP:
            loop.gathered = True
        elif call.reduction in ("SUM", "AVG") and not loop.gathered:
            loop.summed_over, loop.summed_at = call.group, call.site

    def _report(self, loop: _OpenLoop) -> None:
        self._unreported.remove(loop)
        # A lone batch that training merely follows, as in next(iter(loader)), isn't trained on.
        trained = loop.trained_batches >= (1 if loop.complete else 2)
        if loop.batches and (read := loop.tally.summary()):
            summed = (None, None) if trained else (loop.summed_over, loop.summed_at)
            self._note(DataLoop(read, loop.complete, loop.site, trained, loop.model, *summed))

    def close(self) -> None:
        for loop in list(self._unreported):
            self._report(loop)


def intercept_loaders(
    begin: Callable[[Any, Any, Callable[[], None]], None],
    request: Callable[[Any, Callable[[], Any]], Any],
    deliver: Callable[[Any, Callable[[], Any]], Any],
) -> None:
    """Route a DataLoader's iterator through these. Each gets it first, and `proceed` last.

    `begin` starts a loop, and gets the loader too; `request` takes a batch's indices from the
    sampler; `deliver` hands over a batch.
    """

    def on_begin(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        begin(iterator, loader, lambda: original(iterator, loader, *args, **kwargs))

    for name in ("__init__", "_reset"):
        patch(f"{LOADER_ITERATOR}.{name}", lambda f: lambda *a, **k: on_begin(f, *a, **k))
    patch(
        f"{LOADER_ITERATOR}._next_index",
        lambda next_index: lambda self: request(self, lambda: next_index(self)),
    )
    patch(
        f"{LOADER_ITERATOR}.__next__",
        lambda next_batch: lambda self: deliver(self, lambda: next_batch(self)),
    )
