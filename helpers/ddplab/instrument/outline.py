"""Recording DDP's buckets by counting them, once a script's short steps all look alike.

To pass through Python costs each bucket a fifth of a millisecond. So after a run of equal steps,
our kernel is taken off `allreduce_`, and the group's own count of its collectives tells how many
buckets a backward pass has sent. A thread reports them about once a second, and as soon as the
passes stall. Any other call is preceded by that report, and any other all-reduce, or a backward
pass of another kind, puts the kernel back before it is made.

A launcher shares the ranks' cores, and would only pair the finished passes off. So of those, it is
told the number and the last.
"""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from ddplab.instrument import torch_private
from ddplab.instrument.gradient_sync import Bucket
from ddplab.instrument.hooks import hidden
from ddplab.instrument.patching import patched
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.schedule import EVERY_STEP_UNTIL
from ddplab.instrument.targets.communication import ALL_REDUCE_METHOD
from ddplab.trace.events import Outlined, Unlisted, Waiting
from ddplab.trace.observations import Span

_EQUAL_PASSES = 8
# Beside a longer pass, the whole record costs little, and its times are worth having.
LONGEST_PASS_SECONDS = 0.025
_LOOK_SECONDS, _LOOKS_A_REPORT = 0.15, 6
# Its two times, how many buckets it sent, and the group's position and the syncs before it.
_Pass = tuple[float, float, int, int, int]


class Outline:
    """Is told of each outermost backward pass. Its times are those of `perf_counter`."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_on = False
        self._recorder = recorder
        self._site = recorder.callers.site_from_one_place
        self._send_span = recorder.send.shorthand(Span("step", 0), *Span._fields, soon=True)
        self._send_waiting = recorder.send.shorthand(Waiting((), 0), "indices", "time", soon=True)
        self._lock = threading.RLock()
        self._undo = ExitStack()
        self._reporter: threading.Thread | None = None
        self._kind: tuple[int, int] | None = None  # the ids of the steady passes' wrapper and line
        self._buckets: list[Bucket] = []
        self._announced: Bucket | None = None
        self._equal_passes = self._long_passes = self._other_calls = self._synced_before = 0
        self._count: Callable[[], int] = lambda: 0
        self._counted: int | None = None  # the group's count, unless a recorded call has followed
        self._began: float | None = None  # when the pass that is under way did
        self._is_outlined = False  # that pass began in outline
        self._passes: list[_Pass] = []  # to report
        # The calls reported of a pass that was still under way, and whether its wait was too.
        self._early: list[int] | None = None
        self._waits = False

    def before_backward(self, wrapper: Any) -> bool:
        """`wrapper` is the one model that the pass may synchronise. True if it is outlined."""
        kind = (id(wrapper), id(self._site()))
        if kind != self._kind and (wrapper is None or wrapper.require_forward_param_sync):
            self.stop()
            self._kind, self._buckets = kind, []
            self._count = torch_private.collective_counter(wrapper and wrapper.process_group)
        if self._counted is None or not self.is_on:
            self._counted, self._synced_before = self._count(), self._recorder.sync.steps
        self._is_outlined, self._began = self.is_on, perf_counter()
        return self._is_outlined

    def after_backward(self, complete: bool) -> None:
        now = perf_counter()
        with self._lock:
            began = self._began or now
            self._long_passes = self._long_passes + 1 if now - began > LONGEST_PASS_SECONDS else 0
            if self.is_on and self._early is None and complete:
                self._note_pass(began, now)
            elif self._is_outlined:
                self._finish_reported_pass(began, now, complete)
            else:
                self._learn(complete)
            self._began = None
            if self.is_on and (not complete or self._long_passes >= _EQUAL_PASSES):
                self.stop()

    def _newly_sent(self, before: int = 0) -> int:
        counted, self._counted = self._counted or 0, self._count()
        if before + self._counted - counted > len(self._buckets):
            raise RuntimeError("compiled code has made collectives that were not seen")
        return self._counted - counted

    def _note_pass(self, began: float, ended: float) -> None:
        sent, member, recorder = self._newly_sent(), self._buckets[0].member, self._recorder
        self._passes.append((began, ended, sent, member.position, recorder.sync.steps))
        member.position += sent
        recorder.sync.steps += sent > 0

    def _finish_reported_pass(self, began: float, ended: float, complete: bool) -> None:
        offset = self._recorder.clock_offset
        if self.is_on:
            self._report(waiting_since=ended)
            if self._waits and complete:
                self._recorder.sync.send_resumed(ended + offset)
        self._send_span("backward", began + offset, ended + offset)
        self._early, self._waits = None, False

    def _report(self, waiting_since: float | None = None) -> None:
        """Send the finished passes, and what the present one has done so far."""
        recorder, buckets, offset = self._recorder, self._buckets, self._recorder.clock_offset
        passes, self._passes = self._passes, []
        if not recorder.send.is_stored:
            passes = self._without_earlier(passes)
        for began, ended, sent, position, synced in passes:
            began, ended = began + offset, ended + offset
            self._send_span("backward", began, None)
            indices = [
                self._send_bucket(bucket, position + number, synced + 1, began)
                for number, bucket in enumerate(buckets[:sent], 1)
            ]
            if sent == len(buckets):
                self._send_waiting(tuple(indices), ended)
                recorder.sync.send_resumed(ended)
            self._send_span("backward", began, ended)
        if self._began is not None and self._is_outlined:
            self._report_present_pass(self._began + offset, waiting_since)

    def _without_earlier(self, passes: list[_Pass]) -> list[_Pass]:
        """Count the passes before the last that synchronised, if none of them broke off."""
        whole = len(self._buckets)
        last = max((n for n, (_, _, sent, *_) in enumerate(passes) if sent), default=0)
        if not last or any(0 < sent < whole for _, _, sent, *_ in passes):
            return passes
        self._recorder.send.soon(Unlisted(last, self._buckets[0].member.group, passes[last][3]))
        return passes[last:]

    def _report_present_pass(self, began: float, waiting_since: float | None) -> None:
        recorder = self._recorder
        if self._early is None:
            self._early = []
            self._send_span("backward", began, None)
        done = len(self._early)
        for bucket in self._buckets[done : done + self._newly_sent(done)]:
            recorder.sync.steps += not self._early
            bucket.member.position += 1
            position = bucket.member.position
            self._early.append(self._send_bucket(bucket, position, recorder.sync.steps, began))
        if waiting_since and len(self._early) == len(self._buckets) and not self._waits:
            self._waits = True
            self._send_waiting(tuple(self._early), waiting_since + recorder.clock_offset)

    def _send_bucket(self, bucket: Bucket, position: int, synced: int, start: float) -> int:
        bucket.send_soon(index := next(self._recorder.indices), position, synced, start)
        return index

    def _learn(self, complete: bool) -> None:
        recorder = self._recorder
        if recorder.sync.steps == self._synced_before:
            return
        buckets, counted = recorder.sync.buckets, self._count()
        is_countable = 0 < len(buckets) == counted - (self._counted or 0)
        is_alone = recorder.other_calls == self._other_calls and not recorder.calls_from_threads
        is_alone = is_alone and recorder.sync.steps == self._synced_before + 1
        is_equal = complete and is_countable and is_alone and buckets == self._buckets
        self._equal_passes = self._equal_passes + 1 if is_equal else 0
        self._buckets, self._other_calls, self._counted = buckets, recorder.other_calls, counted
        is_steady = self._equal_passes >= _EQUAL_PASSES and not self._long_passes
        if is_steady and recorder.sync.steps >= EVERY_STEP_UNTIL:
            self._start()

    def _start(self) -> None:
        recorder, stop = self._recorder, self._recorder.guarded(self.stop)

        def stopping_first(all_reduce: Any) -> Callable[..., Any]:
            @hidden
            def hooked(*args: Any, **kwargs: Any) -> Any:
                stop()
                return all_reduce(*args, **kwargs)

            return hooked

        if self._announced is not self._buckets[0]:
            self._announced = self._buckets[0]
            recorder.send(Outlined(self._announced.call))
        if not self._reporter:
            torch_private.before_functional_all_reduce(stop)
            self._reporter = threading.Thread(target=self._keep_reporting, daemon=True)
            self._reporter.start()
        self._undo.enter_context(patched(ALL_REDUCE_METHOD, stopping_first))
        self._undo.enter_context(torch_private.without_kernel("allreduce_"))
        self.is_on, recorder.before_call = True, self._before_other_call

    def stop(self) -> None:
        """Report what is left, and record each bucket again."""
        with self._lock:
            self._equal_passes = 0
            if self.is_on:
                self.is_on, self._recorder.before_call = False, None
                self._undo.close()
                self._report()
                self._recorder.sync.take_over_pass(self._early or [])

    def _before_other_call(self) -> None:
        with self._lock:
            if self._began is not None:
                self.stop()
            else:
                self._report()
            self._counted = None

    def _keep_reporting(self) -> None:
        report = self._recorder.guarded(self._report_now)
        seen = 0
        for look in itertools.count():
            time.sleep(_LOOK_SECONDS)
            if len(self._passes) <= seen or look % _LOOKS_A_REPORT == 0:
                report()
            seen = len(self._passes)

    def _report_now(self) -> None:
        with self._lock:
            if self.is_on:
                now = perf_counter()
                self._report(now if now - (self._began or now) > LONGEST_PASS_SECONDS else None)
                self._recorder.send.flush_held()
