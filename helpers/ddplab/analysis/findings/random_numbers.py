"""Ranks that draw the same random numbers while they train."""

from collections.abc import Iterator

from ddplab.analysis.diagnosis import Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Rank
from ddplab.trace.observations import RandomStates


class RandomNumberDetector(Detector):
    """Compares the generators of ranks that average their gradients."""

    reads = (RandomStates,)

    def __init__(self) -> None:
        self._reports: dict[Rank, RandomStates] = {}

    def add(self, rank: Rank, event: RandomStates) -> None:
        self._reports[rank] = event

    def findings(self, history: RunHistory) -> Iterator[Finding]:
        alike: dict[tuple[object, str, tuple[int, ...]], list[Rank]] = {}
        for rank, report in sorted(self._reports.items()):
            for name, states in report.states.items():
                alike.setdefault((report.model, name, states), []).append(rank)
        for (_, name, states), ranks in alike.items():
            if len(ranks) > 1:
                sites = {r: Evidence((r,), "backward", self._reports[r].site) for r in ranks}
                yield Finding(
                    "same-random-numbers",
                    tuple(ranks),
                    f"{name_ranks(ranks).capitalize()} draw the same random numbers: {name} "
                    f"generator moved on in each of {len(states)} steps, to the same state.",
                    merged(sites),
                    "Dropout masks and noise then repeat across the global batch. Unless that is "
                    "meant, seed with seed + rank once the data is split and the model is built.",
                    "caution",
                )
                return

    def checked(self, history: RunHistory) -> Iterator[str]:
        if len(self._reports) > 1:
            yield "that the ranks draw different random numbers, if any"
