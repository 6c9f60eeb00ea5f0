"""A link's latency and bandwidth: fitting them to measurements, and predicting a step from them."""

import math
from dataclasses import astuple, dataclass, replace
from functools import partial
from numbers import Real

from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.words import brief, briefly, counted

_SIZES = [4**power for power in range(1, 15)]
_NOISE, _TOLERANCE = 0.1, 0.25
_MB = 1_000_000


@dataclass(frozen=True)
class Ring:
    """The lesson's model of an all-reduce."""

    world_size: int
    latency: float
    bandwidth: float

    @property
    def rounds(self) -> int:
        return 2 * (self.world_size - 1)

    def seconds(self, size: float) -> float:
        return self.rounds * (self.latency + size / self.world_size / self.bandwidth)

    def __str__(self) -> str:
        link = f"latency {self.latency:.3g} s, bandwidth {self.bandwidth:.3g} bytes/s"
        return f"{counted(self.world_size, 'rank')}, {link}"


@exercise(
    hints=[
        "Multiply out the ring's formula. It is a straight line in the size: what are its "
        "intercept and its slope?",
        "The intercept is `2 * (W - 1) * latency`, and the slope is `2 * (W - 1) / (W * "
        "bandwidth)`. Fit the line, then solve those two for the unknowns.",
        "`np.polyfit(sizes, seconds, 1, w=1 / np.array(seconds))` returns the slope first. "
        "Without `w`, the errors of the largest sizes decide the intercept.",
    ],
)
def fit_link(trial: Trial) -> None:
    # The larger ring comes first: on two ranks, several mistakes happen to cancel.
    ranks = max(trial.world_size, 2)  # one rank has no link
    sizes, noises = (2 * ranks + 2, ranks, ranks, ranks), (0, 0, _NOISE, -_NOISE)
    rings = [Ring(n, trial.randint(10, 60) * 1e-6, trial.randint(2, 9) * 1e8) for n in sizes]
    cases = list(map(partial(_measurements, trial), rings, noises))
    for ring, noise, results in zip(rings, noises, trial.call_each(cases), strict=True):
        for result in results:
            pair = result if isinstance(result, tuple | list) else ()
            if len(pair) != 2 or not all(isinstance(number, Real) for number in pair):
                seen = f"It returned {brief(result)}."
                raise Wrong("it must return a pair of floats, (latency, bandwidth).", seen)
            (_judge_noisy_fit if noise else _judge_exact_fit)(ring, *map(float, pair))


def _measurements(trial: Trial, ring: Ring, noise: float) -> tuple[list[int], list[float], int]:
    """Made-up times, whose errors alternate in sign: they cancel if all sizes weigh alike."""
    errors = [(-1) ** i * noise * trial.randint(70, 100) / 100 for i in range(len(_SIZES))]
    seconds = [ring.seconds(size) * (1 + error) for size, error in zip(_SIZES, errors, strict=True)]
    return list(_SIZES), seconds, ring.world_size


def _judge_exact_fit(ring: Ring, latency: float, bandwidth: float) -> None:
    near = partial(math.isclose, rel_tol=0.05)
    slope = ring.rounds / ring.world_size / ring.bandwidth
    seen = (
        f"The times were exact, for {ring}.",
        f"It returned latency {latency:.3g} and bandwidth {bandwidth:.3g}.",
    )
    if near(latency, ring.bandwidth):
        raise Wrong("latency and bandwidth have changed places.", *seen)
    if near(latency * ring.rounds, slope) or near(latency, slope):
        raise Wrong("the line's slope is taken for its intercept.", *seen)
    if near(latency, ring.latency * ring.rounds):
        ask = "How many rounds does the ring take?"
        raise Wrong("the latency is a whole all-reduce's, not one message's.", *seen, ask)
    expect(near(latency, ring.latency), "the latency is off, even without noise.", *seen)
    if near(bandwidth, ring.bandwidth):
        return
    if near(bandwidth, 1 / ring.bandwidth) or near(bandwidth, slope):
        raise Wrong("the bandwidth is in seconds a byte, not bytes a second.", *seen)
    if near(bandwidth, 1 / slope):
        mistake = "the bandwidth counts the tensor's bytes, not those that a rank sends."
        ask = "How much of the tensor goes over a link in one round, and in all rounds?"
        raise Wrong(mistake, *seen, ask)
    if near(bandwidth, ring.bandwidth * ring.world_size):
        ask = "How much of the tensor does a rank send in one round?"
        raise Wrong("the bandwidth takes each message for the whole tensor.", *seen, ask)
    raise Wrong("the bandwidth is off, even without noise.", *seen)


def _judge_noisy_fit(ring: Ring, latency: float, bandwidth: float) -> None:
    given = f"The times were within {_NOISE:.0%} of the truth, for {ring}."
    for name, got, true, ask in (
        ("latency", latency, ring.latency, "Which sizes reveal it, and how much say do they get?"),
        ("bandwidth", bandwidth, ring.bandwidth, "Which sizes reveal it?"),
    ):
        if not abs(got - true) <= _TOLERANCE * true:
            seen = f"It returned a {name} of {got:.3g}, more than {_TOLERANCE:.0%} off. {ask}"
            raise Wrong(f"a little noise ruins the {name}.", given, seen)


@dataclass(frozen=True)
class KnownStep:
    """A step whose critical path is known: from bucket `busy_from` on, the link never rests."""

    name: str
    buckets: list[int]
    backward: float
    rest: float
    ring: Ring
    busy_from: int

    @property
    def transfers(self) -> list[float]:
        return [self.ring.seconds(size) for size in self.buckets]

    @property
    def seconds(self) -> float:
        return self.path(self.busy_from)

    def path(self, bucket: int) -> float:
        """The step's time, were the link busy from the moment that this bucket is ready."""
        ready = self.backward * sum(self.buckets[: bucket + 1]) / sum(self.buckets)
        return self.rest + ready + sum(self.transfers[bucket:])


@exercise(
    hints=[
        "Draw two lanes on paper, one for backward and one for the link. A bucket's all-reduce "
        "has to wait for two things. Which?",
        "Go through the buckets in order, and keep two numbers: the bytes computed so far, which "
        "say when this bucket is ready, and the moment at which the link becomes free.",
        "A bucket starts at `max(ready, free)`, and the link is free again "
        "`all_reduce_seconds(...)` later. The step's time is the end of the last all-reduce, plus "
        "`rest`.",
    ],
)
def predict_step(trial: Trial) -> None:
    def known(
        name: str, sizes: list[int], ratio: float, busy_from: int, n: int, unit: int = _MB
    ) -> KnownStep:
        """On `n` ranks, where sending a byte takes `ratio` times as long as computing it."""
        buckets = [size * unit for size in sizes]
        backward, rest = trial.randint(200, 300) / 100, trial.randint(50, 150) / 100
        sent = 2 * max(n - 1, 1) / n * sum(buckets)
        ring = Ring(n, trial.randint(10, 20) / 1000 / n, sent / (ratio * backward))
        return KnownStep(name, buckets, backward, rest, ring, busy_from)

    ranks = max(trial.world_size, 2)
    steps = [
        known("one bucket", [40], 0.5, 0, ranks),
        known("a fast link", [10, 10, 10, 10], 0.2, 3, ranks),
        known("a slow link", [10, 10, 10, 10], 3, 0, ranks),
        known("buckets of different sizes", [2, 30, 4, 3, 1], 0.7, 1, ranks),
        known("buckets of different sizes", [12, 2, 20, 25, 3, 2], 0.6, 3, 2 * ranks),
        known("buckets of a few bytes", [3, 31, 5, 3, 1], 0.7, 1, ranks, unit=1),
        known("one rank", [10, 20], 1, 1, 1),
    ]
    cases = [(step.buckets, step.backward, step.rest, *astuple(step.ring)) for step in steps]
    for results in zip(*trial.call_each(cases), strict=True):
        for got in results:
            expect(isinstance(got, Real), "it must return a float.", f"It returned {brief(got)}.")
        _judge_predictions(list(zip(steps, map(float, results), strict=True)))


def _near_misses(step: KnownStep) -> dict[str, float]:
    wanted = step.seconds
    compute, link, count = step.rest + step.backward, sum(step.transfers), len(step.buckets)
    evenly = [step.backward * (i + 1) / count + sum(step.transfers[i:]) for i in range(count)]
    flipped = max(map(replace(step, buckets=step.buckets[::-1]).path, range(count)))
    return {
        "`rest` is left out.": wanted - step.rest,
        "backward is counted twice.": wanted + step.backward,
        "nothing overlaps: the link waits for the end of backward.": compute + link,
        "a bucket is sent before its gradients exist.": step.rest + max(step.backward, link),
        "buckets don't wait for the link to be free.": step.path(count - 1),
        "the link never rests, even when no bucket is ready.": step.path(0),
        "small buckets take as long to compute as large ones.": step.rest + max(evenly),
        "it reverses `buckets`, which is already in backward's order.": flipped,
    }


def _judge_predictions(predicted: list[tuple[KnownStep, float]]) -> None:
    fitting = (
        {mistake for mistake, value in _near_misses(step).items() if close(got, value)}
        for step, got in predicted
    )
    for step, got in predicted:
        if close(got, step.seconds):
            continue
        causes = set.intersection(*fitting)  # a cause must explain every case
        raise Wrong(
            causes.pop() if len(causes) == 1 else "the prediction is off.",
            f"The case is {step.name}: {step.ring}.",
            f"backward is {brief(step.backward)} s and rest is {brief(step.rest)} s. Bucket sizes "
            f"in bytes: {', '.join(f'{size:_}' for size in step.buckets)}.",
            f"Time on the link, in seconds: {briefly(step.transfers)}.",
            f"It returned {brief(got)}, and the step takes {brief(step.seconds)}.",
        )
