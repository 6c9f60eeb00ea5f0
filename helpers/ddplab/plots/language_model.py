"""The course's GPT, and how a text becomes its batches."""

import matplotlib.pyplot as plt

from ddplab.plots.style import ACCENT, BAND, FAINT, PAPER, arrow, box, canvas, rank_colour, styled


@styled
def draw_gpt() -> None:
    """The layers of `ddplab.gpt.GPT` in order, with the shapes that pass between them."""
    axes = canvas(8.6, 2.0, "The GPT")
    top, height, middle = 0.75, 0.5, 1.0
    box(axes, 2.1, 0.2, 3.9, 1.25, colour=ACCENT, fill=BAND)
    axes.text(4.05, 0.47, "a block, repeated depth times", ha="center")
    layers = [("embed", 0.9, 0.9), ("attention", 2.3, 1.6), ("mlp", 4.2, 1.6)]
    layers += [("norm", 6.3, 0.65), ("head", 7.2, 0.65)]
    end = 0.65
    for name, left, width in layers:
        in_block = name in ("attention", "mlp")
        arrow(axes, (end, middle), (left, middle))
        text = f"x + {name}(x)" if in_block else name
        box(axes, left, top, width, height, text, *((ACCENT,) if in_block else (FAINT, PAPER)))
        end = left + width
    arrow(axes, (end, middle), (end + 0.2, middle))
    axes.text(0.62, middle, "tokens", ha="right", va="center")
    axes.text(end + 0.22, middle, "scores", va="center")
    axes.text(0.05, 1.8, "[batch, context]")
    axes.text(4.05, 1.8, "x: [batch, context, width]", ha="center")
    axes.text(8.55, 1.8, "[batch, context, vocabulary]", ha="right")
    plt.show()


@styled
def draw_windows() -> None:
    """A short text, cut into windows of four inputs, and one global batch of them on two ranks."""
    text, context, cell, left = "the ranks share a text", 4, 0.32, 0.9
    readers = {3: 0, 0: 1}  # which rank reads which window
    axes = canvas(left + len(text) * cell + 0.1, 2.55, "One step on two ranks, with a context of 4")

    def row(x: float, y: float, letters: str, rank: int | None) -> None:
        for place, letter in enumerate(letters):
            look = (FAINT, PAPER) if rank is None else (rank_colour(rank), None)
            box(axes, x + place * cell, y, cell - 0.04, cell, letter, *look)

    axes.text(left - 0.12, 0.56, "the text", ha="right", va="center")
    for window, start in enumerate(range(0, len(text), context)):
        row(left + start * cell, 0.4, text[start : start + context], readers.get(window))
        if start + context < len(text):
            axes.text(left + (start + context / 2) * cell, 0.27, f"window {window}", ha="center")
    for name, y in (("inputs", 1.6), ("targets", 2.05)):
        axes.text(left - 0.12, y + cell / 2, name, ha="right", va="center")
    for window, rank in readers.items():
        start = window * context
        x, centre = left + start * cell, left + (start + context / 2) * cell
        arrow(axes, (centre, 0.78), (centre, 1.2), rank_colour(rank))
        axes.text(centre, 1.45, f"rank {rank}", ha="center", weight="bold")
        row(x, 1.6, text[start : start + context], rank)
        row(x, 2.05, text[start + 1 : start + context + 1], rank)
    plt.show()
