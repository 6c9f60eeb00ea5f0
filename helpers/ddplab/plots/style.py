"""What all the pictures share. A rank has one colour throughout, and is always labelled too.

A picture has no background, and the same image must read on a white page and on a nearly black one.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

# For text and lines on the page itself: both have a contrast of 4.3 to 1 on white and on #111.
INK = "#797979"
ALERT = "#e03c34"
ACCENT = "#9460e0"  # no rank's colour, for what belongs to all the ranks together
FAINT = "#909090"  # for guide lines and edges, and too pale for text
BAND = "#79797918"  # translucent, so INK reads on it as on the page
PAPER = "#e9e9e9"  # an opaque fill, like a tint
DARK = "#222222"  # only on an opaque fill

# Okabe and Ito's palette, which stays distinct under colour blindness.
_RANK_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933")

_STYLE = Path(__file__).with_name("course.mplstyle")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def styled(draw: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A decorator that draws in the course's style, and leaves the caller's settings alone."""

    @functools.wraps(draw)
    def in_style(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        # The first figure starts the backend, whose own settings must outlast the style.
        plt.close(plt.figure())
        with plt.style.context(_STYLE):
            return draw(*args, **kwargs)

    return in_style


def remove_background(figure: Figure) -> None:
    """Leave the figure's background undrawn. The style has pyplot call this for each new figure.

    A transparent face colour would not do: matplotlib-inline then sends `needs_background`, and
    JupyterLab paints a background of its own.
    """
    figure.set_frameon(False)


def rank_colour(rank: int) -> str:
    return _RANK_COLOURS[rank % len(_RANK_COLOURS)]


def tint(colour: str, strength: float = 0.3) -> str:
    """`colour` made pale enough to write on."""
    red, green, blue = (1 - strength * (1 - channel) for channel in to_rgb(colour))
    return to_hex((red, green, blue))


def canvas(width: float, height: float, title: str) -> Axes:
    """A blank sheet for a diagram, measured in inches from its top left corner."""
    figure = plt.figure(figsize=(width, height + 0.4))
    figure.set_layout_engine("none")  # the style's layout is for grids of axes
    axes = figure.add_axes((0, 0, 1, height / (height + 0.4)))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    axes.set_title(title)
    return axes


def box(
    axes: Axes,
    x: float,
    y: float,
    width: float,
    height: float,
    text: str = "",
    colour: str = FAINT,
    fill: str | None = None,
) -> None:
    """A rounded box with its top left corner at (x, y), and `text` in the middle."""
    shape = "round,pad=0,rounding_size=0.05"
    face = fill or tint(colour)
    axes.add_patch(FancyBboxPatch((x, y), width, height, boxstyle=shape, fc=face, ec=colour))
    axes.text(x + width / 2, y + height / 2, text, ha="center", va="center", size=10, color=DARK)


def arrow(
    axes: Axes, start: tuple[float, float], end: tuple[float, float], colour: str = FAINT
) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "lw": 1.4, "shrinkA": 1, "shrinkB": 1}
    axes.annotate("", end, start, arrowprops=style)
