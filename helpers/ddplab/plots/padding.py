"""How far an evaluation through `DistributedSampler` is from one process's, by world size."""

from collections.abc import Mapping

import matplotlib.pyplot as plt

from ddplab.plots.style import ALERT, FAINT, styled


@styled
def draw_padding_error(scores: Mapping[int, Mapping[int, tuple[int, int]]]) -> None:
    """A panel for each dataset size. `scores[size][world_size]` is `(hits, reads)`.

    World size 1 has no padding, so it must be there: it is the truth.
    """
    _, panels = plt.subplots(
        1,
        len(scores),
        figsize=(4 * len(scores), 3.5),
        sharey=True,
        squeeze=False,
    )
    for axes, (size, by_world_size) in zip(panels[0], scores.items(), strict=True):
        accuracy = {ranks: 100 * hits / reads for ranks, (hits, reads) in by_world_size.items()}
        errors = [value - accuracy[1] for value in accuracy.values()]
        bars = axes.bar(list(accuracy), errors, color=ALERT, width=0.6)
        labels = [f"{error:+.2f}" if error else "exact" for error in errors]
        axes.bar_label(bars, labels, padding=2, fontsize=9)
        axes.axhline(0, color=FAINT, lw=1)
        ticks = [f"{ranks}\n({reads - size})" for ranks, (_, reads) in by_world_size.items()]
        axes.set_xticks(list(accuracy), ticks)
        axes.set_xlabel("world size (repeated samples)")
        axes.set_title(f"{size} samples, true accuracy {accuracy[1]:.2f}%")
        axes.margins(y=0.15)
    panels[0, 0].set_ylabel("error, in percentage points")
    plt.show()
