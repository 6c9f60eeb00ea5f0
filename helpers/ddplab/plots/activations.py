"""Which activations are in memory during a step, with and without activation checkpointing."""

import matplotlib.pyplot as plt

from ddplab.plots.style import ACCENT, BAND, FAINT, PAPER, box, canvas, styled

_BLOCKS, _LABEL, _COLUMN, _INPUT, _ROW = 4, 2.5, 1.45, 0.32, 0.46
# A moment, the blocks whose input is held, and those whose inner activations are.
_MOMENTS = {
    "Plain": [("after forward", 4, (0, 1, 2, 3)), ("backward of block 2", 3, (0, 1, 2))],
    "Checkpointed": [
        ("after forward", 4, ()),
        ("backward of block 3", 4, (3,)),
        ("backward of block 2", 3, (2,)),
    ],
}


@styled
def draw_checkpointing() -> None:
    """A row for each moment. A narrow box is a block's input, and a wide one all that it saves."""
    axes = canvas(_LABEL + _BLOCKS * _COLUMN, 3.3, "The activations that are in memory")
    for block in range(_BLOCKS):
        axes.text(_LABEL + (block + 0.45) * _COLUMN, 0.25, f"block {block}", ha="center")
    top = 0.42
    for method, moments in _MOMENTS.items():
        axes.text(0.05, top - 0.12, method, weight="bold")
        for moment, inputs, inner in moments:
            axes.text(_LABEL - 0.12, top + 0.18, moment, ha="right", va="center")
            text = "kept" if method == "Plain" else "recomputed"
            for block in range(_BLOCKS):
                left = _LABEL + block * _COLUMN
                for x, width, held, look in (
                    (left, _INPUT - 0.04, block < inputs, ("in", FAINT, PAPER)),
                    (left + _INPUT, _COLUMN - _INPUT - 0.1, block in inner, (text, ACCENT, None)),
                ):
                    box(axes, x, top, width, 0.36, *(look if held else ("", "none", BAND)))
            top += _ROW
        top += 0.45
    plt.show()
