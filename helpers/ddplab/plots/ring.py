"""A ring all-reduce, round by round: whose numbers each rank's chunks hold."""

from string import ascii_lowercase

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from ddplab.plots.style import ACCENT, PAPER, box, canvas, rank_colour, styled, tint

_CELL, _ROW, _LABEL, _GAP, _HEAD = 0.5, 0.38, 0.65, 0.14, 0.55

Holdings = list[list[frozenset[int]]]  # by rank and chunk: the ranks whose numbers are summed there


def ring_rounds(world_size: int) -> list[Holdings]:
    """What every rank's chunks hold before the first round, and after each."""
    ranks = range(world_size)
    rounds = [[[frozenset({rank}) for _ in ranks] for rank in ranks]]
    for turn in range(2 * (world_size - 1)):
        after = [list(row) for row in rounds[-1]]
        for sender in ranks:
            chunk = (sender - turn) % world_size
            after[(sender + 1) % world_size][chunk] |= rounds[-1][sender][chunk]
        rounds.append(after)
    return rounds


@styled
def draw_ring(world_size: int = 4) -> None:
    """Draw a ring all-reduce: the adding rounds above, and the copying rounds below."""
    rounds = ring_rounds(world_size)
    wide, high = world_size * _CELL + _GAP, world_size * _ROW + _HEAD + 0.15
    title = f"A ring all-reduce on {world_size} ranks"
    axes = canvas(_LABEL + world_size * wide, 2 * high, title)
    for number, holdings in enumerate(rounds):
        copying = number >= world_size
        column = number - (world_size - 1) * copying
        left, top = _LABEL + column * wide, high * copying
        name = f"after round {number}: {'copy' if copying else 'add'}" if number else "at the start"
        axes.text(left, top + 0.22, name, size=10)
        _draw_grid(axes, left, top + _HEAD, holdings, rounds[max(number - 1, 0)])
        if number in (0, world_size):
            axes.text(left - 0.08, top + _HEAD - 0.07, "chunk", ha="right")
            for rank in range(world_size):
                y = top + _HEAD + (rank + 0.4) * _ROW
                axes.text(left - 0.08, y, f"rank {rank}", ha="right", va="center", size=10)
    plt.show()


def _draw_grid(axes: Axes, left: float, top: float, now: Holdings, before: Holdings) -> None:
    """A chunk that has just arrived has its sender's colour, and a finished one a frame."""
    for rank, row in enumerate(now):
        for chunk, summed in enumerate(row):
            x, y = left + chunk * _CELL, top + rank * _ROW
            arrived = summed != before[rank][chunk]
            fill = tint(rank_colour((rank - 1) % len(now)), 0.45) if arrived else PAPER
            letters = "".join(ascii_lowercase[source] for source in sorted(summed))
            if len(summed) == len(now):
                box(axes, x - 0.03, y - 0.03, _CELL - 0.01, _ROW - 0.02, colour=ACCENT, fill=ACCENT)
            box(axes, x, y, _CELL - 0.07, _ROW - 0.08, letters, fill, fill)
            if rank == 0:
                middle = x + (_CELL - 0.07) / 2
                axes.text(middle, top - 0.07, str(chunk), ha="center")
