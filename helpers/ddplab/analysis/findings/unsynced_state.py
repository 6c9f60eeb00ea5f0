"""Parameters and buffers outside DDP that each rank trains in its own way."""

from collections.abc import Iterator

from ddplab.analysis.diagnosis import Evidence
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.findings.moments import Comparison, Moments
from ddplab.analysis.history import RunHistory
from ddplab.analysis.words import counted
from ddplab.trace.events import Rank
from ddplab.trace.observations import Checksums, ModelId, Unwrapped

_MODELS_KEPT = 64


class UnsyncedStateDetector(Detector):
    """Compares that state where every rank has tensors of the same names and shapes.

    It is a bug only where they began equal, as replicas do, beside a model that is synchronised.
    """

    reads = (Unwrapped, Checksums)

    def __init__(self) -> None:
        self._states: dict[ModelId, dict[Rank, Unwrapped]] = {}
        self._moments = Moments()

    def add(self, rank: Rank, event: Unwrapped | Checksums) -> None:
        if isinstance(event, Unwrapped):
            if -event.model[1] <= _MODELS_KEPT:
                self._states.setdefault(event.model, {})[rank] = event
        elif event.model in self._states:
            self._moments.add(rank, event)

    def _comparable(self) -> Iterator[tuple[list[Unwrapped], Comparison]]:
        for model, known in self._moments.comparisons.items():
            states = [state for _, state in sorted(self._states[model].items())]
            if len({tuple((t.name, t.shape) for t in state.tensors) for state in states}) == 1:
                yield states, known

    def findings(self, history: RunHistory) -> list[Finding]:
        found = [_finding(states, known) for states, known in self._comparable() if known.apart]
        return sorted(filter(None, found), key=lambda finding: finding.level)[:1]

    def checked(self, history: RunHistory) -> Iterator[str]:
        if count := sum(len(states[0].tensors) for states, _ in self._comparable()):
            yield f"{counted(count, 'trained tensor')} outside DDP, across the ranks"


def _finding(states: list[Unwrapped], known: Comparison) -> Finding | None:
    first, last = states[0], known.last or {}
    pairs = list(zip(states, last.values(), strict=True))
    changed = [
        place
        for place in known.differing(last)
        if any(before.values[place] != after.values[place] for before, after in pairs)
    ]
    began_equal = [p for p in changed if len({state.values[p] for state in states}) == 1]
    local = [p for p in changed if any(state.tensors[p].may_be_local for state in states)]
    certain = [p for p in began_equal if p not in local and first.beside_synced_model]
    unequal = [p for p in changed if p not in local and first.beside_synced_model]
    if not (places := certain or began_equal or unequal):
        return None
    tensor = first.tensors[places[0]]
    name = tensor.name if " " in tensor.name else f"`{tensor.name}`"
    more = f" and {len(places) - 1} more" if len(places) > 1 else ""
    what = f"began equal on all ranks, and drifted apart {known.when()}"
    if not began_equal:
        what = "differed between the ranks from the start"
    elif len(known.differing(known.apart)) != len(began_equal):
        what = "began equal on all ranks, and ended different"
    advice = (
        "DDP looks after only what it wraps. Put this in the wrapped model, or average its "
        "gradient (or a buffer's new value) yourself."
    )
    if not first.beside_synced_model:
        advice = (
            "No DDP model synchronised its gradients. Wrap the model, or average them yourself."
        )
    is_bug = bool(certain) and known.reunions < 2
    return Finding(
        "unsynced-state",
        first.model[0].ranks,
        f"Each rank trains its own copy of some state: {name}{more} {what}.",
        (Evidence(first.model[0].ranks, "used at", tensor.site),),
        advice + ("" if is_bug else " If each rank is meant to have its own, all is well."),
        "bug" if is_bug else "caution",
    )
