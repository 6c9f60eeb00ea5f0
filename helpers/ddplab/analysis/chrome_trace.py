"""A run's phases and calls in Chrome's trace format, which Perfetto opens."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ddplab.analysis.diagnosis import Diagnosis, name_call
from ddplab.trace.events import Call, Rank
from ddplab.trace.observations import Span

TraceEvent = dict[str, Any]


def save_chrome_trace(
    path: str | os.PathLike[str],
    trace: Sequence[Sequence[Call]],
    spans: Sequence[Sequence[Span]],
    diagnosis: Diagnosis | None = None,
    made_up: Sequence[str] = (),
) -> None:
    """Write a process for each rank. Only a .json file is replaced, so never a script."""
    if Path(path).suffix.lower() != ".json":
        raise ValueError(f"A trace needs a .json file, not {os.fspath(path)!r}.")
    events = list(trace_events(trace, spans, diagnosis, made_up))
    document = {"displayTimeUnit": "ms", "traceEvents": events}
    Path(path).write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")


def trace_events(
    trace: Sequence[Sequence[Call]],
    spans: Sequence[Sequence[Span]],
    diagnosis: Diagnosis | None = None,
    made_up: Sequence[str] = (),
) -> Iterator[TraceEvent]:
    """Times are whole microseconds from the first event. `made_up` follows each rank's name."""
    bars: list[Call | Span] = [*chain(*trace), *chain(*spans)]
    zero = min((bar.start for bar in bars), default=0.0)
    last = max((bar.end or bar.start for bar in bars), default=0.0)
    held = {(call.rank, call.index) for call in diagnosis.calls} if diagnosis else set()
    last += 0.1 * (last - zero) * bool(diagnosis)  # so that what never finished can be seen

    def piece(name: str, kind: str, start: float, end: float, **args: Any) -> TraceEvent:
        begin, finish = round(1e6 * (start - zero)), round(1e6 * (end - zero))
        timing = {"ts": begin, "dur": max(finish - begin, 0)}
        return {"ph": "X", "name": name, "cat": kind, **timing, "args": args}

    for rank, (calls, phases) in enumerate(zip(trace, spans, strict=True)):
        tracks: dict[str, list[TraceEvent]] = {"phases": [], "communication": []}
        for span in phases:
            tracks["phases"].append(piece(span.phase, "phase", span.start, span.end or last))
        for call in calls:
            stuck = call.end is None and (rank, call.index) in held
            name = call.op + " (never finished)" * stuck
            end = last if stuck else call.end or call.start
            about = _about(call) | ({"diagnosis": diagnosis.cause} if diagnosis and stuck else {})
            tracks["communication"].append(piece(name, "communication", call.start, end, **about))
        yield from _process(
            rank, f"rank {rank}" + "".join(f" ({what})" for what in made_up), tracks
        )


def _about(call: Call) -> dict[str, Any]:
    waited = None if call.end is None or call.waited is None else call.end - call.waited
    about = {
        "call": name_call(call),
        "bytes": call.bytes,
        "position": call.position or None,
        "line": call.site and f"{call.site}  {call.site.text}",
        "origin": call.origin,
        "library": call.library,
        "waited_ms": waited and round(1000 * waited, 3),
    }
    return {name: value for name, value in about.items() if value is not None}


def _process(rank: Rank, name: str, tracks: dict[str, list[TraceEvent]]) -> Iterator[TraceEvent]:
    """Slices on one thread must not overlap in part, so each gets the first thread that is free."""
    pid = rank + 1  # to Perfetto, 0 is the kernel's idle task
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": rank}}
    tid = pid << 14
    for track, pieces in tracks.items():
        busy_until: list[int] = []
        for piece in sorted(pieces, key=lambda piece: piece["ts"]):
            free = (lane for lane, until in enumerate(busy_until) if until <= piece["ts"])
            if (lane := next(free, len(busy_until))) == len(busy_until):
                busy_until.append(0)
                args = {"name": f"{track} {lane + 1}" if lane else track}
                yield {
                    "ph": "M",
                    "name": "thread_name",
                    "pid": pid,
                    "tid": tid + lane,
                    "args": args,
                }
            busy_until[lane] = piece["ts"] + max(piece["dur"], 1)
            yield piece | {"pid": pid, "tid": tid + lane}
        tid += len(busy_until)
