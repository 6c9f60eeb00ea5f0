"""Runs that were stopped and resumed, against the run that went straight through."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ddplab.analysis.words import counted
from ddplab.plots.style import ACCENT, ALERT, FAINT, INK, styled, tint

Losses = Mapping[int, float]  # by step

# Not the ranks' colours: a start is all of the ranks.
_START_COLOURS = (ACCENT, "#1f9aa5", "#7d9a1e", "#b5763c")


@styled
def draw_gaps(gaps: Mapping[str, Sequence[float]], stopped: int) -> None:
    """A panel for each resumed run. Its gaps are for the steps that follow step `stopped`."""
    size = (1.6 * len(gaps), 2.8)
    figure, panels = plt.subplots(1, len(gaps), figsize=size, sharey=True, squeeze=False)
    for axes, (title, after) in zip(panels[0], gaps.items(), strict=True):
        steps, values = range(stopped + len(after) + 1), [0.0] * (stopped + 1) + list(after)
        colour = ALERT if max(after) > 1e-6 else INK
        axes.axvline(stopped, color=FAINT, lw=1, ls=":")
        axes.fill_between(steps, values, color=colour, alpha=0.2, lw=0)
        axes.plot(steps, values, color=colour, lw=1.8)
        axes.set_title(title, fontsize=10)
        _finish(axes)
    panels[0][0].set_ylabel("distance from the\nstraight run's weights")
    figure.suptitle(f"Stopped after step {stopped}, and resumed")
    plt.show()


@styled
def draw_restarts(straight: Losses, starts: Sequence[Losses]) -> None:
    """Above, the losses of both runs. Below, the steps that each start of the job took."""
    _, (curves, lanes) = plt.subplots(2, figsize=(8, 4.6), sharex=True, height_ratios=(5, 2))
    curves.plot(list(straight), list(straight.values()), color=INK, lw=1.2, label="straight run")
    for lane, losses in enumerate(starts):
        colour = _START_COLOURS[lane % len(_START_COLOURS)]
        name = f"restart {lane}" if lane else "first start"
        style = {"marker": "os^D"[lane % 4], "ms": 5, "ls": "", "mfc": "none", "mec": colour}
        curves.plot(list(losses), list(losses.values()), label=name, **style)
        first, last = min(losses), max(losses)
        lanes.barh(name, last - first + 1, 0.6, left=first - 0.5, color=colour)
        if lane + 1 < len(starts):
            again = min(starts[lane + 1])
            lost = last - again + 1
            lanes.barh(name, lost, 0.6, left=again - 0.5, fc=tint(colour), ec=colour, hatch="////")
            note = f"killed: {counted(lost, 'step')} lost"
            lanes.text(last + 1.2, lane, note, color=ALERT, size=10, va="center")
            curves.axvline(last + 0.5, color=ALERT, lw=1, ls=":")
    curves.set_title("The interrupted run against the straight run")
    curves.set_ylabel("loss")
    curves.legend()
    lanes.invert_yaxis()
    _finish(lanes)
    plt.show()


def _finish(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
