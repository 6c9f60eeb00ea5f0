"""What a gradient's size means for training: its noise, and whether float16 can hold it."""

import math

import matplotlib.pyplot as plt
import numpy

from ddplab.plots.style import ACCENT, ALERT, INK, arrow, box, canvas, rank_colour, styled

# Made-up errors of four ranks' gradients, each from one sample.
_ERRORS = numpy.array([(-1.3, -2.0), (2.2, -1.3), (-1.7, 1.5), (1.6, 2.5)])


@styled
def draw_noise() -> None:
    """Four ranks' made-up gradients, with a small batch and with a large one."""
    axes = canvas(8, 2.75, "Each rank's gradient is the true one, plus noise (a sketch)")
    true = numpy.array([2.2, 0])
    for left, batch, verdict in ((0.3, 6, "averaging helps"), (4.5, 96, "averaging adds little")):
        origin = numpy.array([left, 1.15])
        ends = origin + true + _ERRORS / math.sqrt(batch)
        for rank, end in enumerate(ends):
            arrow(axes, tuple(origin), tuple(end), rank_colour(rank))
        axes.plot(*(origin + true), "*", color=INK, ms=13, label="the true gradient")
        axes.plot(*ends.mean(0), "o", color=ACCENT, label="the mean of the four ranks' arrows")
        axes.text(left + 1.5, 2.35, f"a batch of {batch} a rank: {verdict}", ha="center")
    axes.legend(handles=[*axes.lines[:2]], loc="lower center", ncols=2, borderaxespad=0)
    plt.show()


@styled
def draw_float16_range() -> None:
    """The sizes that float16 can hold, and where three loss scales put some made-up gradients."""
    axes = canvas(8, 2.75, "The sizes that float16 can hold")

    def x(size: float) -> float:
        return 1.5 + (math.log10(size) + 11) * 0.34

    smallest, largest = x(2**-24), x(65504)
    for edge, text, side in ((smallest, "becomes 0 ", "right"), (largest, " becomes inf", "left")):
        axes.plot([edge, edge], [0.1, 2.3], color=ALERT, lw=1.2)
        axes.text(edge, 0.3, text, ha=side, color=ALERT)
    for row, (name, scale) in enumerate(
        (("no scale", 1), ("scale 65,536", 2**16), ("too large", 1e9))
    ):
        left, right, top = x(1e-10 * scale), x(1e-2 * scale), 0.5 + 0.6 * row
        axes.text(1.35, top + 0.2, name, ha="right", va="center")
        box(axes, left, top, right - left, 0.4, "gradients", ACCENT)
    for power in range(-9, 7, 3):
        axes.text(x(10.0**power), 2.58, f"$10^{{{power}}}$", ha="center")
    plt.show()
