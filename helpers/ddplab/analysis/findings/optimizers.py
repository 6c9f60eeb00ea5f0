"""Optimizers that hold the wrong tensors, are never stepped, or never get fresh gradients."""

from collections.abc import Callable, Iterator

from ddplab.analysis.diagnosis import Evidence, merged
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Rank, Returned
from ddplab.trace.observations import OptimizerUse

_OPTIMIZERS_KEPT = 64
# Fewer backward passes or steps than these are too few to tell by.
_PASSES_WITHOUT_STEP, _STEPS_WITHOUT_ZEROING = 4, 2


class OptimizerDetector(Detector):
    """Judges the latest report on each rank's optimizers."""

    reads = (OptimizerUse,)

    def __init__(self) -> None:
        self._uses: dict[tuple[Rank, int], OptimizerUse] = {}

    def add(self, rank: Rank, event: OptimizerUse) -> None:
        if event.number <= _OPTIMIZERS_KEPT:
            self._uses[rank, event.number] = event

    def _where(self, is_wrong: Callable[[OptimizerUse], object]) -> dict[Rank, OptimizerUse]:
        found: dict[Rank, OptimizerUse] = {}
        for (rank, _), use in sorted(self._uses.items()):
            if is_wrong(use):
                found.setdefault(rank, use)
        return found

    def findings(self, history: RunHistory) -> Iterator[Finding]:
        if uses := self._where(lambda use: use.stale):
            first = uses[min(uses)]
            yield Finding(
                "stale-optimizer",
                tuple(uses),
                f"The optimizer steps tensors that never get a gradient: {first.stale} of its "
                f"{first.tensors} are in no model that ran. `{first.left_out}` gets gradients, "
                "and is in no optimizer.",
                _evidence(uses),
                "Make the optimizer after whatever replaces parameters, such as fully_shard, a "
                "new layer or a copy of the model.",
            )
        uses = self._where(lambda u: not u.steps and u.passes_before_step >= _PASSES_WITHOUT_STEP)
        # A rank that failed, or is still running, may not have come to its first step.
        uses = {r: use for r, use in uses.items() if isinstance(history.ranks[r].ending, Returned)}
        if uses:
            yield Finding(
                "never-stepped",
                tuple(uses),
                "An optimizer was never stepped, though its parameters had gradients in a run of "
                f"at least {uses[min(uses)].passes_before_step} backward passes.",
                _evidence(uses),
                "If they are meant to be trained, call optimizer.step() after backward.",
                "caution",
            )
        if uses := self._where(lambda use: use.steps_not_zeroed >= _STEPS_WITHOUT_ZEROING):
            yield Finding(
                "never-zeroed",
                tuple(uses),
                f"The gradients weren't zeroed in the first {uses[min(uses)].steps_not_zeroed + 1} "
                "steps: each backward pass added to those of the step before.",
                _evidence(uses),
                "Unless that is meant, call optimizer.zero_grad() in every step.",
                "caution",
            )

    def checked(self, history: RunHistory) -> Iterator[str]:
        if self._uses:
            yield "that the optimizers get gradients, step, and have them zeroed"


def _evidence(uses: dict[Rank, OptimizerUse]) -> tuple[Evidence, ...]:
    made = {rank: Evidence((rank,), "made at", use.site) for rank, use in uses.items()}
    steps = {r: Evidence((r,), "stepped at", u.step_site) for r, u in uses.items() if u.step_site}
    return merged(made) + merged(steps)
