"""A run's timeline: a lane for each rank, with its computation above its communication."""

from typing import Protocol

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ddplab.analysis.diagnosis import Diagnosis
from ddplab.plots.style import ALERT, BAND, DARK, INK, styled, tint
from ddplab.trace.events import Call
from ddplab.trace.observations import Span

# They differ in lightness, hatching or row too, so that colour alone carries no meaning.
_LOOKS = {
    "forward": ("#56b4e9", ""),
    "backward": ("#0072b2", "//"),
    "step": ("#009e73", ""),
    "communication": ("#e69f00", ""),
}
# A row's top and height, within its lane.
_COMPUTE_ROW, _COMMUNICATION_ROW = (-0.36, 0.34), (0.04, 0.3)


class RecordedRun(Protocol):
    """What a timeline needs of a `Run`."""

    @property
    def trace(self) -> list[list[Call]]: ...
    @property
    def spans(self) -> list[list[Span]]: ...
    @property
    def diagnosis(self) -> Diagnosis | None: ...


@styled
def draw_timeline(run: RecordedRun, start: float | None = None, end: float | None = None) -> Figure:
    figure, axes = plt.subplots(figsize=(8, 1.5 + 0.6 * len(run.trace)))
    plt.close(figure)  # or a notebook would show it twice
    draw_lanes(axes, run)
    axes.set_xlim(start, end)
    legend = [Patch(fc=c, hatch=h, ec="white", lw=0, label=n) for n, (c, h) in _LOOKS.items()]
    if fault := run.diagnosis:
        legend.append(Patch(fc=tint(ALERT), ec=ALERT, hatch="\\\\", label="never finished"))
        headline = fault.cause.splitlines()[0]
        title = headline[:100] + " ..." * (len(headline) > 100)
        figure.suptitle(title, size=10, color=ALERT, parse_math=False)
    figure.legend(handles=legend, loc="outside lower center", ncols=5)
    return figure


def draw_lanes(axes: Axes, run: RecordedRun) -> None:
    """Draw one run into `axes`, so that several can share a figure."""
    times = [time for spans in run.spans for span in spans for time in span[1:] if time]
    times += [
        time for calls in run.trace for call in calls for time in (call.start, call.end) if time
    ]
    fault = run.diagnosis
    zero = min(times, default=0)
    last = max(1000 * (max(times, default=0) - zero), 0.1)
    right = last * (1.45 if fault else 1.01)

    def bar(begin: float, finish: float | None) -> tuple[float, float]:
        left = 1000 * (begin - zero)
        return left, max(1000 * (finish - begin) if finish else 0, right / 400)

    for rank, (spans, calls) in enumerate(zip(run.spans, run.trace, strict=True)):
        axes.axhspan(rank - 0.42, rank + 0.42, color=BAND, lw=0, zorder=0)
        bars: dict[str, list[tuple[float, float]]] = {name: [] for name in _LOOKS}
        for span in spans:
            bars[span.phase].append(bar(span.start, span.end or zero + right / 1000))
        bars["communication"] = [bar(call.start, call.end) for call in calls]
        for name, (colour, hatch) in _LOOKS.items():
            top, height = _COMMUNICATION_ROW if name == "communication" else _COMPUTE_ROW
            style = {"fc": colour, "hatch": hatch, "ec": "white", "lw": 0, "label": name}
            axes.broken_barh(bars[name], (rank + top, height), **style)  # type: ignore[arg-type]
        if fault:
            _mark_fault(axes, rank, fault, calls, zero, last, right)

    axes.set(xlim=(0, right), ylim=(len(run.trace) - 0.5, -0.5))
    axes.set_yticks(range(len(run.trace)), [f"rank {rank}" for rank in range(len(run.trace))])
    axes.set_xlabel("milliseconds")
    axes.tick_params(colors=INK, left=False)
    axes.spines["left"].set_visible(False)


def _mark_fault(
    axes: Axes,
    rank: int,
    fault: Diagnosis,
    calls: list[Call],
    zero: float,
    last: float,
    right: float,
) -> None:
    """Say at the end of a lane what the diagnosis says of that rank."""
    row = next((row for row in fault.evidence if rank in row.ranks), None)
    if row is None:
        return
    top, height = rank + _COMMUNICATION_ROW[0], _COMMUNICATION_ROW[1]
    named = {call.index for call in row.calls if call.rank == rank}
    held = next((call for call in calls if call.index in named and call.end is None), None)
    if held:
        left = 1000 * (held.start - zero)
        axes.broken_barh(
            [(left, right - left)], (top, height), fc=tint(ALERT), ec=ALERT, hatch="\\\\"
        )
    doing = f"raised {fault.raised[rank].type}" if rank in fault.raised else row.doing
    plate = {"fc": tint(ALERT, 0.12), "ec": ALERT, "boxstyle": "round,pad=0.25"}
    text = "\N{MULTIPLICATION X} " + doing + (f"\n{row.site}" if row.site else "")
    axes.text(
        last + (right - last) / 12,
        rank,
        text,
        va="center",
        size=9,
        color=DARK,
        bbox=plate,
        parse_math=False,
    )
