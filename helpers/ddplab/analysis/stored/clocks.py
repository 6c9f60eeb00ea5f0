"""Puts the ranks' times on one clock, however far apart their hosts' clocks are."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from ddplab.trace.events import Call, Rank, Resumed, Waiting, copy_with
from ddplab.trace.observations import Span
from ddplab.trace.record_reader import RankRecord

# No rank leaves one of these before all have entered it, so all leave at about the same moment.
_MEETINGS = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "init_process_group")
_MEETINGS_COMPARED = 32
_SAME_CLOCK_SECONDS = 1.0


def clock_errors(records: Mapping[Rank, RankRecord]) -> dict[Rank, float]:
    """How many seconds each rank's clock is ahead of the lowest rank's.

    A rank is left out if it shares neither a host nor a meeting with one whose clock is known.
    """
    errors: dict[Rank, float] = {}
    hosts: dict[str, float] = {}
    true_ends: dict[tuple[int, str, int], float] = {}
    ends = {rank: _meeting_ends(records[rank]) for rank in sorted(records)}
    for by_host_alone in (False, True, True):
        for rank, own in ends.items():
            if rank in errors:
                continue
            host = records[rank].header.host
            differences = [end - true_ends[key] for key, end in own.items() if key in true_ends]
            if differences:
                error = median(differences[:_MEETINGS_COMPARED])
                if host in hosts and abs(error - hosts[host]) < _SAME_CLOCK_SECONDS:
                    error = hosts[host]
            elif not errors or (by_host_alone and host in hosts):
                error = hosts.get(host, 0.0)
            else:
                continue
            errors[rank] = error
            hosts.setdefault(host, error)
            for key, end in own.items():
                true_ends.setdefault(key, end - error)
    return errors


def _meeting_ends(record: RankRecord) -> dict[tuple[int, str, int], float]:
    """When the rank left each meeting, by its own host's clock, the latest first."""
    calls: dict[int, Call] = {}
    ends, last = {}, None
    for event in (*record.first, *record.latest):
        if type(event) is Call:
            calls[event.index] = event
        elif type(event) is Waiting:
            last = calls.get(event.indices[-1]) if event.indices else None
        elif type(event) is Resumed:
            if last and event.complete and last.op.startswith(_MEETINGS):
                key = last.group.generation, last.group.name, last.position
                ends[key] = record.header.began + event.time
            last = None
    return dict(reversed(ends.items()))


def time_of(event: Call | Waiting | Resumed | Span) -> float:
    if isinstance(event, Span):
        return event.start if event.end is None else event.end
    return event.start if isinstance(event, Call) else event.time


def shifted(event: Any, seconds: float) -> Any:
    """The event, that much later. An observation keeps its times in `time` or `times`."""
    if type(event) is Span:
        phase, start, end = event
        return Span(phase, start + seconds, None if end is None else end + seconds)
    if type(event) is Call:
        return copy_with(event, {"start": event.start + seconds})
    if times := getattr(event, "times", None):
        return copy_with(event, {"times": tuple(time + seconds for time in times)})
    time = getattr(event, "time", None)
    return event if time is None else copy_with(event, {"time": time + seconds})
