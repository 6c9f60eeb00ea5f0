"""How many bytes each rank holds, by method."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

from ddplab.plots.style import DARK, FAINT, INK, rank_colour, styled, tint

# Colour stands for the rank, as everywhere, so the parts of a bar differ in strength.
_STRENGTHS = (0.7, 0.44, 0.2)
_NARROWEST_LABELLED = 0.055  # of the longest bar


@styled
def draw_memory(methods: Mapping[str, Sequence[Mapping[str, int]]]) -> None:
    """A bar for each rank of each method. `methods[name][rank]` has the bytes of three parts."""
    rows = sum(len(ranks) + 1 for ranks in methods.values())
    _, axes = plt.subplots(figsize=(7.5, 1.1 + 0.25 * rows))
    longest = max(sum(parts.values()) for ranks in methods.values() for parts in ranks) / 1e6
    ticks: dict[float, str] = {}
    y = 0.0
    for name, ranks in methods.items():
        axes.text(0, y, name, va="center", size=10, weight="bold")
        for rank, parts in enumerate(ranks):
            y += 1
            ticks[y], left, colour = f"rank {rank}", 0.0, rank_colour(rank)
            for size, strength in zip(parts.values(), _STRENGTHS, strict=True):
                width = size / 1e6
                axes.barh(y, width, 0.82, left, color=tint(colour, strength), ec=colour, lw=0.8)
                if width > _NARROWEST_LABELLED * longest:
                    middle, label = left + width / 2, f"{width:.2f}"
                    axes.text(middle, y, label, ha="center", va="center", size=9, color=DARK)
                left += width
            axes.text(left + 0.01 * longest, y, f"{left:.2f} MB", va="center")
        y += 1.4
    first = next(iter(methods.values()))[0]
    keys = [plt.Rectangle((0, 0), 1, 1, fc=tint(INK, s), ec=FAINT) for s in _STRENGTHS]
    axes.legend(keys, list(first), loc="lower right", fontsize=10, title="from left to right")
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, 1.15 * longest), ylim=(y - 0.6, -0.7), xlabel="megabytes")
    axes.set_title("What each rank holds after a step")
    axes.spines["left"].set_visible(False)
    plt.show()
