"""Every rank's tensor before and after a collective."""

from collections.abc import Iterator
from itertools import count, repeat

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes

from ddplab.launcher.run import Run
from ddplab.plots.style import arrow, box, canvas, rank_colour, styled
from ddplab.trace.events import Call

_CELL, _ROW, _LABEL, _CROSSING = 0.48, 0.55, 0.75, 1.4
_GAP = 0.12  # between the tensors of a list


@styled
def draw_collective(run: Run) -> None:
    """Draw a run in which each rank made one collective and returned `(before, after)`.

    Each is a 1-D tensor, a list of them, or None. The arrows come from the run's trace.
    A piece that was copied keeps the colour of the rank that it came from.
    """
    call = run.trace[0][0]
    before, after = ([_pieces(pair[side]) for pair in run.results] for side in (0, 1))
    middle = _LABEL + max(map(_width, before))
    right = middle + _CROSSING
    title = call.op + (f", {call.reduction}" if call.reduction else "")
    if call.peer is not None:
        title += f" {'from' if call.op in ('broadcast', 'scatter') else 'to'} rank {call.peer}"
    # The gaps between pieces come out of the right margin, for as long as it lasts.
    cells = max(sum(map(len, pieces)) for pieces in after)
    width = right + max(cells * _CELL + 0.3, max(map(_width, after)) + 0.02)
    axes = canvas(width, 0.4 + run.world_size * _ROW, title)
    axes.text(_LABEL, 0.25, "before", size=10)
    axes.text(right, 0.25, "after", size=10)

    ranks = range(run.world_size)
    tops = [0.4 + rank * _ROW for rank in ranks]
    for rank, top in enumerate(tops):
        axes.text(0.08, top + 0.2, f"rank {rank}", va="center", size=10)
        _draw_row(axes, _LABEL, top, before[rank], repeat(rank))
        _draw_row(axes, right, top, after[rank], _origins(call, rank))
        if not after[rank]:
            axes.text(right, top + 0.2, "nothing", va="center", size=10)

    sources = [call.peer or 0] if call.op in ("broadcast", "scatter") else ranks
    targets = [call.peer or 0] if call.op in ("gather", "reduce") else ranks
    for source in sources:
        for target in targets:
            start, end = (middle, tops[source] + 0.2), (right - 0.04, tops[target] + 0.2)
            arrow(axes, start, end, rank_colour(source))
    plt.show()


def _origins(call: Call, rank: int) -> Iterator[int]:
    """The rank to colour each of `rank`'s pieces for. A reduction has no single origin."""
    if "gather" in call.op:
        return count()
    return repeat((call.peer or 0) if call.op in ("broadcast", "scatter") else rank)


def _draw_row(
    axes: Axes, left: float, top: float, pieces: list[list[str]], origins: Iterator[int]
) -> None:
    for piece, origin in zip(pieces, origins, strict=False):
        for cell in piece:
            box(axes, left, top, _CELL - 0.04, 0.4, cell, rank_colour(origin))
            left += _CELL
        left += _GAP


def _width(pieces: list[list[str]]) -> float:
    return sum(map(len, pieces)) * _CELL + max(len(pieces) - 1, 0) * _GAP


def _pieces(value: torch.Tensor | list[torch.Tensor] | None) -> list[list[str]]:
    tensors = [] if value is None else value if isinstance(value, list) else [value]
    return [[f"{number:g}" for number in tensor.flatten().tolist()] for tensor in tensors]
