"""Which rank gets which sample."""

from collections import Counter

import matplotlib.pyplot as plt

from ddplab.launcher.run import Run
from ddplab.plots.style import ALERT, BAND, INK, box, canvas, rank_colour, styled

_CELL, _ROW, _LABEL, _HEADING, _FOOT = 0.44, 0.34, 1.0, 0.35, 0.4


@styled
def draw_shards(run: Run, size: int, setting: str = "") -> None:
    """Draw a run in which each rank returned `{heading: indices}`, say for each epoch.

    Each heading gets a panel, with a row for each rank and a column for each of `size` samples.
    `setting` ends the title, to say which of several runs this is.
    """
    headings = list(run.results[0])
    panel = _HEADING + run.world_size * _ROW + _FOOT
    title = f"Which rank gets which of {size} samples" + (f", {setting}" if setting else "")
    axes = canvas(max(_LABEL + size * _CELL + 0.2, 4), len(headings) * panel, title)

    for number, heading in enumerate(headings):
        top = number * panel + _HEADING
        axes.text(0.08, top - 0.12, heading, size=10, weight="bold")
        shards = [Counter(map(int, result[heading])) for result in run.results]
        for rank, shard in enumerate(shards):
            y = top + rank * _ROW
            axes.text(0.08, y + 0.16, f"rank {rank}", va="center", size=10)
            for sample in range(size):
                place = _LABEL + sample * _CELL, y, _CELL - 0.05, _ROW - 0.05
                if shard[sample]:
                    box(axes, *place, str(sample), rank_colour(rank))
                else:
                    box(axes, *place, colour="none", fill=BAND)

        y = top + run.world_size * _ROW + 0.12
        axes.text(0.08, y, "times read", va="center", size=10)
        for sample in range(size):
            times = sum(shard[sample] for shard in shards)
            colour, weight = (INK, "normal") if times == 1 else (ALERT, "bold")
            x = _LABEL + sample * _CELL + (_CELL - 0.05) / 2
            axes.text(x, y, str(times), ha="center", va="center", color=colour, weight=weight)
    plt.show()
