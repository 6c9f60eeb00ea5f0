"""Where each rank's copy of a two-parameter model goes during training."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
from matplotlib.lines import Line2D

from ddplab.launcher.run import Run
from ddplab.plots.style import INK, rank_colour, styled


@styled
def draw_replicas(runs: Mapping[str, Run]) -> None:
    """A panel for each titled run, whose ranks each returned a list of (slope, intercept).

    The first pair is the model as it was built, the second as training began, and the others
    follow each step.
    """
    figure, panels = plt.subplots(
        ncols=len(runs),
        figsize=(2.8 * len(runs), 3.5),
        sharex=True,
        sharey=True,
        squeeze=False,
    )
    for axes, (title, run) in zip(panels[0], runs.items(), strict=True):
        for rank, path in enumerate(run.results):
            slopes, intercepts = zip(*path, strict=True)
            colour = rank_colour(rank)
            # Each rank is thinner than the last, so that paths that coincide all stay visible.
            weight = run.world_size - rank
            axes.plot(slopes[:2], intercepts[:2], ":", color=colour)
            axes.plot(slopes[1:], intercepts[1:], color=colour, lw=2.2 * weight - 0.8)
            axes.plot(*path[0], "o", color=colour, mfc="none", mew=1.5, ms=3 + 3 * weight, zorder=3)
            axes.plot(*path[-1], "s", color=colour, ms=2 + 3.5 * weight, zorder=3)
        axes.set_title(title)
        axes.set_xlabel("slope")
        axes.margins(0.1)
    panels[0][0].set_ylabel("intercept")

    ranks = range(max(run.world_size for run in runs.values()))
    legend = [
        *(Line2D([], [], color=rank_colour(rank), lw=3, label=f"rank {rank}") for rank in ranks),
        Line2D([], [], color=INK, ls="", marker="o", mfc="none", label="as built"),
        Line2D([], [], color=INK, ls=":", label="moved by wrapping"),
        Line2D([], [], color=INK, ls="", marker="s", label="after training"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), fontsize=10)
    plt.show()
