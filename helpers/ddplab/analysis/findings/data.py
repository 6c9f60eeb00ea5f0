"""Brings the ranks' loops over the data together as they arrive, in bounded memory."""

from collections import Counter
from collections.abc import Callable, Hashable

from ddplab.analysis.findings import shards
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.history import RunHistory
from ddplab.trace.data_loops import DataLoop
from ddplab.trace.events import Group, Rank
from ddplab.trace.observations import Checksums, Inputs, ModelId

_EPOCHS_KEPT = 64


class DataDetector(Detector):
    """The findings about data. Each is reported once, however many epochs repeat it."""

    reads = (Checksums, Inputs, DataLoop)

    def __init__(self) -> None:
        self._inputs: dict[ModelId, dict[Rank, list[Inputs]]] = {}
        self._trained: set[ModelId] = set()
        self._counts: Counter[tuple[Rank, Hashable]] = Counter()
        self._waiting: dict[tuple[Hashable, int], dict[Rank, DataLoop]] = {}
        self._previous: dict[tuple[Rank, Hashable], DataLoop] = {}
        self._repeated: dict[Rank, DataLoop] = {}
        self._found: dict[str, Finding] = {}

    def add(self, rank: Rank, event: Checksums | Inputs | DataLoop) -> None:
        if isinstance(event, Inputs):
            self._inputs.setdefault(event.model, {}).setdefault(rank, []).append(event)
        elif not isinstance(event, DataLoop):
            if event.moment and not event.after_step:
                self._trained.add(event.model)
        elif event.trained:
            key = (rank, (event.model, event.site))
            if key in self._previous and shards.repeats(self._previous[key], event):
                self._repeated.setdefault(rank, event)
            self._previous[key] = event
            if event.model:
                self._match_across_ranks(
                    rank, event, event.model, event.model[0], shards.duplicates
                )
        elif event.summed_over:
            self._match_across_ranks(
                rank, event, event.summed_over, event.summed_over, shards.padding
            )

    def _match_across_ranks(
        self,
        rank: Rank,
        event: DataLoop,
        series: Hashable,
        group: Group,
        judge: Callable[[dict[Rank, DataLoop]], Finding | None],
    ) -> None:
        """Judge each rank's n-th loop of a series, once the whole group has reported it."""
        self._counts[rank, series] += 1
        key = (series, self._counts[rank, series])
        loops = self._waiting.setdefault(key, {})
        loops[rank] = event
        if len(loops) == len(group.ranks):
            if finding := judge(self._waiting.pop(key)):
                self._found.setdefault(finding.kind, finding)
        elif len(self._waiting) > _EPOCHS_KEPT:
            del self._waiting[next(iter(self._waiting))]

    def findings(self, history: RunHistory) -> list[Finding]:
        found = dict(self._found)
        for model, inputs in self._inputs.items():
            whole = model in self._trained and len(inputs) == len(model[0].ranks)
            if whole and (finding := shards.same_inputs(inputs)):
                found.setdefault(finding.kind, finding)
        if self._repeated:
            found["epoch-repeats"] = shards.repeated_epoch(self._repeated)
        return [found[kind] for kind in sorted(found)]
