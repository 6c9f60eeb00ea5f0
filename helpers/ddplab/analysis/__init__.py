"""Pure functions from the events of a run to its diagnosis and findings.

`analyze` takes all the events at once. It is a loop over `Analyzer`, which a live launch feeds one
event at a time, so a stored run and a live one get the same answer.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ddplab.analysis import hangs
from ddplab.analysis.cause import plain_failure, root_cause
from ddplab.analysis.communication import matched_collectives
from ddplab.analysis.diagnosis import Diagnosis, name_ranks
from ddplab.analysis.findings import program_detectors
from ddplab.analysis.findings.drift import DriftDetector
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.findings.not_finite import NotFiniteDetector
from ddplab.analysis.findings.optimizers import OptimizerDetector
from ddplab.analysis.findings.placement import PlacementDetector
from ddplab.analysis.findings.random_numbers import RandomNumberDetector
from ddplab.analysis.findings.unsynced_state import UnsyncedStateDetector
from ddplab.analysis.history import RunHistory
from ddplab.trace.codec import Message
from ddplab.trace.events import Rank, Unwatched
from ddplab.trace.observations import Observation

_DETECTORS: tuple[type[Detector], ...] = (
    NotFiniteDetector,
    DriftDetector,
    UnsyncedStateDetector,
    OptimizerDetector,
    RandomNumberDetector,
    *program_detectors.DETECTORS,
    PlacementDetector,
)
# A finding is left out where one of these, which says more, has the same cause.
_EXPLAINED_BY = {
    "same-random-numbers": {"duplicate-data"},
    "unsynced-state": {"used-before-wait"},
}


class Analysis(NamedTuple):
    """Why a run failed, if it did, the silent bugs in it, and how far it was watched."""

    diagnosis: Diagnosis | None
    findings: list[Finding]  # the bugs first
    checked: list[str]
    unwatched: list[str]


class Analyzer:
    """The analysis of a run so far. Without `diagnose`, it reports only what PyTorch would."""

    def __init__(self, world_size: int, diagnose: bool = True, findings: bool = True) -> None:
        self.history = RunHistory(world_size)
        self._diagnose = diagnose
        self._detectors = [kind() for kind in _DETECTORS] if diagnose and findings else []
        self._readers: dict[type, list[Detector]] = {}
        for detector in self._detectors:
            for kind in detector.reads:
                self._readers.setdefault(kind, []).append(detector)

    def add(self, rank: Rank, event: Message) -> None:
        if not isinstance(event, Observation):
            self.history.add(rank, event)
            return
        for detector in self._readers.get(type(event), ()):
            detector.add(rank, event)

    def diagnosis(self) -> Diagnosis | None:
        cause = root_cause if self._diagnose else plain_failure
        if found := cause(self.history) or hangs.timeout(self.history):
            for detector in self._detectors:
                found = detector.explain(found, self.history)
        return found

    def result(self) -> Analysis:
        history = self.history
        found = [finding for each in self._detectors for finding in each.findings(history)]
        kinds = {finding.kind for finding in found}
        found = [finding for finding in found if not kinds & _EXPLAINED_BY.get(finding.kind, set())]
        found.sort(key=lambda finding: finding.level != "bug")
        checked = matched_collectives(history) if self._diagnose else []
        checked += [text for each in self._detectors for text in each.checked(history)]
        return Analysis(self.diagnosis(), found, checked, self._unwatched())

    def _unwatched(self) -> list[str]:
        ranks: dict[Unwatched, list[Rank]] = {}
        for rank, known in enumerate(self.history.ranks):
            for event in known.unwatched:
                ranks.setdefault(event, []).append(rank)
        return [
            f"ddplab stopped watching {event.part} on {name_ranks(where)}, after an error of its "
            f"own: {event.error}"
            for event, where in ranks.items()
        ]


def analyze(
    events: Iterable[tuple[Rank, Message]],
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
