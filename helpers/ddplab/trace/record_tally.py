"""Counts a rank's calls and backward passes as they are written, for the file's `Tally` lines."""

from collections import Counter
from typing import Any

from ddplab.trace.codec import Shorthand
from ddplab.trace.events import GROUP_CREATION, Call
from ddplab.trace.observations import Span
from ddplab.trace.record_format import Channel, Tally, channel_of

_MOST_CHANNELS = 256


class TallyCounter:
    """Items are put in `uncounted`, and counted many at a time, which is cheaper."""

    def __init__(self) -> None:
        self.uncounted: list[Any] = []
        self._channels: dict[int, Channel] = {}  # by the number of a call's shorthand
        self._spans: set[int] = set()
        self._calls: Counter[Channel] = Counter()
        self._backward_passes = 0
        self._whole = True

    def define(self, shorthand: Shorthand) -> None:
        if isinstance(shorthand.template, Call):
            self._channels[shorthand.number] = channel_of(shorthand.template)
        elif isinstance(shorthand.template, Span):
            self._spans.add(shorthand.number)

    def tally(self) -> Tally:
        items, self.uncounted = self.uncounted, []
        for item in items:
            if type(item) is tuple:
                if item[0] in self._spans:
                    self._count_span(*item[1])
                elif item[0] in self._channels:
                    self._count_call(self._channels[item[0]])
            elif isinstance(item, Span):
                self._count_span(*item)
            elif isinstance(item, Call) and item.op not in GROUP_CREATION:
                self._count_call(channel_of(item))
        return Tally(dict(self._calls), self._backward_passes, self._whole)

    def _count_span(self, phase: str, start: float, end: float | None = None) -> None:
        if end is None and phase == "backward":
            self._backward_passes += 1

    def _count_call(self, channel: Channel) -> None:
        if channel in self._calls or len(self._calls) < _MOST_CHANNELS:
            self._calls[channel] += 1
        else:
            self._whole = False
