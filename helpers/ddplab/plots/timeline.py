"""A run's timeline: a lane for each rank, with its computation above its communication."""

import base64
import io

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ddplab.display import watched_shell
from ddplab.display.timeline import RecordedRun, fault_of, time_range, timeline_html
from ddplab.plots.style import ALERT, BAND, DARK, INK, styled, tint

# They differ in lightness, hatching or row too, so that colour alone carries no meaning.
_LOOKS = {
    "forward": ("#56b4e9", ""),
    "backward": ("#0072b2", "//"),
    "step": ("#009e73", ""),
    "communication": ("#e69f00", ""),
}
# A row's top and height, within its lane.
_COMPUTE_ROW, _COMMUNICATION_ROW = (-0.36, 0.34), (0.04, 0.3)


class Timeline(Figure):
    """A figure that JupyterLab shows as a timeline to zoom and explore, until it is edited."""

    def explore(self, run: RecordedRun, start: float | None, end: float | None) -> None:
        self._explored = (run, start, end), self._contents()

    def _contents(self) -> list[object]:
        parts = [(len(a.get_children()), a.get_xlim(), a.get_title()) for a in self.axes]
        return [len(self.get_children()), self.get_suptitle(), *parts]

    def _repr_html_(self) -> str | None:
        arguments, contents = self._explored
        if not watched_shell() or contents != self._contents():
            return None
        self.savefig(png := io.BytesIO(), format="png")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return timeline_html(*arguments, fallback=f'<img alt="The timeline" src="{source}">')


@styled
def draw_timeline(run: RecordedRun, start: float | None = None, end: float | None = None) -> Figure:
    figure = plt.figure(figsize=(8, 1.5 + 0.6 * len(run.trace)), FigureClass=Timeline)
    assert isinstance(figure, Timeline)
    axes = figure.subplots()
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
    figure.explore(run, start, end)
    return figure


def draw_lanes(axes: Axes, run: RecordedRun) -> None:
    """Draw one run into `axes`, so that several can share a figure."""
    zero, last = time_range(run)
    right = last * (1.3 if run.diagnosis else 1.01)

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
        _mark_fault(axes, run, rank, zero, right)

    axes.set(xlim=(0, right), ylim=(len(run.trace) - 0.5, -0.5))
    axes.set_yticks(range(len(run.trace)), [f"rank {rank}" for rank in range(len(run.trace))])
    axes.set_xlabel(f"milliseconds, on {run.link}" if run.link else "milliseconds")
    axes.tick_params(colors=INK, left=False)
    axes.spines["left"].set_visible(False)


def _mark_fault(axes: Axes, run: RecordedRun, rank: int, zero: float, right: float) -> None:
    """Say at the end of a lane what the diagnosis says of that rank, if anything."""
    doing, held = fault_of(run, rank)
    if not doing:
        return
    top, height = rank + _COMMUNICATION_ROW[0], _COMMUNICATION_ROW[1]
    if held:
        left = 1000 * (held.start - zero)
        axes.broken_barh(
            [(left, right - left)], (top, height), fc=tint(ALERT), ec=ALERT, hatch="\\\\"
        )
    plate = {"fc": tint(ALERT, 0.12), "ec": ALERT, "boxstyle": "round,pad=0.25"}
    text = "\N{MULTIPLICATION X} " + doing
    axes.text(
        1.02,
        rank,
        text,
        transform=axes.get_yaxis_transform(),
        va="center",
        size=9,
        color=DARK,
        bbox=plate,
        parse_math=False,
    )
