"""What the ranks share besides their gradients: a sum, keys, weights and the decision to stop."""

import matplotlib.pyplot as plt

from ddplab.plots.style import (
    ACCENT,
    ALERT,
    BAND,
    FAINT,
    PAPER,
    arrow,
    box,
    canvas,
    rank_colour,
    styled,
)


@styled
def draw_shared_sum() -> None:
    """Two ranks' values go into both ranks' losses, and gradients come back the same ways."""
    axes = canvas(8.6, 2.1, "A value that went to both ranks gets a gradient from both")
    rows = (0.55, 1.45)
    for left, name in ((0.8, "forward"), (4.9, "backward")):
        axes.text(left + 1.75, 0.3, name, ha="center", weight="bold")
        for rank, y in enumerate(rows):
            texts = (
                ("x", "total", "loss") if name == "forward" else ("1 + 10", f"{10**rank}", "loss")
            )
            for x, text in zip((0, 1.6, 2.8), texts, strict=True):
                box(axes, left + x, y, 0.7, 0.45, text, rank_colour(rank))
            paths = [((left + 0.7, y + 0.22), (left + 1.6, other + 0.22)) for other in rows]
            paths.append(((left + 2.3, y + 0.22), (left + 2.8, y + 0.22)))
            for start, end in paths:
                arrow(axes, *((start, end) if name == "forward" else (end, start)))
            axes.text(left + 2.55, y + 0.1, f"\N{MULTIPLICATION SIGN}{10**rank}", ha="center")
    for rank, y in enumerate(rows):
        axes.text(0.05, y + 0.22, f"rank {rank}", va="center")
    plt.show()


@styled
def draw_similarities() -> None:
    """The scores of six queries for six keys, and which of them each of three ranks computes."""
    axes = canvas(8.0, 2.75, "The scores that each rank computes. A tick marks a right pair")
    cell = 0.34
    for left, name in ((1.6, "its own keys"), (5.2, "the gathered keys")):
        axes.text(left + 3 * cell, 0.35, name, ha="center", weight="bold")
        for query in range(6):
            for key in range(6):
                seen = key // 2 == query // 2 or name != "its own keys"
                look = (rank_colour(query // 2), None) if seen else ("none", BAND)
                text = "\N{CHECK MARK}" * (key == query)
                box(axes, left + key * cell, 0.5 + query * cell, 0.3, 0.3, text, *look)
    for rank in range(3):
        axes.text(1.5, 0.82 + 2 * rank * cell, f"rank {rank}'s queries", ha="right", va="center")
    arrow(axes, (3.85, 1.5), (5.0, 1.5))
    axes.text(4.42, 1.35, "all-gather", ha="center")
    plt.show()


@styled
def draw_local_sgd() -> None:
    """Steps and all-reduces along the time axis, under DDP and with a period of three."""
    axes = canvas(8.6, 2.5, "Six steps on a slow link")
    for top, name, period in (
        (0.35, "DDP averages gradients", 1),
        (1.65, "Local SGD averages weights", 3),
    ):
        axes.text(0.05, top - 0.1, name, weight="bold")
        x = 0.7
        for step in range(1, 7):
            for rank in range(2):
                box(axes, x, top + 0.38 * rank, 0.3, 0.34, f"{step}", rank_colour(rank))
            x += 0.34
            if step % period == 0:
                box(axes, x, top, 0.92, 0.72, "all-reduce", ACCENT)
                x += 0.96
        for rank in range(2):
            axes.text(0.05, top + 0.38 * rank + 0.17, f"rank {rank}", va="center")
    plt.show()


@styled
def draw_stopping() -> None:
    """One rank gets SIGTERM during a step, and both learn of it when that step is over."""
    axes = canvas(8.4, 1.75, "The ranks decide between steps")
    for rank in range(2):
        y = 0.2 + 0.5 * rank
        axes.text(0.05, y + 0.2, f"rank {rank}", va="center")
        for step, x in ((1, 0.7), (2, 3.75)):
            box(axes, x, y, 1.5, 0.4, f"step {step}", rank_colour(rank))
        box(axes, 6.8, y, 1.5, 0.4, "checkpoint", FAINT, PAPER)
    for x, answer in ((2.3, "no"), (5.35, "yes")):
        box(axes, x, 0.2, 1.35, 0.9, f"any notes?\n{answer}", ACCENT)
    arrow(axes, (4.5, 1.45), (4.5, 1.1), ALERT)
    axes.text(4.5, 1.63, "SIGTERM: the handler makes a note", ha="center", color=ALERT)
    plt.show()
