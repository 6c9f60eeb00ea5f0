"""Replicas of a model in DDP that have drifted apart."""

from collections.abc import Iterator

from ddplab.analysis.diagnosis import Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Detector, Finding, Level
from ddplab.analysis.findings.moments import Comparison, Moments
from ddplab.analysis.history import RunHistory
from ddplab.analysis.words import counted
from ddplab.trace.events import Rank
from ddplab.trace.observations import Averaged, Checksums, ModelId, Unfrozen, Wrapped

_NOT_AVERAGED = (
    "Call the wrapper, not model.module or the model that was wrapped; leave no_sync() before the "
    "last pass; and see that every parameter is used."
)
_LOCAL_STEP = "a learning rate, a clipping factor or an optimizer state that differs by rank"
_LOCAL_CHANGE = "a load, an initialisation or an update that only some ranks make"


class DriftDetector(Detector):
    """Compares the ranks' checksums of each model in DDP."""

    reads = (Wrapped, Unfrozen, Averaged, Checksums)

    def __init__(self) -> None:
        self._names: dict[ModelId, tuple[str, ...]] = {}
        self._unfrozen: dict[ModelId, set[str]] = {}
        self._averaged: set[ModelId] = set()
        self._moments = Moments()

    def add(self, rank: Rank, event: Wrapped | Unfrozen | Averaged | Checksums) -> None:
        match event:
            case Checksums() if event.model in self._names:
                self._moments.add(rank, event)
            case Wrapped():
                self._names[event.model] = event.parameter_names
            case Unfrozen():
                self._unfrozen.setdefault(event.model, set()).update(event.parameter_names)
            case Averaged():
                self._averaged.add(event.model)

    def findings(self, history: RunHistory) -> list[Finding]:
        comparisons = self._moments.comparisons.items()
        found = [self._finding(model, known) for model, known in comparisons if known.apart]
        return sorted(found, key=lambda finding: finding.ranks)

    def checked(self, history: RunHistory) -> Iterator[str]:
        comparisons = self._moments.comparisons
        shared = [known for model, known in comparisons.items() if len(model[0].ranks) > 1]
        if longest := max(shared, key=lambda known: known.last_step, default=None):
            steps = counted(longest.last_step, "step")
            if longest.compared_steps < longest.last_step:
                steps = f"{longest.compared_steps} of {steps}"
            when = f"after {steps}" if longest.last_step else "before the first step"
            yield f"the replicas' parameters, {when}"

    def _finding(self, model: ModelId, known: Comparison) -> Finding:
        reports = known.apart or {}
        lowest = min(reports)
        differing = [self._names[model][place] for place in known.differing(reports)]
        others = [rank for rank, own in reports.items() if own.values != reports[lowest].values]
        level, advice = self._explanation(model, known, differing)
        more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
        evidence = {
            rank: Evidence((rank,), f"step {report.steps}", report.site)
            for rank, report in reports.items()
            if report.site
        }
        return Finding(
            "replicas-diverged",
            tuple(reports),
            f"The replicas drifted apart {known.when()}: on {name_ranks(others)}, "
            f"`{differing[0]}`{more} differed from rank {lowest}'s.",
            merged(evidence),
            advice,
            level,
        )

    def _explanation(
        self, model: ModelId, known: Comparison, differing: list[str]
    ) -> tuple[Level, str]:
        first = next(iter((known.apart or {}).values()))
        if unfrozen := [name for name in differing if name in self._unfrozen.get(model, ())]:
            return "bug", (
                f"`{unfrozen[0]}` was frozen when DDP was built, so its gradient is never "
                "averaged. Wrap the model again after you unfreeze it."
            )
        if model in self._averaged or known.reunions > 1:
            seen = "The program averages them now and then"
            if known.reunions > 1:
                seen = f"They had become equal again {known.reunions} times before"
            return "caution", (
                f"{seen}, as in local SGD, so this may be meant. They differed when training "
                "ended: average them once more before you save or evaluate one."
            )
        if not all(report.synced for report in (known.apart or {}).values()):
            which = "one of those steps" if first.steps > known.equal_after + 1 else "that step"
            return "bug", f"DDP didn't average the gradients for {which}. {_NOT_AVERAGED}"
        if first.steps > known.equal_after + 1:
            return "bug", f"Look for {_LOCAL_CHANGE}, or for {_LOCAL_STEP}."
        if first.after_step:
            return "bug", (
                f"The gradients were averaged, so something local followed. Look for {_LOCAL_STEP}."
            )
        return "bug", (
            f"DDP copies parameters only when it is built. Look for {_LOCAL_CHANGE} after that."
        )
