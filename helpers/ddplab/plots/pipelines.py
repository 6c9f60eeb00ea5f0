"""A model in stages, the order of their passes, and a mesh of ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import matplotlib.pyplot as plt

from ddplab.plots.style import (
    ACCENT,
    BAND,
    FAINT,
    arrow,
    box,
    canvas,
    rank_colour,
    styled,
    tint,
)

_LENGTHS = {"F": 1, "B": 2}


class Pass(NamedTuple):
    stage: int
    letter: str
    number: int  # of the micro-batch


def ends_of(orders: Sequence[str]) -> dict[Pass, int]:
    """When each pass ends, if it starts as soon as its stage is free and its tensor is there."""
    ends: dict[Pass, int] = {}
    done, free_at = [0] * len(orders), [0] * len(orders)
    while len(ends) < sum(map(len, orders)):
        before = len(ends)
        for stage, order in enumerate(orders):
            for letter in order[done[stage] :]:
                number = order[: done[stage]].count(letter)
                source = stage - 1 if letter == "F" else stage + 1
                needed = Pass(source, letter, number)
                if 0 <= source < len(orders) and needed not in ends:
                    break
                free_at[stage] = max(free_at[stage], ends.get(needed, 0)) + _LENGTHS[letter]
                ends[Pass(stage, letter, number)] = free_at[stage]
                done[stage] += 1
        if len(ends) == before:
            raise ValueError(f"With the orders {list(orders)}, the stages would wait for ever.")
    return ends


@styled
def draw_schedule(orders: Sequence[str], title: str) -> None:
    """Each stage's passes along the time axis. An order is a string of F and B."""
    ends = ends_of(orders)
    left, row, last = 0.75, 0.42, max(ends.values())
    unit = min(8.0 / last, 0.45)
    axes = canvas(left + last * unit + 0.05, 0.15 + row * len(orders), title)
    for stage in range(len(orders)):
        axes.text(0.05, 0.28 + row * stage, f"stage {stage}", va="center")
        box(axes, left, 0.1 + row * stage, last * unit, row - 0.06, "", "none", BAND)
    for (stage, letter, number), end in ends.items():
        colour, width = rank_colour(stage), _LENGTHS[letter] * unit
        place = left + end * unit - width, 0.1 + row * stage, width - 0.02, row - 0.06
        box(axes, *place, f"{letter}{number}", colour, tint(colour, 0.15 if letter == "F" else 0.5))
    plt.show()


@styled
def draw_stages() -> None:
    """The GPT's layers on three ranks, with what crosses each cut."""
    axes = canvas(8.6, 1.45, "A GPT of six blocks, in three stages")
    for rank, text in enumerate(
        ("embed,\nblocks 0 and 1", "blocks 2 and 3", "blocks 4 and 5,\nhead")
    ):
        left = 0.85 + 2.7 * rank
        axes.text(left + 0.75, 0.3, f"rank {rank}", ha="center", weight="bold")
        box(axes, left, 0.42, 1.5, 0.8, text, rank_colour(rank))
        if rank:
            arrow(axes, (left - 1.2, 0.68), (left, 0.68))
            arrow(axes, (left, 0.96), (left - 1.2, 0.96), ACCENT)
            axes.text(left - 0.6, 0.56, "activations", ha="center")
            axes.text(left - 0.6, 1.2, "gradients", ha="center")
    for x in (0.6, 7.75):
        arrow(axes, (x, 0.82), (x + 0.25, 0.82))
    axes.text(0.57, 0.82, "inputs", ha="right", va="center")
    axes.text(8.05, 0.82, "loss", va="center")
    plt.show()


@styled
def draw_mesh() -> None:
    """Two replicas of three stages, with the two groups of rank 4."""
    axes = canvas(7.4, 2.55, "A mesh of 2 replicas and 3 stages")
    box(axes, 0.95, 1.3, 4.3, 0.75, "", FAINT, BAND)
    box(axes, 2.45, 0.42, 1.3, 1.73, "", ACCENT, BAND)
    axes.text(5.35, 1.67, "rank 4's pipeline group", va="center")
    axes.text(3.1, 2.4, "rank 4's data group", ha="center")
    for rank in range(6):
        replica, stage = divmod(rank, 3)
        x, y = 1.1 + 1.5 * stage, 0.55 + 0.87 * replica
        box(axes, x, y, 1.0, 0.5, f"rank {rank}", rank_colour(rank))
        if stage:
            arrow(axes, (x - 0.5, y + 0.25), (x, y + 0.25))
        else:
            axes.text(0.05, y + 0.25, f"replica {replica}", va="center")
        if not replica:
            axes.text(x + 0.5, 0.3, f"stage {stage}", ha="center")
    plt.show()
