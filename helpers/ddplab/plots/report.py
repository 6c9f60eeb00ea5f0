"""A training job's report: its log beside one process's, and the steps that each start covered."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ddplab.plots.style import ACCENT, ALERT, INK, styled, tint

Log = Sequence[Mapping[str, float]]

_PANELS = {"train_loss": "Training loss", "test_loss": "Test loss", "accuracy": "Test accuracy"}


@styled
def draw_report(alone: Log, job: Log = (), starts: Sequence[tuple[int, int]] = ()) -> None:
    """Draw the job's log over that of one process `alone` and, below, its `starts`.

    `starts` has the job's step count when each start began and ended. All but the last died.
    """
    rows = [list(_PANELS), *[["starts"] * len(_PANELS)] * bool(starts)]
    heights = [2.7, 0.7 + 0.4 * len(starts)][: len(rows)]
    _, panels = plt.subplot_mosaic(
        rows,  # type: ignore[arg-type]
        figsize=(8, sum(heights)),
        height_ratios=heights,
    )
    for name, title in _PANELS.items():
        axes = panels[name]
        axes.plot(*_curve(alone, name), color=INK, lw=1.6, label="one process")
        if job:
            epochs, values = _curve(job, name)
            axes.plot(epochs, values, "o", ms=8, mfc="none", mec=ACCENT, mew=1.5, label="your job")
        axes.set_title(title)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    panels["accuracy"].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels["accuracy"].yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    panels["train_loss"].legend()
    if starts:
        _draw_starts(panels["starts"], starts, len(alone))
    plt.show()


def _curve(log: Log, name: str) -> tuple[list[float], list[float]]:
    return [entry["epoch"] for entry in log], [entry[name] for entry in log]


def _draw_starts(axes: Axes, starts: Sequence[tuple[int, int]], epochs: int) -> None:
    total = starts[-1][1]
    for row, (first, last) in enumerate(starts):
        axes.barh(row, last - first, 0.6, first, color=tint(ACCENT, 0.6), edgecolor=ACCENT)
        if row + 1 < len(starts):
            again = starts[row + 1][0]
            axes.barh(row, last - again, 0.6, again, color=tint(ALERT), ec=ALERT, hatch="//")
            words = f"  killed after step {last}; steps lost: {last - again}"
            axes.text(last, row, words, va="center", size=10, color=ALERT)
        if row:
            axes.text(first, row, f"resumed after step {first}  ", ha="right", va="center", size=10)
    axes.set_yticks(range(len(starts)), [f"start {row + 1}" for row in range(len(starts))])
    axes.set_xticks([total * epoch // epochs for epoch in range(epochs + 1)])
    axes.set(xlim=(0, total), ylim=(len(starts) - 0.5, -0.5))
    axes.set_xlabel("step (a tick at the end of each epoch)")
    axes.spines["left"].set_visible(False)
    axes.tick_params(left=False)
