"""What two ranks hold of one layer, as FSDP takes it through a training step."""

from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from ddplab.plots.style import BAND, arrow, box, canvas, rank_colour, styled

_RANKS = range(2)
_CELL, _HEIGHT, _ROW, _LABEL, _HEAD = 0.6, 0.36, 0.86, 1.4, 0.6
_PART = len(_RANKS) * _CELL + 0.1  # a rank's weights, or its gradients
_COLUMN = 2 * _PART + 0.25


class _Stage(NamedTuple):
    reached_by: str
    name: str
    weights: str  # "shard" or "whole"
    gradients: str  # "none" too


_STAGES = (
    _Stage("", "before the step", "shard", "none"),
    _Stage("all-gather the weights", "forward runs", "whole", "none"),
    _Stage("free the gathered weights", "other layers run", "shard", "none"),
    _Stage("all-gather the weights again", "backward runs", "whole", "whole"),
    _Stage("free them, and reduce-scatter the gradients", "optimizer steps", "shard", "shard"),
)


@styled
def draw_fsdp_step() -> None:
    """Draw a row for each stage. A shard of the weights has its owner's colour."""
    height = _HEAD + (len(_STAGES) - 1) * _ROW + _HEIGHT + 0.1
    axes = canvas(_LABEL + len(_RANKS) * _COLUMN - 0.25, height, "One layer's step under FSDP")
    for rank in _RANKS:
        left = _LABEL + rank * _COLUMN
        axes.text(left + _PART - 0.07, 0.22, f"rank {rank}", ha="center", weight="bold")
        for x, part in ((left, "weights"), (left + _PART, "gradients")):
            axes.text(x + _CELL - 0.02, _HEAD - 0.1, part, ha="center")

    for row, stage in enumerate(_STAGES):
        top = _HEAD + row * _ROW
        axes.text(_LABEL - 0.12, top + _HEIGHT / 2, stage.name, ha="right", va="center")
        if stage.reached_by:
            x, gap = _LABEL + 0.28, _ROW - _HEIGHT
            arrow(axes, (x, top - gap + 0.05), (x, top - 0.05))
            axes.text(x + 0.15, top - gap / 2, stage.reached_by, va="center", weight="bold")
        for rank in _RANKS:
            _draw_holdings(axes, _LABEL + rank * _COLUMN, top, rank, stage)
    plt.show()


def _draw_holdings(axes: Axes, left: float, top: float, rank: int, stage: _Stage) -> None:
    for owner in _RANKS:
        gradient = f"g{owner}" if stage.gradients == "whole" else "mean"
        for x, held, text, colour in (
            (left, stage.weights, f"w{owner}", rank_colour(owner)),
            (left + _PART, stage.gradients, gradient, rank_colour(rank)),
        ):
            place = x + owner * _CELL, top, _CELL - 0.04, _HEIGHT
            if held == "whole" or (held == "shard" and owner == rank):
                box(axes, *place, text, colour)
            else:
                box(axes, *place, colour="none", fill=BAND)
