"""A run's timeline as plain data, and as HTML that timeline.js lets a reader zoom and explore."""

import html
import json
from pathlib import Path
from typing import Any, Protocol

from ddplab.analysis.diagnosis import Diagnosis, name_call
from ddplab.link import Link
from ddplab.trace.events import Call
from ddplab.trace.observations import Span

# A bar takes about 25 bytes of the saved notebook, and a browser draws this many without a pause.
MOST_BARS = 20_000


class RecordedRun(Protocol):
    """What a timeline needs of a `Run`."""

    @property
    def trace(self) -> list[list[Call]]: ...
    @property
    def spans(self) -> list[list[Span]]: ...
    @property
    def diagnosis(self) -> Diagnosis | None: ...
    @property
    def link(self) -> Link | None: ...


def time_range(run: RecordedRun) -> tuple[float, float]:
    """The time of the first event in seconds, and the milliseconds from then to the last."""
    times = [time for spans in run.spans for span in spans for time in span[1:] if time]
    times += [
        time for calls in run.trace for call in calls for time in (call.start, call.end) if time
    ]
    zero = min(times, default=0)
    return zero, max(1000 * (max(times, default=0) - zero), 0.1)


def fault_of(run: RecordedRun, rank: int) -> tuple[str, Call | None]:
    """What the diagnosis says that a rank was doing, and the call that it never left, if any."""
    fault = run.diagnosis
    row = next((row for row in fault.evidence if rank in row.ranks), None) if fault else None
    if not fault or not row:
        return "", None
    named = {call.index for call in row.calls if call.rank == rank}
    held = (call for call in run.trace[rank] if call.index in named and call.end is None)
    doing = f"raised {fault.raised[rank].type}" if rank in fault.raised else row.doing
    return doing + (f"\n{row.site}" if row.site else ""), next(held, None)


def timeline_html(
    run: RecordedRun, start: float | None = None, end: float | None = None, fallback: str = ""
) -> str:
    """The timeline, or just the HTML `fallback` if it is too long or where scripts don't run."""
    if sum(map(len, run.trace)) + sum(map(len, run.spans)) > MOST_BARS:
        return fallback
    data = html.escape(
        json.dumps(_data(run) | {"view": [start, end]}, separators=(",", ":")), False
    )
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    quoted = data.replace("'", "&#39;")  # and not every double quote, of which JSON has many
    element = f"<ddplab-timeline data-run='{quoted}'>{fallback}</ddplab-timeline>"
    return f"{element}<script>{script}</script>"


def _data(run: RecordedRun) -> dict[str, Any]:
    """A bar is its start, its end or None, and the index of its kind and words in `labels`."""
    zero, last = time_range(run)
    labels: dict[tuple[str, ...], int] = {}

    def bar(event: Span | Call, *label: str) -> list[float | None]:
        times = (time and round(1000 * (time - zero), 3) for time in (event.start, event.end))
        return [*times, labels.setdefault(label, len(labels))]

    lanes = []
    for rank, (spans, calls) in enumerate(zip(run.spans, run.trace, strict=True)):
        fault, held = fault_of(run, rank)
        bars = [bar(span, span.phase, span.phase) for span in spans]
        bars += [bar(c, "stuck" if c is held else "communication", *_about(c)) for c in calls]
        lanes.append({"bars": bars, "fault": fault})
    note = run.link and f"On {run.link}"
    return {"lanes": lanes, "labels": list(labels), "last": last, "note": note}


def _about(call: Call) -> list[str]:
    origin = f" ({call.origin})" if call.origin else ""
    line = [f"{call.site}  {call.site.text}"] if call.site else []
    return [name_call(call) + origin, f"{call.bytes:,} bytes", *line]
