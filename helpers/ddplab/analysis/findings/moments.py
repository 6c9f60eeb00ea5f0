"""Compares the ranks' checksums at the same moments, and remembers when they began to differ."""

from dataclasses import dataclass
from itertools import islice

from ddplab.trace.events import Rank
from ddplab.trace.observations import Checksums, ModelId

# Some moments never get every rank's report, as under Join. The earliest are kept for good,
# because ranks that never synchronise can be any distance apart.
_MOMENTS_KEPT, _EARLIEST_KEPT = 2000, 100


@dataclass
class Comparison:
    """What the comparisons of one model's replicas have shown so far."""

    apart: dict[Rank, Checksums] | None = None  # the reports since which they have differed
    last: dict[Rank, Checksums] | None = None
    equal_after: int = 0  # the last step after which they were equal
    reunions: int = 0  # how often they became equal again
    compared_steps: int = 0
    last_step: int = 0

    def differing(self, reports: dict[Rank, Checksums] | None) -> list[int]:
        """The places of the tensors that differ between these reports."""
        by_tensor = zip(*(report.values for report in (reports or {}).values()), strict=False)
        return [place for place, sums in enumerate(by_tensor) if len(set(sums)) > 1]

    def when(self) -> str:
        """When the replicas drifted apart, as exactly as the examined steps tell."""
        steps = max(report.steps for report in (self.apart or {}).values())
        if steps > self.equal_after + 1:
            return f"in one of steps {self.equal_after + 1} to {steps}"
        return f"after step {steps}" if steps else "before the first step"


class Moments:
    """Matches up `Checksums`. Replicas that become equal again count as never having differed."""

    def __init__(self) -> None:
        self.comparisons: dict[ModelId, Comparison] = {}
        self._waiting: dict[tuple[ModelId, tuple[int, int] | None], dict[Rank, Checksums]] = {}

    def add(self, rank: Rank, event: Checksums) -> None:
        key = (event.model, event.moment)
        reports = self._waiting.setdefault(key, {})
        reports[rank] = event
        if len(reports) == len(event.model[0].ranks):
            del self._waiting[key]
            self._compare(event, dict(sorted(reports.items())))
        elif len(self._waiting) > _MOMENTS_KEPT:
            del self._waiting[next(islice(self._waiting, _EARLIEST_KEPT, None))]

    def _compare(self, event: Checksums, reports: dict[Rank, Checksums]) -> None:
        known = self.comparisons.setdefault(event.model, Comparison())
        steps = max(report.steps for report in reports.values())
        if event.moment:
            known.compared_steps += steps > known.last_step
            known.last, known.last_step = reports, max(steps, known.last_step)
        if len({report.values for report in reports.values()}) == 1:
            known.reunions += known.apart is not None
            known.apart, known.equal_after = None, steps
        elif event.moment:  # when training is over, a rank may do as it likes with its copy
            known.apart = known.apart or reports
