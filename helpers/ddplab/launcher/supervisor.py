"""Watching one launch's ranks until they have all returned, or the launch is sure to fail."""

import contextlib
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from ddplab.analysis import Analysis, Analyzer
from ddplab.analysis.diagnosis import Diagnosis, name_ranks, with_notes
from ddplab.analysis.stuck import at_rest
from ddplab.launcher import stacks
from ddplab.launcher.live_status import LiveStatus
from ddplab.launcher.output import Output
from ddplab.launcher.rank_pipes import GATHER_SECONDS, RankPipes
from ddplab.launcher.spec import LaunchFolder, LaunchSpec
from ddplab.trace.events import Died, Raised, Rank
from ddplab.trace.pipe import Decoder
from ddplab.trace.sites import Sites

_LOOK_SECONDS = 0.02
# A broadcast or gather can finish on some ranks before all have joined it, which looks like a
# deadlock for an instant.
_DEADLOCK_SECONDS = 0.25
# Once a run is lost, ranks that are still busy get this long to reach their own error or wait,
# so that the report is whole and the same on every run.
_STRAGGLER_SECONDS = 1.2
# They get this long where what they do next may explain the error, such as writing a missing file.
_EXPLANATION_SECONDS = 10.0
# Without diagnosis, the peers of a rank whose process is gone get this long to raise PyTorch's own
# error. They look stuck until the backend wakes them, and not every backend does.
_LOST_PEER_SECONDS = 5.0
# Importing PyTorch doesn't count against the caller's timeout, but it can't take for ever.
_STARTUP_SECONDS = 300.0
# Once a launch has lasted this long, we look less often, and leave the cores to the ranks.
_SHORT_LAUNCH_SECONDS = 1.0


class Ranks(Protocol):
    """Processes that can be started, with a pipe each for events and for output, and stopped."""

    def start(self, pipes: list[list[int]]) -> None: ...

    def stop(self) -> list[int | None]:
        """End them, and return their exit codes."""


class Supervisor:
    """Starts the ranks, reads their events and output, and stops them when the launch is over.

    While it `is_paused`, someone is at a rank's prompt, and no clock runs. With `whole_stacks`, a
    failure leaves each rank's in `stacks`.
    """

    def __init__(
        self,
        spec: LaunchSpec,
        folder: LaunchFolder,
        outputs: Sequence[Output],
        status: LiveStatus | None,
        is_paused: Callable[[], bool] = lambda: False,
        whole_stacks: bool = False,
    ) -> None:
        self.analyzer = Analyzer(spec.world_size, spec.diagnose, spec.findings)
        self.spec = spec
        self.outputs = outputs
        self.folder = folder
        self.stacks: dict[Rank, str] = {}
        self.abandoned = threading.Event()  # set it to end the launch with no diagnosis
        self._status = status
        self._is_paused = is_paused
        self._whole_stacks = whole_stacks
        self._interrupted_after: float | None = None
        self._sites = Sites(spec.sources, spec.cwd)
        self._decoders = [Decoder() for _ in range(spec.world_size)]
        self._pipes = RankPipes()
        self._may_be_lost = False
        self.interrupted = threading.Event()

    def run(self, ranks: Ranks, read_ends: Sequence[list[int]] = ()) -> Analysis:
        """Run the ranks, and return the diagnosis if they fail. No process is left afterwards.

        `read_ends` are the pipes of the first ranks, if those were started ahead.
        """
        try:
            with self._pipes.opened(self.outputs, read_ends) as pipes:
                ranks.start(pipes)
            with self._interrupts_noted():
                self._follow()
            if self._whole_stacks and self.analyzer.diagnosis():
                self._request_stacks()
        finally:
            self._pipes.is_listening = False
            exit_codes = ranks.stop()
            self._pipes.wait_until_drained()
        for rank, known in enumerate(self.analyzer.history.ranks):
            if isinstance(known.ending, Died) and known.ending.code is None:
                site = self._sites.innermost(f[:2] for f in stacks.read(self.folder, rank))
                self.analyzer.add(rank, Died(exit_codes[rank], site))
            if self._whole_stacks:
                error = known.ending.traceback if isinstance(known.ending, Raised) else None
                self.stacks[rank] = error or stacks.text(stacks.read(self.folder, rank))
        return self._result()

    def _result(self) -> Analysis:
        analysis = self.analyzer.result()
        absent = "has not called init_process_group" if self.spec.own_ranks else None
        notes = {
            rank: known.stopped.library if known.pid else absent
            for rank, known in enumerate(self.analyzer.history.ranks)
            if known.stopped
        }
        return analysis._replace(
            diagnosis=analysis.diagnosis and with_notes(analysis.diagnosis, notes)
        )

    def interrupt(self, after: float | None = None) -> None:
        """Stop the launch as Ctrl-C does, or as a timeout of so many seconds."""
        self._interrupted_after = after
        self.interrupted.set()

    def stacks_by_rank(self) -> dict[str, str]:
        """`stacks`, with the ranks that have the same one named together."""
        alike: dict[str, list[Rank]] = {}
        for rank, text in self.stacks.items():
            alike.setdefault(text, []).append(rank)
        return {name_ranks(ranks): text for text, ranks in alike.items() if text}

    @contextlib.contextmanager
    def _interrupts_noted(self) -> Iterator[None]:
        """Turn Ctrl-C into a request for a diagnosis of where the ranks are."""
        is_main = threading.current_thread() is threading.main_thread()
        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not (is_main and (self.spec.is_script or is_usual)):
            yield
            return
        previous = signal.signal(signal.SIGINT, lambda *_: self.interrupted.set())
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _follow(self) -> None:
        """Feed the analyzer until the ranks end, the run is lost, or time runs out."""
        ranks = self.analyzer.history.ranks
        # The ranks that a script starts itself may do any amount of work before they join.
        limit = None if self.spec.own_ranks else _STARTUP_SECONDS
        # A rank that is stopped in a debugger looks busy, and may stay so.
        timeout = None if self.spec.debug else self.spec.timeout
        since = now = time.monotonic()
        started = False
        lost_since: float | None = None
        while not self._take_events(leisurely=lost_since is None):
            before, now = now, time.monotonic()
            if self.abandoned.is_set():
                return
            if not started and all(known.pid for known in ranks):
                limit, since, started = timeout, now, True
                self._pipes.long_after = now + _SHORT_LAUNCH_SECONDS
            if self.interrupted.is_set():
                self._take_events(leisurely=True)
                return self._give_up(self._interrupted_after)
            if self._is_paused():
                since, lost_since = since + now - before, None
            elif cause := self._diagnosis():
                lost_since = lost_since or now
                if now - lost_since >= self._patience(cause):
                    return
            elif limit is not None and now - since > limit:
                return self._give_up(limit)
            else:
                lost_since = None
            if self._status:
                self._status.update(self.analyzer.history, self.outputs)

    def _diagnosis(self) -> Diagnosis | None:
        """None at once, if there was none and no event has come since."""
        cause = self.analyzer.diagnosis() if self._may_be_lost else None
        self._may_be_lost = cause is not None
        return cause

    def _patience(self, cause: Diagnosis) -> float:
        """How many seconds a lost run may go on for, so that its report is whole."""
        history = self.analyzer.history
        busy = not at_rest(history)
        if busy and self.spec.debug:
            return math.inf
        if not self.spec.diagnose and any(known.ending == Died() for known in history.ranks):
            return _LOST_PEER_SECONDS
        if busy:
            return _EXPLANATION_SECONDS if cause.provisional else _STRAGGLER_SECONDS
        return _DEADLOCK_SECONDS if cause.kind == "deadlock" else 0

    def _take_events(self, leisurely: bool) -> bool:
        """Add a moment's events to the record. True as soon as every rank has ended."""
        now = time.monotonic()
        until = now + (
            GATHER_SECONDS if leisurely and now > self._pipes.long_after else _LOOK_SECONDS
        )
        while not all(known.ending for known in self.analyzer.history.ranks):
            try:
                rank, chunk = self._pipes.chunks.get(timeout=max(until - time.monotonic(), 0))
            except queue.Empty:
                return False
            for event in self._decoders[rank].feed(chunk) if chunk else [Died()]:
                self.analyzer.add(rank, event)
                self._may_be_lost = True
            if time.monotonic() > until:
                break
        return all(known.ending for known in self.analyzer.history.ranks)

    def _request_stacks(self) -> None:
        """Of the ranks that are running, and were not asked when they were given up."""
        pids = {
            rank: known.pid
            for rank, known in enumerate(self.analyzer.history.ranks)
            if known.pid and not (known.ending or known.stopped)
        }
        stacks.request(self.folder, pids)

    def _give_up(self, seconds: float | None) -> None:
        self._request_stacks()
        for rank, known in enumerate(self.analyzer.history.ranks):
            if not known.ending:
                stack = stacks.read(self.folder, rank)
                self.analyzer.add(rank, stacks.stopped_at(stack, seconds, self._sites))
