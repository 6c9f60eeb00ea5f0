"""Brings the ranks' loops over the data together as they arrive, in bounded memory."""

from collections import Counter
from collections.abc import Hashable, Iterator

from ddplab.analysis.findings import datasets, evaluations, shards, streams
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.history import RunHistory
from ddplab.analysis.words import counted
from ddplab.trace.data_loops import DataLoop, IndicesRead
from ddplab.trace.events import Group, Rank, SourceLine
from ddplab.trace.files import FileWrite
from ddplab.trace.observations import Checksums, Inputs, ModelId

# Each limit is for one rank, so that what is kept doesn't depend on which rank is ahead.
_LOOPS_MATCHED = 128
_EVALUATIONS_KEPT = 16

Loops = dict[Rank, DataLoop]
Series = tuple[SourceLine | None, int]  # the loops at one line over data of one size


class DataDetector(Detector):
    """The findings about data. Each is reported once, however many epochs repeat it."""

    reads = (Checksums, Inputs, DataLoop, FileWrite)

    def __init__(self) -> None:
        self._inputs: dict[ModelId, dict[Rank, list[Inputs]]] = {}
        self._trained: set[ModelId] = set()
        self._counts: Counter[tuple[Rank, Hashable]] = Counter()
        self._waiting: dict[tuple[Hashable, int], Loops] = {}
        self._suspects: dict[tuple[Hashable, Series], Loops] = {}  # the first of each
        self._previous: dict[tuple[Rank, Hashable], DataLoop] = {}
        self._repeated: Loops = {}
        self._first: dict[Series, Loops] = {}
        self._evaluations: dict[Rank, dict[Series, DataLoop]] = {}
        self._last_writes: dict[Rank, float] = {}
        self._compared: Counter[str] = Counter()
        self._shuffles: Counter[Rank] = Counter()

    def add(self, rank: Rank, event: Checksums | Inputs | DataLoop | FileWrite) -> None:
        if isinstance(event, Checksums):
            if event.moment and not event.after_step:
                self._trained.add(event.model)
        elif isinstance(event, Inputs):
            self._inputs.setdefault(event.model, {}).setdefault(rank, []).append(event)
        elif isinstance(event, FileWrite):
            self._last_writes[rank] = event.time
        else:
            self._add_loop(rank, event)

    def _add_loop(self, rank: Rank, loop: DataLoop) -> None:
        if isinstance(loop.read, IndicesRead) and loop.read.contents:
            self._first.setdefault(_series(loop), {})[rank] = loop
        if loop.trained:
            key = (rank, (loop.model, loop.site))
            if before := self._previous.get(key):
                self._shuffles[rank] += isinstance(loop.read, IndicesRead) and loop.read.shuffled
                if shards.repeats(before, loop):
                    self._repeated.setdefault(rank, loop)
            self._previous[key] = loop
            if loop.model:
                self._match_across_ranks(rank, loop, loop.model, loop.model[0])
            return
        if loop.summed_over:
            self._match_across_ranks(rank, loop, loop.summed_over, loop.summed_over)
        kept = self._evaluations.setdefault(rank, {})
        if _series(loop) in kept or len(kept) < _EVALUATIONS_KEPT:
            kept[_series(loop)] = loop

    def _match_across_ranks(self, rank: Rank, loop: DataLoop, use: Hashable, group: Group) -> None:
        """Look at each rank's n-th loop for a model or a sum, once the whole group has had it."""
        self._counts[rank, use] += 1
        if self._counts[rank, use] > _LOOPS_MATCHED or len(group.ranks) < 2:
            return
        key = (use, self._counts[rank, use])
        loops = self._waiting.setdefault(key, {})
        loops[rank] = loop
        if len(loops) < len(group.ranks):
            return
        del self._waiting[key]
        # Once loops are skipped, only equal numbers show that these are one epoch.
        numbers = {own.number for own in loops.values()}
        if len(numbers) > 1 and any(own.skipped for own in loops.values()):
            return
        is_indexed = bool(shards.indexed(loops))
        if is_indexed or not any(isinstance(own.read, IndicesRead) for own in loops.values()):
            self._compared["epoch" if loop.trained else "sum"] += is_indexed or loop.trained
        if loop.trained:
            is_suspect = shards.is_suspect(loops) or streams.duplicates(loops)
        else:
            is_suspect = shards.padding(loops)
        if is_suspect:
            self._suspects.setdefault((use, _series(loops[min(loops)])), loops)

    def findings(self, history: RunHistory) -> list[Finding]:
        found: dict[str, Finding] = {}
        for finding in sorted(self._all(history), key=lambda finding: finding.level != "bug"):
            found.setdefault(finding.kind, finding)
        return [found[kind] for kind in sorted(found)]

    def _all(self, history: RunHistory) -> Iterator[Finding]:
        found = [self._judge(loops, history) for loops in _in_order(self._suspects)]
        found += map(datasets.differ, _in_order(self._first))
        found += map(shards.same_inputs, self._whole_inputs())
        found += [
            evaluations.uncombined(loops, self._last_writes, history)
            for loops in self._sharded_evaluations(history)
        ]
        found.append(shards.repeated_epoch(self._repeated) if self._repeated else None)
        return filter(None, found)

    def _judge(self, loops: Loops, history: RunHistory) -> Finding | None:
        lowest = loops[min(loops)]
        if not (lowest.trained and lowest.model):
            return shards.padding(loops)
        contents = datasets.contents_of(self._first.get(_series(lowest), {}))
        own_datasets = len({contents[rank].stored for rank in loops if rank in contents}) > 1
        inputs = [
            tuple(item.value for item in own) for own in self._inputs.get(lowest.model, {}).values()
        ]
        same_inputs = any(n > 1 and any(values) for values, n in Counter(inputs).items())
        found = shards.duplicates(loops, own_datasets, same_inputs, len(history.ranks))
        return found or streams.duplicates(loops)

    def _whole_inputs(self) -> list[dict[Rank, list[Inputs]]]:
        return [
            inputs
            for model, inputs in sorted(self._inputs.items(), key=lambda item: repr(item[0]))
            if model in self._trained and 1 < len(inputs) == len(model[0].ranks)
        ]

    def _sharded_evaluations(self, history: RunHistory) -> list[Loops]:
        by_series: dict[Series, Loops] = {}
        for rank, kept in self._evaluations.items():
            for series, loop in kept.items():
                by_series.setdefault(series, {})[rank] = loop
        return [loops for loops in _in_order(by_series) if evaluations.is_sharded(loops, history)]

    def checked(self, history: RunHistory) -> Iterator[str]:
        if epochs := self._compared["epoch"]:
            yield f"that the ranks train on different samples, in {counted(epochs, 'epoch')}"
        elif any(
            all(item.value is not None for items in inputs.values() for item in items)
            for inputs in self._whole_inputs()
        ):
            yield "that the ranks' first inputs differ"
        described = (datasets.contents_of(loops).values() for loops in self._first.values())
        if count := sum(sum(bool(c.stored or c.delivered) for c in own) > 1 for own in described):
            yield f"that an index means one sample on every rank, in {counted(count, 'dataset')}"
        if shuffles := max(self._shuffles.values(), default=0):
            yield f"that the shuffle changes, over {counted(shuffles + 1, 'epoch')}"
        if sums := self._compared["sum"]:
            yield f"the padding in {counted(sums, 'evaluation')}"
        if count := len(self._sharded_evaluations(history)):
            yield f"that the scores of {counted(count, 'sharded evaluation loop')} are combined"


def _series(loop: DataLoop) -> Series:
    return loop.site, loop.read.size if isinstance(loop.read, IndicesRead) else 0


def _in_order(by_key: "dict[Series, Loops] | dict[tuple[Hashable, Series], Loops]") -> list[Loops]:
    """As the lowest rank ran them, which doesn't depend on the order of arrival."""
    return sorted(by_key.values(), key=lambda loops: (min(loops), loops[min(loops)].times))
