"""Predicting a step, on cases that are built so that their critical path is known."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from ddpgrade.exercises.lesson10_performance.links import Ring
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import brief, briefly

_MB = 1_000_000


@dataclass(frozen=True)
class Case:
    """From bucket `busy_from` on, the link never rests."""

    name: str
    buckets: list[int]
    backward: float
    rest: float
    ring: Ring
    busy_from: int

    @property
    def transfers(self) -> list[float]:
        return [self.ring.seconds(size) for size in self.buckets]

    def ready(self, bucket: int) -> float:
        return self.backward * sum(self.buckets[: bucket + 1]) / sum(self.buckets)

    def path(self, bucket: int) -> float:
        """The step's time, were the link busy from the moment that this bucket is ready."""
        return self.rest + self.ready(bucket) + sum(self.transfers[bucket:])


def _predict_each(answer: Answer, cases: list[Case]) -> list[Any]:
    return [
        answer(list(c.buckets), c.backward, c.rest, r.world_size, r.latency, r.bandwidth)
        for c, r in ((case, case.ring) for case in cases)
    ]


def _cases(trial: Trial) -> list[Case]:
    def case(name: str, megabytes: list[int], ratio: float, busy_from: int, ranks: int) -> Case:
        """Sending a byte takes `ratio` times as long as computing it."""
        buckets = [size * _MB for size in megabytes]
        backward, rest = trial.randint(200, 300) / 100, trial.randint(50, 150) / 100
        sent = 2 * max(ranks - 1, 1) / ranks * sum(buckets)
        ring = Ring(ranks, trial.randint(10, 20) / 1000 / ranks, sent / (ratio * backward))
        return Case(name, buckets, backward, rest, ring, busy_from)

    n = max(trial.world_size, 2)
    return [
        case("one bucket", [40], 0.5, 0, n),
        case("a fast link", [10, 10, 10, 10], 0.2, 3, n),
        case("a slow link", [10, 10, 10, 10], 3, 0, n),
        case("buckets of different sizes", [2, 30, 4, 3, 1], 0.7, 1, n),
        case("buckets of different sizes", [12, 2, 20, 25, 3, 2], 0.6, 3, 2 * n),
        case("one rank", [10, 20], 1, 1, 1),
    ]


@exercise(
    hints=[
        "Draw two lanes on paper, one for backward and one for the link. A bucket's all-reduce "
        "has to wait for two things. Which?",
        "Go through the buckets in order, and keep two numbers: the bytes computed so far, which "
        "say when this bucket is ready, and the moment at which the link becomes free.",
        "A bucket starts at max(ready, free), and the link is free again all_reduce_seconds(...) "
        "later. The step is the last such moment, plus rest.",
    ],
)
def predict_step(trial: Trial) -> None:
    cases = _cases(trial)
    for results in trial.run(_predict_each, cases).results:
        for case, result in zip(cases, results, strict=True):
            if not isinstance(result, Real):
                raise Wrong("it must return a float.", f"It returned {brief(result)}.")
            _judge(case, float(result))


def _judge(case: Case, got: float) -> None:
    wanted = case.path(case.busy_from)
    if close(got, wanted):
        return
    compute, link, count = case.rest + case.backward, sum(case.transfers), len(case.buckets)
    evenly = [case.backward * (i + 1) / count + sum(case.transfers[i:]) for i in range(count)]
    flipped = replace(case, buckets=case.buckets[::-1])
    slips = {
        "`rest` is left out.": wanted - case.rest,
        "backward is counted twice.": wanted + case.backward,
        "nothing overlaps: the link waits for the end of backward.": compute + link,
        "a bucket is sent before its gradients exist.": case.rest + max(case.backward, link),
        "buckets don't wait for the link to be free.": case.path(count - 1),
        "the link never rests, even when no bucket is ready.": case.path(0),
        "small buckets take as long to compute as large ones.": case.rest + max(evenly),
        "it reverses `buckets`, which is already in backward's order.": max(
            map(flipped.path, range(count))
        ),
    }
    raise Wrong(
        next((m for m, value in slips.items() if close(got, value)), "the prediction is off."),
        f"The case is {case.name}: {case.ring}.",
        f"backward is {brief(case.backward)} s and rest is {brief(case.rest)} s. Bucket sizes in "
        f"MB: {', '.join(f'{size / _MB:.0f}' for size in case.buckets)}.",
        f"Time on the link, in seconds: {briefly(case.transfers)}.",
        f"It returned {brief(got)}, and the step takes {brief(wanted)}.",
    )
