"""Starts every part of the watching in a rank, and ends it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ddplab.instrument import program_watchers
from ddplab.instrument.hooks import Listeners, Watcher, report_failure
from ddplab.instrument.observer import Observer
from ddplab.instrument.recorder import Recorder
from ddplab.trace.codec import Sender
from ddplab.trace.events import Rank
from ddplab.trace.sites import Sites


@contextmanager
def watching(rank: Rank, send: Sender, sites: Sites, began: float) -> Iterator[None]:
    """Report what this process does as `rank`. Enter it once, before the first group is made.

    Times are counted from `began`, a value of `time.time()`.
    """
    listeners = Listeners()
    recorder = Recorder(rank, send, sites, began, listeners)
    observer = Observer(recorder, listeners)
    watchers: list[Watcher] = []
    for kind in program_watchers.WATCHERS:
        try:
            watchers.append(kind(recorder, listeners))
        except Exception as error:
            report_failure(send, kind.part, error)
    try:
        yield
    finally:
        for watcher in watchers:
            watcher.guarded(watcher.close)()
        observer.close()
