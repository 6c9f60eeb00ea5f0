"""The last training step of several runs, on one time axis."""

from collections.abc import Mapping
from dataclasses import replace

import matplotlib.pyplot as plt

from ddplab.launcher.run import Run
from ddplab.plots.style import DARK, PAPER, styled
from ddplab.plots.timeline import draw_lanes
from ddplab.trace.events import DDP_GRADIENT_SYNC, Call
from ddplab.trace.observations import Span


def last_step(run: Run) -> Run:
    """The run cut down to its last training step. Every rank must have taken two or more."""
    steps = [[span for span in spans if span.phase == "step"] for spans in run.spans]
    if min(map(len, steps)) < 2:
        raise ValueError("Every rank must take at least two optimizer steps.")
    cuts = [own[-2].end or 0.0 for own in steps]
    return replace(
        run,
        spans=[
            [s for s in own if s.start >= cut] for own, cut in zip(run.spans, cuts, strict=True)
        ],
        trace=[
            [c for c in own if c.start >= cut] for own, cut in zip(run.trace, cuts, strict=True)
        ],
    )


def _without_waiting(run: Run) -> Run:
    """End a backward pass at DDP's last all-reduce: after that, `backward()` only waits."""

    def computing(span: Span, calls: list[Call]) -> Span:
        syncs = [call.start for call in calls if call.origin == DDP_GRADIENT_SYNC]
        within = [start for start in syncs if span.start < start < (span.end or start)]
        return span._replace(end=within[-1]) if span.phase == "backward" and within else span

    ranks = zip(run.spans, run.trace, strict=True)
    return replace(run, spans=[[computing(s, calls) for s in spans] for spans, calls in ranks])


@styled
def draw_last_steps(runs: Mapping[str, Run]) -> None:
    """A panel for each run, under its name. A triangle marks where each call starts."""
    height = 0.9 + sum(0.55 + 0.45 * run.world_size for run in runs.values())
    figure, panels = plt.subplots(len(runs), squeeze=False, figsize=(8, height))
    for axes, (name, whole) in zip(panels.flat, runs.items(), strict=True):
        run = _without_waiting(last_step(whole))
        draw_lanes(axes, run)
        begun = [span.start for spans in run.spans for span in spans]
        zero = min(begun + [call.start for calls in run.trace for call in calls])
        starts = [1000 * (call.start - zero) for calls in run.trace for call in calls]
        lanes = [rank + 0.22 for rank, calls in enumerate(run.trace) for _ in calls]
        # Dark to stand out on the bars, and outlined to stand out on a dark page.
        axes.plot(starts, lanes, "^", mfc=DARK, mec=PAPER, mew=0.6, ms=6, label="a call starts")
        axes.set_title(name, loc="left", fontsize=10)

    right = max(axes.get_xlim()[1] for axes in panels.flat)
    for axes in panels.flat:
        axes.set_xlim(0, right)
        axes.label_outer()
    handles, labels = panels[0, 0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))  # every lane repeats the labels
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5)
    plt.show()
