"""Measured times against a model of them. Dots are measurements, and lines are the model."""

import math
from collections.abc import Callable, Mapping, Sequence

import matplotlib.pyplot as plt
import numpy
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from ddplab.plots.style import FAINT, INK, styled

_LOOKS = (("#0072b2", "o", "-"), ("#d55e00", "s", "--"), ("#009e73", "^", "-."), (INK, "D", ":"))


@styled
def draw_scaling(throughputs: Mapping[str, Mapping[int, float]], title: str = "Scaling") -> None:
    """Each kind of scaling's samples a second by world size, against the best that is possible."""
    _, axes = plt.subplots(figsize=(7.5, 3.6))
    first = next(iter(throughputs.values()))
    sizes, fewest = sorted(first), min(first)
    best = [first[fewest] * ranks / fewest for ranks in sizes]
    axes.plot(sizes, best, ":", color=FAINT, label="the best possible")
    for (kind, rates), (colour, marker, line) in zip(throughputs.items(), _LOOKS, strict=False):
        axes.plot(list(rates), list(rates.values()), marker + line, color=colour, label=kind)
    axes.set(xticks=sizes, ylim=(0, None))
    _finish(axes, title, "ranks", "samples a second")
    _legend_beside(axes)
    plt.show()


@styled
def draw_curves(
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]], title: str, x: str, y: str
) -> None:
    """Up to four named curves, each given as its x values and its y values."""
    _, axes = plt.subplots(figsize=(8, 3.6))
    for (name, points), (colour, _, line) in zip(curves.items(), _LOOKS, strict=False):
        axes.plot(*points, line, color=colour, label=name)
    _finish(axes, title, x, y)
    _legend_beside(axes)
    plt.show()


@styled
def draw_link(
    sizes: Sequence[int],
    measured: Mapping[int, Sequence[float]],
    model: Callable[[float, int], float],
    fitted_on: int,
    title: str = "One all-reduce",
) -> None:
    """All-reduce times by world size, against `model(size, world_size)`, all in seconds."""
    _, axes = plt.subplots(figsize=(7.5, 3.8))
    smooth = numpy.geomspace(min(sizes), max(sizes), 100)
    for (ranks, seconds), (colour, marker, line) in zip(measured.items(), _LOOKS, strict=False):
        kind = "fitted" if ranks == fitted_on else "predicted"
        axes.plot(sizes, _ms(seconds), marker, color=colour, label=f"{ranks} ranks, measured")
        modelled = _ms([model(size, ranks) for size in smooth])
        axes.plot(smooth, modelled, line, color=colour, label=f"{ranks} ranks, {kind}")
    _logarithmic_x(axes, "B")
    _logarithmic_y(axes)
    _finish(axes, title, "size of the tensor", "milliseconds")
    _legend_beside(axes)
    plt.show()


@styled
def draw_steps(
    measured: Mapping[int, float],
    predicted: Mapping[int, float],
    alone: float,
    title: str = "One training step",
) -> None:
    """Seconds a step by the number of buckets, above the seconds of its computation `alone`."""
    _, axes = plt.subplots(figsize=(7.5, 3.8))
    counts = sorted(measured)
    places, colour = range(len(counts)), _LOOKS[0][0]
    axes.plot(places, _ms([measured[n] for n in counts]), "o", color=colour, label="measured")
    axes.plot(places, _ms([predicted[n] for n in counts]), "-", color=colour, label="predicted")
    axes.axhline(1000 * alone, color=FAINT, ls=":", label="computation alone")
    axes.set_xticks(places, map(str, counts))
    axes.set_ylim(0, 1150 * max(*measured.values(), *predicted.values(), alone))
    _finish(axes, title, "buckets", "milliseconds")
    _legend_beside(axes)
    plt.show()


@styled
def draw_forecast(
    bandwidths: Sequence[float],
    predicted: Mapping[str, Sequence[float]],
    own: float = math.inf,
    measured: Mapping[str, Mapping[float, float]] | None = None,
) -> None:
    """Each design's predicted seconds, and its gain on the first. `own` bandwidth is marked.

    `measured` has each design's seconds on emulated links, by their bandwidth.
    """
    figure, (times, gains) = plt.subplots(1, 2, figsize=(8, 4.4))
    baseline_name, baseline = next(iter(predicted.items()))
    for (name, seconds), (colour, marker, line) in zip(predicted.items(), _LOOKS, strict=False):
        times.plot(bandwidths, _ms(seconds), line, color=colour, label=name)
        gains.plot(bandwidths, numpy.divide(baseline, seconds), line, color=colour)
        if measured:
            tried, taken = list(measured[name]), list(measured[name].values())
            times.plot(tried, _ms(taken), marker, color=colour)
            gained = [measured[baseline_name][bandwidth] for bandwidth in tried]
            gains.plot(tried, numpy.divide(gained, taken), marker, color=colour)
    for axes in (times, gains):
        _logarithmic_x(axes, "B/s")
        if math.isfinite(own):
            axes.axvline(own, color=FAINT, lw=1, label="your link" if axes is times else None)
    _logarithmic_y(times)
    _finish(times, "Time of a step", "bandwidth", "milliseconds")
    _finish(gains, f"Speed-up over {baseline_name}", "bandwidth", "times as fast")
    # Below the panel, since "your link" can fall anywhere inside it.
    times.legend(loc="upper left", bbox_to_anchor=(0, -0.27), ncols=2, borderaxespad=0)
    tested = "Lines are predicted, and dots measured on emulated links"
    figure.suptitle(tested if measured else "A prediction, not a measurement")
    plt.show()


def _ms(seconds: Sequence[float]) -> list[float]:
    return [1000 * value for value in seconds]


def _logarithmic_x(axes: Axes, unit: str) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(EngFormatter(unit, sep="\n"))  # on one line they collide


def _logarithmic_y(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _finish(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title)
    axes.set(xlabel=x, ylabel=y)
    axes.tick_params(labelsize=9)


def _legend_beside(axes: Axes) -> None:
    # Inside the axes, the legend's dots would pass for measurements.
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
