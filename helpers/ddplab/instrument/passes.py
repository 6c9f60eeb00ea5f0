"""Watches a rank's loops over loaders and samplers, and what each loop was for."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from ddplab.instrument import torch_private
from ddplab.instrument.reading import IndexReading, StreamReading
from ddplab.trace.events import Call, Group, SourceLine
from ddplab.trace.observations import ModelId, Observation, Pass


@dataclass(eq=False)
class _Loop:
    reading: IndexReading | StreamReading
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


class Passes:
    """A loop is reported when the next one has begun, since what follows it matters too."""

    def __init__(
        self, site: Callable[[], SourceLine | None], note: Callable[[Observation], None]
    ) -> None:
        self._site = site
        self._note = note
        self._by_iterator: weakref.WeakKeyDictionary[Any, _Loop] = weakref.WeakKeyDictionary()
        self._unreported: list[_Loop] = []
        self._latest: _Loop | None = None
        self._inside_loader = 0
        torch_private.intercept_loaders(self._begin, self._request, self._deliver)
        self._watch_samplers_used_directly()

    def _begin(self, iterator: Any, loader: data.DataLoader, proceed: Callable[[], None]) -> None:
        self._in_loader(proceed)
        if previous := self._by_iterator.get(iterator):  # persistent workers reuse an iterator
            previous.over = True
        reading: IndexReading | StreamReading
        if isinstance(loader.dataset, data.IterableDataset):
            reading = StreamReading(loader.num_workers)
        else:
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            reading = IndexReading(loader.dataset, sampler)
        self._by_iterator[iterator] = self._open(reading)

    def _request(self, iterator: Any, proceed: Callable[[], Any]) -> Any:
        indices = self._in_loader(proceed)
        if loop := self._by_iterator.get(iterator):
            loop.reading.request(indices)
        return indices

    def _deliver(self, iterator: Any, proceed: Callable[[], Any]) -> Any:
        loop = self._by_iterator.get(iterator)
        if loop is None:
            return proceed()
        if loop.reading.is_full:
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

    def _watch_samplers_used_directly(self) -> None:
        original = data.DistributedSampler.__iter__

        def watched(sampler: data.DistributedSampler) -> Iterator[int]:
            indices = list(original(sampler))
            if not self._inside_loader and type(sampler).__iter__ is watched:
                loop = self._open(IndexReading(sampler.dataset, sampler))
                loop.reading.request(indices)
                self._take(loop, None)
                loop.complete = loop.over = True
            return iter(indices)

        data.DistributedSampler.__iter__ = watched  # type: ignore[method-assign,assignment]

    def _open(self, reading: IndexReading | StreamReading) -> _Loop:
        alive = list(self._by_iterator.values())
        for loop in [loop for loop in self._unreported if loop.over or loop not in alive]:
            self._report(loop)
        self._unreported.append(_Loop(reading, self._site()))
        return self._unreported[-1]

    def _take(self, loop: _Loop, batch: Any) -> None:
        loop.reading.deliver(batch)
        loop.batches += 1
        loop.awaits_backward = True
        self._latest = loop

    def backward(self, model: ModelId | None) -> None:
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
        loop = self._latest
        if loop is None or loop.summed_over or call.in_backward:
            return
        if "gather" in call.op and call.origin != "FSDP":
            loop.gathered = True
        elif call.reduction in ("SUM", "AVG") and not loop.gathered:
            loop.summed_over, loop.summed_at = call.group, call.site

    def _report(self, loop: _Loop) -> None:
        self._unreported.remove(loop)
        # A lone batch that training merely follows, as in next(iter(loader)), isn't trained on.
        trained = loop.trained_batches >= (1 if loop.complete else 2)
        if loop.batches and (read := loop.reading.summary()):
            summed = (None, None) if trained else (loop.summed_over, loop.summed_at)
            self._note(Pass(read, loop.complete, loop.site, trained, loop.model, *summed))

    def close(self) -> None:
        for loop in list(self._unreported):
            self._report(loop)
