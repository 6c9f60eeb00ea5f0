"""What each rank has done so far, built up from the events that the ranks send."""

import signal
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ddplab.analysis.pairing import Pairing
from ddplab.trace.events import (
    DDP_GRADIENT_SYNC,
    GROUP_CREATION,
    Call,
    Died,
    Ending,
    Event,
    GpuRequest,
    Outlined,
    Rank,
    Resumed,
    Started,
    Stopped,
    Unlisted,
    Unwatched,
    Waiting,
    copy_with,
)
from ddplab.trace.observations import Span

# A rank's trace keeps this many of its latest calls, so that a long run needs bounded memory.
TRACE_LIMIT = 10_000


@dataclass
class RankHistory:
    """One rank's calls and spans, what it waits for, and how it ended."""

    pid: int | None = None
    issued: dict[int, Call] = field(default_factory=dict)  # by index; `calls` adds their waits
    waits: deque[tuple[tuple[int, ...], float, float]] = field(
        default_factory=lambda: deque(maxlen=TRACE_LIMIT)
    )
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=3 * TRACE_LIMIT))
    backward_passes: int = 0
    last_call: Call | None = None
    outlined: Outlined | None = None
    waiting: Waiting | None = None
    ending: Ending | None = None
    gpu_requests: list[GpuRequest] = field(default_factory=list)
    stopped: Stopped | None = None
    unwatched: list[Unwatched] = field(default_factory=list)

    @property
    def calls(self) -> dict[int, Call]:
        """The latest calls by index. Most are never looked at, so their waits are added late."""
        while self.waits:
            indices, waited, end = self.waits.popleft()
            for index in filter(self.issued.__contains__, indices):
                self.issued[index] = self.issued[index].finished(waited, end)
        return self.issued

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
        # What comes in every step is told apart first, and by the cheapest test.
        known = self.ranks[rank]
        if type(event) is Span:
            spans = known.spans
            if event.end is None:
                known.backward_passes += event.phase == "backward"
            elif spans and spans[-1].end is None:
                spans.pop()
            spans.append(event)
        elif type(event) is Call:
            index = event.index
            known.issued[index] = known.last_call = event
            if index >= TRACE_LIMIT:
                known.issued.pop(index - TRACE_LIMIT, None)
            known.waiting = None
            self.pairing.add(event)
        elif type(event) is Waiting:
            known.waiting = event
        elif type(event) is Resumed:
            if known.waiting and event.complete:
                known.waits.append((known.waiting.indices, known.waiting.time, event.time))
            known.waiting = None
        elif type(event) is Unlisted:
            known.backward_passes += event.passes
            self.pairing.pass_over(rank, event.group, event.position)
        else:
            if isinstance(event, Died) and event.code == -signal.SIGABRT:
                self._add_last_buckets(rank, event)
            self._add_rare(known, event)

    def _add_last_buckets(self, rank: Rank, died: Died) -> None:
        """Make up for what a rank in outline hadn't reported when gloo aborted it in backward.

        It has taken part in the buckets that a peer got past, and then met that peer's own sum.
        """
        known = self.ranks[rank]
        if not known.outlined or not known.last_call:
            return
        first = known.outlined.first_bucket
        if died.site and str(died.site) != str(first.site):  # a file has none for gloo's thread
            return
        on_group = [call for call in self.pairing.open_calls() if call.group == first.group]
        other = next((c for c in on_group if c.position and c.origin != DDP_GRADIENT_SYNC), None)
        if not other or other.op != first.op or rank not in self.pairing.awaited(other).ranks:
            return
        passed = [c for c in on_group if c.rank == other.rank and 0 < c.position < other.position]
        met = {"position": other.position, "synced_steps": other.synced_steps + 1}
        known.backward_passes = self.ranks[other.rank].backward_passes + 1
        calls = [*passed, copy_with(first, met | {"start": other.start})]
        for index, call in enumerate(calls, known.last_call.index + 1):
            self.add(rank, copy_with(call, {"rank": rank, "index": index}))

    def _add_rare(self, known: RankHistory, event: Any) -> None:
        match event:
            case Started():
                known.pid = event.pid
            case GpuRequest():
                if len(known.gpu_requests) < TRACE_LIMIT:
                    known.gpu_requests.append(event)
            case Outlined():
                known.outlined = event
            case Unwatched():
                known.unwatched.append(event)
            case Stopped():
                known.stopped = event
            case Died() if isinstance(known.ending, Died) and known.ending.code is None:
                known.ending = event
            case _:
                known.ending = known.ending or event
                known.waiting = None
