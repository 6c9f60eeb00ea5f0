"""Fitting a link: made-up measurements of a known link must lead back to it."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.words import brief, counted

_NOISE, _TOLERANCE = 0.1, 0.25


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
        return (
            f"{counted(self.world_size, 'rank')}, latency {self.latency:.3g} s, "
            f"bandwidth {self.bandwidth:.3g} bytes/s"
        )


Measurements = tuple[list[int], list[float], int]


def _fit_each(answer: Answer, cases: list[Measurements]) -> list[Any]:
    return [answer(*case) for case in cases]


def _measure(trial: Trial, ring: Ring, noise: float) -> Measurements:
    """The errors alternate in sign, so that they cancel for a fit that weighs all sizes alike."""
    sizes = [4**power for power in range(1, 15)]
    errors = [(-1) ** i * noise * trial.randint(70, 100) / 100 for i in range(len(sizes))]
    seconds = [ring.seconds(size) * (1 + error) for size, error in zip(sizes, errors, strict=True)]
    return sizes, seconds, ring.world_size


@exercise(
    hints=[
        "Multiply out the ring's formula. It is a straight line in the size: what are its "
        "intercept and its slope?",
        "The intercept is 2(W - 1) * latency, and the slope is 2(W - 1) / (W * bandwidth). Fit "
        "the line, then solve those two for the unknowns.",
        "np.polyfit(sizes, seconds, 1, w=1 / np.array(seconds)) returns the slope first. Without "
        "w, the errors of the largest sizes decide the intercept.",
    ],
)
def fit_link(trial: Trial) -> None:
    # The larger ring comes first: on two ranks, several mistakes happen to cancel.
    ranks = max(trial.world_size, 2)  # one rank has no link
    plan = [(2 * ranks + 2, 0), (ranks, 0), (ranks, _NOISE)]
    rings = [Ring(n, trial.randint(10, 60) * 1e-6, trial.randint(2, 9) * 1e8) for n, _ in plan]
    cases = [_measure(trial, ring, noise) for ring, (_, noise) in zip(rings, plan, strict=True)]
    for results in trial.run(_fit_each, cases).results:
        for ring, (_, noise), result in zip(rings, plan, results, strict=True):
            (_judge_noisy if noise else _judge_exact)(ring, *_two_numbers(result))


def _two_numbers(result: Any) -> tuple[float, float]:
    pair = result if isinstance(result, tuple | list) else ()
    if len(pair) != 2 or not all(isinstance(number, Real) for number in pair):
        raise Wrong(
            "it must return a pair of floats, (latency, bandwidth).",
            f"It returned {brief(result)}.",
        )
    return float(pair[0]), float(pair[1])


def _judge_exact(ring: Ring, latency: float, bandwidth: float) -> None:
    def near(a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=0.05)

    seen = (
        f"The times were exact, for {ring}.",
        f"It returned latency {latency:.3g} and bandwidth {bandwidth:.3g}.",
    )
    slope = ring.rounds / ring.world_size / ring.bandwidth
    if near(latency, ring.bandwidth):
        raise Wrong("latency and bandwidth have changed places.", *seen)
    if near(latency * ring.rounds, slope) or near(latency, slope):
        raise Wrong("the line's slope is taken for its intercept.", *seen)
    if near(latency, ring.latency * ring.rounds):
        raise Wrong(
            "the latency is a whole all-reduce's, not one message's.",
            *seen,
            "How many rounds does the ring take?",
        )
    if not near(latency, ring.latency):
        raise Wrong("the latency is off, even without noise.", *seen)
    if near(bandwidth, ring.bandwidth):
        return
    if near(bandwidth, 1 / ring.bandwidth) or near(bandwidth, slope):
        raise Wrong("the bandwidth is in seconds a byte, not bytes a second.", *seen)
    if near(bandwidth, 1 / slope):
        raise Wrong(
            "the bandwidth counts the tensor's bytes, not those that a rank sends.",
            *seen,
            "How much of the tensor goes over a link in one round, and in all rounds?",
        )
    if near(bandwidth, ring.bandwidth * ring.world_size):
        raise Wrong(
            "the bandwidth takes each message for the whole tensor.",
            *seen,
            "How much of the tensor does a rank send in one round?",
        )
    raise Wrong("the bandwidth is off, even without noise.", *seen)


def _judge_noisy(ring: Ring, latency: float, bandwidth: float) -> None:
    for name, got, true, advice in (
        ("latency", latency, ring.latency, "Which sizes reveal it, and how much say do they get?"),
        ("bandwidth", bandwidth, ring.bandwidth, "Which sizes reveal it?"),
    ):
        if not abs(got - true) <= _TOLERANCE * true:
            raise Wrong(
                f"a little noise ruins the {name}.",
                f"The times were within {_NOISE:.0%} of the truth, for {ring}.",
                f"It returned a {name} of {got:.3g}, more than {_TOLERANCE:.0%} off. {advice}",
            )
