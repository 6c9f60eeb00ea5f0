"""Replicas that have drifted apart, found by comparing their checksums at the same moments."""

from collections.abc import Iterator
from itertools import islice

from ddplab.analysis.diagnosis import Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Rank
from ddplab.trace.observations import Checksums, ModelId, Wrapped

# Some moments never get every rank's report, as under Join. The earliest are kept for good,
# because ranks that never synchronise can be any distance apart.
_MOMENTS_KEPT, _EARLIEST_KEPT = 2000, 100


class DriftDetector(Detector):
    """Compares the ranks' checksums of each model, and remembers when they began to differ.

    Replicas that become equal again are no finding: sharded optimizers and averaging do that.
    """

    reads = (Wrapped, Checksums)

    def __init__(self) -> None:
        self._names: dict[ModelId, tuple[str, ...]] = {}
        self._waiting: dict[tuple[ModelId, tuple[int, int] | None], dict[Rank, Checksums]] = {}
        self._since: dict[ModelId, dict[Rank, Checksums]] = {}

    def add(self, rank: Rank, event: Wrapped | Checksums) -> None:
        if isinstance(event, Wrapped):
            self._names[event.model] = event.parameter_names
            return
        key = (event.model, event.moment)
        reports = self._waiting.setdefault(key, {})
        reports[rank] = event
        if len(reports) == len(event.model[0].ranks):
            del self._waiting[key]
            if len({report.values for report in reports.values()}) == 1:
                self._since.pop(event.model, None)
            elif event.moment:  # when training is over, a rank may do as it likes with its copy
                self._since.setdefault(event.model, reports)
        elif len(self._waiting) > _MOMENTS_KEPT:
            del self._waiting[next(islice(self._waiting, _EARLIEST_KEPT, None))]

    def findings(self, history: RunHistory) -> Iterator[Finding]:
        for model, reports in self._since.items():
            yield _finding(self._names[model], reports)


def _finding(names: tuple[str, ...], reports: dict[Rank, Checksums]) -> Finding:
    lowest = min(reports)
    by_parameter = zip(*(report.values for report in reports.values()), strict=False)
    differing = [
        name for name, sums in zip(names, by_parameter, strict=False) if len(set(sums)) > 1
    ]
    others = [rank for rank, report in reports.items() if report.values != reports[lowest].values]
    steps = max(report.steps for report in reports.values())
    when = f"after step {steps}" if steps else "before the first step"
    if not all(report.synced for report in reports.values()):
        advice = (
            "DDP didn't average the gradients for that step. Call the wrapper, not model.module "
            "or the model that was wrapped; leave no_sync() before the last pass; and see that "
            "every parameter is used."
        )
    elif reports[lowest].after_step:
        advice = (
            "The gradients were averaged, so something local followed. Look for a learning rate, "
            "a clipping factor or an optimizer state that differs by rank."
        )
    else:
        advice = (
            "DDP copies parameters only when it is built. Look for a load, an initialisation or "
            "an update that only some ranks make after that."
        )
    more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
    evidence = {
        rank: Evidence((rank,), f"step {report.steps}", report.site)
        for rank, report in reports.items()
        if report.site
    }
    return Finding(
        "replicas-diverged",
        tuple(sorted(reports)),
        f"The replicas drifted apart {when}: on {name_ranks(others)}, `{differing[0]}`{more} "
        f"differed from rank {lowest}'s.",
        merged(evidence),
        advice,
    )
