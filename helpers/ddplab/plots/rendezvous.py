"""How two torchrun agents find each other, and then their ranks."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from ddplab.plots.style import BAND, FAINT, PAPER, arrow, box, canvas, rank_colour, styled

_WIDTH, _BOX = 7.0, 1.7
_ASH, _STORE, _BIRCH = 1.05, 3.5, 5.95  # the middles of the columns


@styled
def draw_rendezvous() -> None:
    """Draw the start of a job on the nodes `ash` and `birch`, with time running down the page."""
    axes = canvas(_WIDTH, 5.3, "Two meetings start a job (time runs down)")
    for top, height, name in (
        (0.05, 3.35, "1. The agents meet: torchrun's rendezvous"),
        (3.85, 1.4, "2. The ranks meet"),
    ):
        box(axes, 0.05, top, _WIDTH - 0.1, height, colour="none", fill=BAND)
        axes.text(_STORE, top + 0.27, name, ha="center", weight="bold")

    for x, name, end in (
        (_ASH, "agent on ash", 3.0),
        (_STORE, "store at ash:29400", 2.3),
        (_BIRCH, "agent on birch", 3.0),
    ):
        axes.plot([x, x], [0.9, end], color=FAINT, lw=1, ls=":", zorder=0.5)
        _centred(axes, x, 0.7, name)
    for x, y, signed_in in ((_ASH, 1.35, "1 of 2 agents"), (_BIRCH, 1.95, "2 of 2 agents")):
        _centred(axes, _STORE, y, signed_in, PAPER)
        edge = _STORE + (_BOX / 2 if x > _STORE else -_BOX / 2)
        _message(axes, x, edge, y, "signs in")
    axes.text(_ASH + 0.1, 1.9, "waits", va="center", style="italic")
    _centred(axes, _STORE, 2.5, "ash: 2, birch: 2", PAPER)

    for node, (x, side) in enumerate(((_ASH, -1), (_BIRCH, 1))):
        _message(axes, _STORE + side * _BOX / 2, x, 2.5, "gets the list")
        ranks = (2 * node, 2 * node + 1)
        _centred(axes, x, 3.05, f"starts ranks {ranks[0]} and {ranks[1]}")
        for rank, middle in zip(ranks, (x - 0.45, x + 0.45), strict=True):
            colour = rank_colour(rank)
            arrow(axes, (middle, 3.25), (middle, 4.0))
            box(axes, middle - 0.4, 4.0, 0.8, 0.4, f"rank {rank}", colour)
            arrow(axes, (middle, 4.4), (middle, 4.75), colour)
    waiting = "init_process_group waits for all 4 ranks"
    box(axes, 0.2, 4.75, _WIDTH - 0.4, 0.4, waiting, fill=PAPER)
    plt.show()


def _centred(axes: Axes, x: float, y: float, text: str, fill: str | None = None) -> None:
    box(axes, x - _BOX / 2, y - 0.2, _BOX, 0.4, text, fill=fill)


def _message(axes: Axes, start: float, end: float, y: float, text: str) -> None:
    arrow(axes, (start, y), (end, y))
    axes.text((start + end) / 2, y - 0.08, text, ha="center")
