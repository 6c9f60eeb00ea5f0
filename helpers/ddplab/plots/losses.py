"""The loss of one process against that of several ranks, step by step."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator

from ddplab.plots.style import ACCENT, INK, rank_colour, styled


@styled
def draw_losses(alone: Sequence[float], by_rank: Sequence[Sequence[float]]) -> None:
    """Each rank's own losses on the left, and their mean on the right, both against `alone`."""
    steps = range(1, len(alone) + 1)
    figure, (own, joint) = plt.subplots(1, 2, figsize=(8, 3.4), sharey=True)
    for axes in (own, joint):
        axes.plot(steps, alone, color=INK, lw=2.6, label="one process", zorder=3)
    for rank, losses in enumerate(by_rank):
        own.plot(steps, losses, color=rank_colour(rank), lw=1, label=f"rank {rank}")
    mean = [sum(losses) / len(losses) for losses in zip(*by_rank, strict=True)]
    label = f"mean of {len(by_rank)} ranks"
    joint.plot(steps, mean, "o", mfc="none", mec=ACCENT, mew=1.5, label=label, zorder=4)

    for axes, title in ((own, "What each rank sees"), (joint, "The mean over the ranks")):
        axes.set_title(title)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.supylabel("loss", fontsize=10)
    plt.show()
