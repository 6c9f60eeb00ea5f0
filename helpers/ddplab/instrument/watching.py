"""Starts every part of the watching in a rank, and ends it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ddplab.instrument import program_watchers
from ddplab.instrument.hooks import Listeners, Watcher, report_failure
from ddplab.instrument.link import EmulatedLink
from ddplab.instrument.models import ModelWatcher
from ddplab.instrument.not_finite import NotFiniteWatcher
from ddplab.instrument.optimizer_use import OptimizerWatcher
from ddplab.instrument.outline import Outline
from ddplab.instrument.phases import PhaseWatcher
from ddplab.instrument.random_states import RandomStateWatcher
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.replicas import ReplicaWatcher
from ddplab.instrument.unwrapped import UnwrappedStateWatcher
from ddplab.trace.codec import Sender
from ddplab.trace.events import Rank
from ddplab.trace.sites import Sites

_Kind = TypeVar("_Kind", bound=Watcher)


@contextmanager
def watching(
    rank: Rank,
    send: Sender,
    sites: Sites,
    began: float,
    in_outline: bool = True,
    findings: bool = True,
    link: EmulatedLink | None = None,
) -> Iterator[None]:
    """Report what this process does as `rank`. Enter it once, before the first group is made.

    Times are counted from `began`, a value of `time.time()`. With `in_outline`, the buckets of
    short and steady steps are counted rather than timed. Without `findings`, only calls and
    phases are reported. Every call goes over the `link`, if there is one, and so none is outlined.
    """
    listeners = Listeners()
    recorder = Recorder(rank, send, sites, began, listeners, link)
    watchers: list[Watcher] = []

    def start(kind: type[_Kind], *more: Any) -> _Kind | None:
        arguments: list[Any] = [recorder, listeners, *more]
        try:
            watchers.append(watcher := kind(*arguments))
        except Exception as error:
            report_failure(send, kind.part, error)
            return None
        return watcher

    phases = start(PhaseWatcher, Outline(recorder) if in_outline and not link else None)
    if phases and findings:
        for kind in (ReplicaWatcher, NotFiniteWatcher, RandomStateWatcher):
            start(kind)
        for other in program_watchers.WATCHERS:
            start(other)
        if models := start(ModelWatcher):
            users = [start(UnwrappedStateWatcher, models), start(OptimizerWatcher, models)]
            models.dependents = [user for user in users if user]
        recorder.dependents = phases.dependents = watchers
    try:
        yield
    finally:
        for watcher in watchers:
            watcher.guarded(watcher.close)()
