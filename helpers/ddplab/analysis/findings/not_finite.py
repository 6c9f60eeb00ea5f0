"""The first rank and step with a NaN or an infinity."""

from collections.abc import Iterator

from ddplab.analysis.diagnosis import Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Detector, Finding, Level
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Rank
from ddplab.trace.observations import NotFinite

# In the order in which one step passes them on.
_WHAT = {"loss": "the loss", "gradient": "a gradient", "parameters": "a parameter"}
_ADVICE = {
    "loss": "Look at that batch for an empty mask, a division by zero or a log of zero.",
    "gradient": "The loss was finite. torch.autograd.detect_anomaly() names the operation.",
    "parameters": "The losses were finite. Look at the last step's gradients and learning rate.",
}
_EVERY_RANK = (
    "It came to every rank at once, so the step before may have spoilt the parameters. Look for "
    "a learning rate that is too high, or run with torch.autograd.detect_anomaly()."
)


class NotFiniteDetector(Detector):
    """Finds where it began. Averaged gradients carry one rank's NaN to all within a step."""

    reads = (NotFinite,)

    def __init__(self) -> None:
        self._seen: dict[bool, dict[Rank, NotFinite]] = {True: {}, False: {}}

    def add(self, rank: Rank, event: NotFinite) -> None:
        self._seen[event.lasting].setdefault(rank, event)

    def findings(self, history: RunHistory) -> Iterator[Finding]:
        if not (seen := self._seen[True] or self._seen[False]):
            return
        earliest = min(map(_order, seen.values()))
        first = {rank: own for rank, own in sorted(seen.items()) if _order(own) == earliest}
        event = next(iter(first.values()))
        when = f"by step {event.step}" if event.what == "parameters" else f"in step {event.step}"
        cause = f"The first NaN or infinity was {_WHAT[event.what]} of {name_ranks(first)}, {when}"
        advice = _ADVICE[event.what]
        if event.what == "loss" and len(first) == len(history.ranks) and event.step > 1:
            advice = _EVERY_RANK
        evidence = {r: Evidence((r,), "backward", own.site) for r, own in first.items() if own.site}
        outcome = ", and training never recovered." if event.lasting else ". Training went on."
        level: Level = "bug" if event.lasting else "caution"
        yield Finding("not-finite", tuple(first), cause + outcome, merged(evidence), advice, level)

    def checked(self, history: RunHistory) -> Iterator[str]:
        if any(known.backward_passes for known in history.ranks):
            yield "the losses, for NaN and infinity"


def _order(event: NotFinite) -> tuple[int, int]:
    return event.step, list(_WHAT).index(event.what)
