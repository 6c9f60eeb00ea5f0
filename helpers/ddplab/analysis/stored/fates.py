"""What became of each rank of a recorded job, and how long it had stood still by then."""

import re
import signal
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from ddplab.analysis import crashes
from ddplab.analysis.history import RunHistory
from ddplab.analysis.stored.clocks import time_of
from ddplab.trace.events import Call, Died, Ending, Raised, Resumed, Returned, SourceLine, Waiting
from ddplab.trace.record_format import Pulse
from ddplab.trace.record_reader import RankRecord

# What gloo, NCCL, `monitored_barrier` and the store say when they have waited too long.
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|collective operation timeout|before timing out"
    r"|failed to pass monitoredBarrier|wait timeout after|Timed out after \d+ seconds"
    r"|Application timeout caused pair closure|Operation timed out"
)


class Fate(Enum):
    RUNNING = auto()
    RETURNED = auto()
    FAILED = auto()  # by an error of its own
    SILENT = auto()  # gone without a word, as after SIGKILL
    # What another rank's trouble can bring about:
    TIMED_OUT = auto()
    LOST_PEER = auto()
    TERMINATED = auto()  # by SIGTERM or Ctrl-C
    ABORTED = auto()  # as NCCL's watchdog does at its timeout


class Sighting(NamedTuple):
    """A rank's file, and what a second look at it showed a little later."""

    record: RankRecord
    alive: bool = False
    pulse: Pulse | None = None
    signal_site: SourceLine | None = None  # the user's line in `record.dump`


@dataclass
class RankState:
    """A rank whose file is whole. Times are on the rank's own clock."""

    fate: Fate
    ending: Ending | None
    last_seen: float
    still: float  # seconds from its last event until then
    site: SourceLine | None  # the last line that it is known to have reached
    events: list[Any]  # its latest calls, waits and spans, up to a wait that failed for good


def state_of(sighting: Sighting) -> RankState:
    record = sighting.record
    pulse = sighting.pulse or record.pulse or Pulse(0.0)
    fate, ending = _fate(sighting)
    events = record.latest if record.tally else record.first
    last_seen = record.ended.time if record.ended else pulse.time
    last_seen = max(last_seen, time_of(events[-1]) if events else 0.0)
    # The script may have caught the backend's error and exited, or been ended before it could.
    if isinstance(ending, Died) and _last_wait_failed(events):
        fate = Fate.LOST_PEER
    if fate in (Fate.TIMED_OUT, Fate.LOST_PEER):
        events = _until_failed_wait(events)
    last_event = time_of(events[-1]) if events else 0.0
    moved_on = pulse.batches > record.batches
    last_call = next((event.start for event in reversed(events) if type(event) is Call), 0.0)
    site = pulse.site if pulse.time >= last_call else None
    if isinstance(ending, Raised):
        site = next(iter(ending.stack), None)
    elif isinstance(ending, Died):
        site = ending.site or site
        ending = Died(ending.code, site)
    return RankState(
        fate, ending, last_seen, 0 if moved_on else last_seen - last_event, site, events
    )


def _fate(sighting: Sighting) -> tuple[Fate, Ending | None]:
    ended, dump = sighting.record.ended, sighting.record.dump
    if ended is None:
        if dump and not sighting.alive:
            fates = {int(signal.SIGTERM): Fate.TERMINATED, int(signal.SIGABRT): Fate.ABORTED}
            return fates.get(dump.signal, Fate.FAILED), Died(-dump.signal, sighting.signal_site)
        return (Fate.RUNNING, None) if sighting.alive else (Fate.SILENT, Died())
    ending = ended.ending
    if ended.terminated:
        site = ending.stack[0] if isinstance(ending, Raised) and ending.stack else None
        return Fate.TERMINATED, Died(-int(signal.SIGTERM), site)
    if isinstance(ending, Raised):
        return fate_of_error(ending), ending
    return Fate.RETURNED if isinstance(ending, Returned) else Fate.FAILED, ending


def fate_of_error(error: Raised) -> Fate:
    if error.type == "KeyboardInterrupt":
        return Fate.TERMINATED
    if _TIMED_OUT.search(error.message) or _TIMED_OUT.search(error.traceback):
        return Fate.TIMED_OUT
    alone = RunHistory(1)
    alone.add(0, error)
    return Fate.FAILED if crashes.exception(alone) else Fate.LOST_PEER


def _last_wait_failed(events: list[Any]) -> bool:
    last = next((event for event in reversed(events) if type(event) is Resumed), None)
    return last is not None and not last.complete


def _until_failed_wait(events: list[Any]) -> list[Any]:
    """Without what the rank did as the error went up its stack, such as a barrier in `finally`."""
    end = len(events)
    for place in reversed(range(len(events))):
        event = events[place]
        if type(event) is Resumed and event.complete:
            break
        if type(event) is Waiting:
            end = place + 1
    return events[:end]
