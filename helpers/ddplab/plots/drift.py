"""How far apart the replicas are, step by step."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator

from ddplab.plots.style import ALERT, INK, styled


@styled
def draw_drift(gaps: Mapping[str, Sequence[float]]) -> None:
    """A panel for each titled run: the largest gap between replicas, after 0, 1, 2, ... steps."""
    _, panels = plt.subplots(
        ncols=len(gaps),
        figsize=(2.7 * len(gaps), 2.8),
        sharey=True,
        squeeze=False,
    )
    for axes, (title, values) in zip(panels[0], gaps.items(), strict=True):
        axes.plot(values, "o-", color=ALERT if any(values) else INK, ms=4)
        axes.set_title(title)
        axes.set_xlabel("steps taken")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    panels[0][0].set_ylabel("largest gap between replicas")
    plt.show()
