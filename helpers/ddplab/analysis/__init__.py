"""Pure functions from the events of a run to its diagnosis and findings.

`analyze` takes all the events at once. It is a loop over `Analyzer`, which a live launch feeds one
event at a time, so a stored run and a live one get the same answer.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ddplab.analysis import hangs
from ddplab.analysis.cause import plain_failure, root_cause
from ddplab.analysis.diagnosis import Diagnosis
from ddplab.analysis.findings.collector import FindingCollector
from ddplab.analysis.findings.finding import Finding
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Event, Rank
from ddplab.trace.observations import Checksums, DataLoop, Inputs, Observation, Wrapped

_FOR_FINDINGS = (Wrapped, Checksums, Inputs, DataLoop)


class Analysis(NamedTuple):
    """Why a run failed, if it did, and the silent bugs that were found in it."""

    diagnosis: Diagnosis | None
    findings: list[Finding]


class Analyzer:
    """The analysis of a run so far. Without `diagnose`, it reports only what PyTorch would."""

    def __init__(self, world_size: int, diagnose: bool = True) -> None:
        self.history = RunHistory(world_size)
        self._collector = FindingCollector()
        self._diagnose = diagnose

    def add(self, rank: Rank, event: Event | Observation) -> None:
        if not isinstance(event, _FOR_FINDINGS):
            self.history.add(rank, event)
        elif self._diagnose:
            self._collector.add(rank, event)

    def diagnosis(self) -> Diagnosis | None:
        cause = root_cause if self._diagnose else plain_failure
        return cause(self.history) or hangs.timeout(self.history)

    def result(self) -> Analysis:
        return Analysis(self.diagnosis(), self._collector.findings())


def analyze(
    events: Iterable[tuple[Rank, Event | Observation]],
    world_size: int | None = None,
    diagnose: bool = True,
) -> Analysis:
    """The diagnosis and findings of a run, from its (rank, event) pairs in the order they came.

    `world_size` is needed only if the highest rank has no event.
    """
    if world_size is None:
        events = list(events)
        world_size = 1 + max((rank for rank, _ in events), default=-1)
    analyzer = Analyzer(world_size, diagnose)
    for rank, event in events:
        analyzer.add(rank, event)
    return analyzer.result()
