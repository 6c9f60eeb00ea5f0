"""How a layer is split over two ranks, and what the ranks then exchange."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from ddplab.plots.style import ACCENT, FAINT, PAPER, arrow, box, canvas, rank_colour, styled

_ROWS = (0.5, 1.2)  # the top of each rank's boxes
_HEIGHT = 0.55


@styled
def draw_splits() -> None:
    """A matrix product, cut by the layer's outputs and by its inputs."""
    axes = canvas(8.2, 2.9, "Two ways to split x @ weight.T. Grey is whole on both ranks")

    def matrix(x: float, y: float, cut: str) -> None:
        if not cut:
            box(axes, x, y, 1.3, 0.9, "", FAINT, PAPER)
        for rank in range(2 * bool(cut)):
            place = (
                (x + 0.66 * rank, y, 0.64, 0.9) if cut == "|" else (x, y + 0.46 * rank, 1.3, 0.44)
            )
            box(axes, *place, f"rank {rank}", rank_colour(rank))

    for x, name in ((2.15, "x"), (3.95, "weight.T"), (5.75, "result")):
        axes.text(x, 0.3, name, ha="center")
    for y, name, cuts in ((0.45, "column parallel", ("", "|")), (1.8, "row parallel", ("|", "-"))):
        axes.text(0.05, y + 0.45, name, va="center", weight="bold")
        for x, cut, sign in zip((1.5, 3.3), cuts, "@=", strict=True):
            matrix(x, y, cut)
            axes.text(x + 1.55, y + 0.45, sign, ha="center", va="center", size=14)
    matrix(5.1, 0.45, "|")
    for rank in range(2):
        box(axes, 5.1 + 1.7 * rank, 1.8, 1.3, 0.9, f"rank {rank}'s\npartial sum", rank_colour(rank))
    axes.text(6.6, 2.25, "+", ha="center", va="center", size=14)
    plt.show()


def _between_the_borders(title: str, stages: list[tuple[str, str]]) -> None:
    """Each stage has a heading, and a text in which {} stands for a rank's share."""
    axes = canvas(8.6, 2.1, title)
    middle = (_ROWS[0] + _ROWS[1] + _HEIGHT) / 2
    for x, text in ((0.05, "x"), (7.75, "output")):
        box(axes, x, middle - 0.3, 0.8, 0.6, text, FAINT, PAPER)
    for x, text in ((1.1, "way in"), (6.7, "way out")):
        box(axes, x, _ROWS[0], 0.8, _ROWS[1] - _ROWS[0] + _HEIGHT, text, ACCENT)
    for x in (0.85, 7.5):
        arrow(axes, (x, middle), (x + 0.25, middle))
    for number, (heading, _) in enumerate(stages):
        axes.text(2.8 + 1.5 * number, 0.35, heading, ha="center")
    for rank, y in enumerate(_ROWS):
        _row(axes, rank, y, [text for _, text in stages])
    axes.text(4.3, 2.0, "no communication between the two borders", ha="center")
    plt.show()


def _row(axes: Axes, rank: int, y: float, texts: list[str]) -> None:
    for number, text in enumerate(texts):
        shown = text.format(rank=rank, heads=f"{2 * rank} and {2 * rank + 1}")
        box(axes, 2.2 + 1.5 * number, y, 1.2, _HEIGHT, shown, rank_colour(rank))
    for x in (1.9, 3.4, 4.9, 6.4):
        arrow(axes, (x, y + _HEIGHT / 2), (x + 0.3, y + _HEIGHT / 2))


@styled
def draw_parallel_mlp() -> None:
    """A column parallel layer and a row parallel one, between two replicated tensors."""
    stages = [("column parallel", "rank {rank}'s\npart of up"), ("", "gelu")]
    _between_the_borders(
        "An MLP on two ranks", [*stages, ("row parallel", "rank {rank}'s\npart of down")]
    )


@styled
def draw_parallel_attention() -> None:
    """Attention with four heads, of which each rank has two."""
    stages = [("column parallel", "query, key\nand value"), ("", "heads\n{heads}")]
    title = "Attention with four heads, on two ranks"
    _between_the_borders(title, [*stages, ("row parallel", "rank {rank}'s\npart of out")])


@styled
def draw_vocabulary() -> None:
    """One position's scores on two ranks, and the three numbers that the ranks exchange."""
    axes = canvas(8.4, 2.15, "One position, whose right token is 4, in a vocabulary of 6")
    rows = [
        ("tokens 0, 1, 2", (1, 3, 2), ("3", "0.20", "0")),
        ("tokens 3, 4, 5", (5, 4, 0), ("5", "1.37", "-1")),
    ]
    headings = ("largest score", "sum of\nexp(score - 5)", "target's\nscore - 5")
    axes.text(2.6, 0.45, "scores", ha="center")
    for rank, (tokens, scores, numbers) in enumerate(rows):
        y = 0.6 + 0.5 * rank
        axes.text(0.05, y + 0.2, f"rank {rank}: {tokens}", va="center")
        for place, score in enumerate(scores):
            box(axes, 1.95 + 0.45 * place, y, 0.4, 0.4, f"{score}", rank_colour(rank))
        arrow(axes, (3.35, y + 0.2), (3.75, y + 0.2))
        for place, number in enumerate(numbers):
            box(axes, 3.8 + 1.5 * place, y, 1.35, 0.4, number, rank_colour(rank))
    axes.text(3.7, 1.85, "after an all-reduce", ha="right", va="center")
    for place, result in enumerate(("max: 5", "sum: 1.57", "sum: -1")):
        axes.text(4.47 + 1.5 * place, 0.45, headings[place], ha="center", va="baseline")
        box(axes, 3.8 + 1.5 * place, 1.65, 1.35, 0.4, result, ACCENT)
    plt.show()


@styled
def draw_all_to_all() -> None:
    """Eight tokens go to the ranks of their experts, and their results come back."""
    axes = canvas(8.4, 1.7, "A token's colour is that of its expert's rank")
    home, away = [[1, 2, 3, 4], [5, 6, 7, 8]], [[1, 5, 6], [2, 3, 4, 7, 8]]
    for left, name, rows in (
        (0.7, "tokens", home),
        (3.4, "at the experts", away),
        (6.6, "results", home),
    ):
        axes.text(left, 0.35, name)
        for rank, tokens in enumerate(rows):
            for place, token in enumerate(tokens):
                colour = rank_colour(token in away[1])
                box(axes, left + 0.42 * place, 0.55 + 0.55 * rank, 0.38, 0.4, f"{token}", colour)
    for rank in range(2):
        axes.text(0.05, 0.75 + 0.55 * rank, f"rank {rank}", va="center")
    for x in (2.45, 5.6):
        arrow(axes, (x, 1.05), (x + 0.85, 1.05), ACCENT)
        axes.text(x + 0.42, 0.9, "all-to-all", ha="center")
    plt.show()
