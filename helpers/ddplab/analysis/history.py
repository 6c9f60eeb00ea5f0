"""What each rank has done so far, built up from the events that the ranks send."""

from collections import deque
from dataclasses import dataclass, field

from ddplab.analysis.pairing import Pairing
from ddplab.trace.events import (
    GROUP_CREATION,
    Call,
    Died,
    Ending,
    Event,
    GpuRequest,
    Rank,
    Resumed,
    Started,
    Stopped,
    Unwatched,
    Waiting,
)
from ddplab.trace.observations import Span

# A rank's trace keeps this many of its latest calls, so that a long run needs bounded memory.
TRACE_LIMIT = 10_000


@dataclass
class RankHistory:
    """One rank's calls and spans, what it waits for, and how it ended."""

    pid: int | None = None
    calls: dict[int, Call] = field(default_factory=dict)
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=3 * TRACE_LIMIT))
    backward_passes: int = 0
    last_call: Call | None = None
    waiting: Waiting | None = None
    ending: Ending | None = None
    gpu_requests: list[GpuRequest] = field(default_factory=list)
    stopped: Stopped | None = None
    unwatched: list[Unwatched] = field(default_factory=list)

    @property
    def trace(self) -> list[Call]:
        return [call for call in self.calls.values() if call.op not in GROUP_CREATION]

    @property
    def synced_steps(self) -> int:
        return self.last_call.synced_steps if self.last_call else 0


class RunHistory:
    """The history of every rank of a run, and how their calls pair up."""

    def __init__(self, world_size: int) -> None:
        self.ranks = [RankHistory() for _ in range(world_size)]
        self.pairing = Pairing(world_size)

    def add(self, rank: Rank, event: Event | Span) -> None:
        known = self.ranks[rank]
        match event:
            case Span():
                if event.end is None:
                    known.backward_passes += event.phase == "backward"
                elif known.spans and known.spans[-1].end is None:
                    known.spans.pop()
                known.spans.append(event)
            case Call():
                known.calls[event.index] = known.last_call = event
                known.calls.pop(event.index - TRACE_LIMIT, None)
                known.waiting = None
                self.pairing.add(event)
            case Waiting():
                known.waiting = event
            case Resumed():
                if known.waiting and event.complete:
                    for index in filter(known.calls.__contains__, known.waiting.indices):
                        call = known.calls[index]
                        known.calls[index] = call.finished(known.waiting.time, event.time)
                known.waiting = None
            case Started():
                known.pid = event.pid
            case GpuRequest():
                if len(known.gpu_requests) < TRACE_LIMIT:
                    known.gpu_requests.append(event)
            case Unwatched():
                known.unwatched.append(event)
            case Stopped():
                known.stopped = event
            case Died() if isinstance(known.ending, Died) and known.ending.code is None:
                known.ending = event
            case _:
                known.ending = known.ending or event
                known.waiting = None
