"""Writes a rank's messages to its file: the first ones for good, and the latest in a ring."""

import contextlib
import os
from collections import Counter
from dataclasses import replace
from typing import Any
from zlib import crc32

from ddplab.trace import record_format as form
from ddplab.trace.codec import Expander, Sender, Shorthand
from ddplab.trace.encoding import to_json
from ddplab.trace.events import Call, Resumed, SourceLine, Waiting
from ddplab.trace.frames import is_from_signal_handler
from ddplab.trace.observations import Span
from ddplab.trace.record_format import Ended, Header, Pulse, json_pieces, line_of
from ddplab.trace.record_space import RecordSpace, Ring
from ddplab.trace.record_tally import TallyCounter

_TRAFFIC = (Call, Waiting, Resumed, Span)

# The room for each part of the file, in bytes. Together they stay under `LARGEST_FILE`.
_DEFINITIONS = 1 << 20
_FIRST_TRAFFIC, _LATEST_TRAFFIC, _BETWEEN_TALLIES = 24 << 10, 256 << 10, 16 << 10
_OBSERVATIONS, _LATE_OBSERVATIONS = 8 << 20, 192 << 10
_SMALL, _KEPT_FOR_SMALL = 4 << 10, 512 << 10  # so that a rare, short observation always fits
_ENDING = 64 << 10
# Each kind of observation has its own share, so that a frequent one can't crowd out a rare one.
_FEWEST_OF_A_KIND, _MOST_OF_A_KIND, _BYTES_OF_A_KIND = 6, 256, 256 << 10


class RecordSender(Sender):
    """A `Sender` to an empty file. If writing fails, it says so once and the program goes on."""

    is_stored = True

    def __init__(self, fd: int, header: Header) -> None:
        super().__init__()
        self.batches = 0
        self._fd, self._rank = fd, header.rank
        self._space = RecordSpace(fd)
        self._traffic, self._late = Ring(_LATEST_TRAFFIC), Ring(_LATE_OBSERVATIONS)
        self._short_traffic: set[int] = set()  # the shorthands that are written as they come
        self._short_waits: set[int] = set()
        self._expander, self._counter = Expander(), TallyCounter()
        self._definitions_left, self._observations_left = _DEFINITIONS, _OBSERVATIONS
        self._first_left = _FIRST_TRAFFIC
        self._run_offset = self._run_left = 0  # the room in the ring before the next tally
        self._observations = self._late_observations = 0
        self._counts: Counter[str] = Counter()
        self._weights: Counter[str] = Counter()
        self._left_out: set[str] = set()
        self._ended = False
        self._failure: str | None = None
        self._space.append(b"%b%d" % (form.MAGIC, form.VERSION) + line_of(form.HEADER, 0, header))
        self._pulse_offset = self._space.reserve(form.PULSE_BYTES)
        self._put_pulse(Pulse(0.0))

    def write(self, items: list[Any]) -> None:
        # This runs on cold caches, where each further function costs several microseconds.
        try:
            short, plain, pulse = self._short_traffic, items, None
            for item in items:
                if type(item) is not tuple or item[0] not in short:
                    items, pulse = self._traffic_among(items)
                    plain = [each if type(each) is tuple else to_json(each) for each in items]
                    break
            else:
                # A wait matters only if it lasts, and then the next pulse writes it.
                if items and items[-1][0] in self._short_waits:
                    return self._held.extendleft(reversed(items))
            if items and not self._failure:
                body = f"t {self.batches} {''.join(json_pieces(plain, 0))}".encode()
                data = b"\n%08x %b\n" % (crc32(body), body)
                if len(data) <= self._run_left:
                    self._run_left -= len(data)
                    offset, self._run_offset = self._run_offset, self._run_offset + len(data)
                    if (written := os.pwrite(self._fd, data, offset)) < len(data):
                        self._space.put(data[written:], offset + written)
                else:
                    self._write_traffic(data)
                self._counter.uncounted += items
                self.batches += 1
            if pulse:
                self._put_pulse(pulse)
        except Exception as error:
            self._fail(error)
            if is_from_signal_handler(error):
                raise

    def pulse(self, time: float, site: SourceLine | None = None) -> None:
        """Write what is held, and note that the process is alive. It never waits for a write."""
        self.soon(Pulse(time, site))  # type: ignore[arg-type]

    def flush(self, time: float) -> None:
        """Write everything that is held."""
        self(Pulse(time))  # type: ignore[arg-type]

    def end(self, ended: Ended) -> None:
        """Note how the script ended. It takes no lock, so a signal handler may call it."""
        if self._ended or not self._open:
            return
        try:
            if not self._failure and len(data := line_of(form.END, 0, ended)) <= _ENDING:
                self._space.append(data)
        except Exception as error:
            self._fail(error)
        self._ended = True
        with contextlib.suppress(OSError):
            self._put_pulse(Pulse(ended.time))

    def _fail(self, error: Exception) -> None:
        if not self._failure:
            self._failure = f"{type(error).__name__}: {error}"[:100]
            said = f"ddplab: rank {self._rank} goes on unrecorded, after {self._failure}\n"
            with contextlib.suppress(OSError):
                os.write(2, said.encode(errors="replace"))

    def _traffic_among(self, items: list[Any]) -> tuple[list[Any], Pulse | None]:
        """Write the definitions and observations, and return the rest."""
        traffic: list[Any] = []
        pulse = None
        for item in items:
            if type(item) is Pulse:
                pulse = item
            elif self._failure:
                continue
            elif type(item) is tuple and item[0] in self._short_traffic:
                traffic.append(item)
            else:
                if type(item) is Shorthand:
                    self._define(item)
                for message in self._expander.expand([item]):
                    if isinstance(message, _TRAFFIC):
                        traffic.append(message)
                    else:
                        self._observe(message)
        return traffic, pulse

    def _define(self, shorthand: Shorthand) -> None:
        """Without room for its definition, a shorthand's messages are written in full."""
        if isinstance(shorthand.template, _TRAFFIC):
            data = line_of(form.DEFINITIONS, shorthand.number, shorthand)
            if len(data) <= self._definitions_left:
                self._definitions_left -= len(data)
                self._space.append(data)
                self._short_traffic.add(shorthand.number)
                self._counter.define(shorthand)
                if isinstance(shorthand.template, Waiting):
                    self._short_waits.add(shorthand.number)

    def _write_traffic(self, data: bytes) -> None:
        """Append one of the first batches, or begin a run of them in the ring with a tally."""
        if len(data) <= self._first_left:
            self._first_left -= len(data)
            self._space.append(data)
            return
        ring, self._first_left = self._traffic, 0
        ring.used -= self._run_left
        data = line_of(form.TALLIES, self.batches, self._counter.tally()) + data
        self._space.rotate(ring, data)
        fitted = ring.start is not None and len(data) <= ring.size
        self._run_offset = (ring.start or 0) + ring.used
        self._run_left = min(_BETWEEN_TALLIES, ring.size - ring.used) if fitted else 0
        ring.used += self._run_left

    def _observe(self, message: Any) -> None:
        """Keep the first of each kind. A later one is of use only if it names its own moment."""
        kind = type(message).__name__
        order = self._observations + self._late_observations
        if kind not in self._left_out:
            with contextlib.suppress(TypeError):  # one that can't be written ends only its kind
                if self._keep(kind, message, order):
                    return
            self._left_out.add(kind)
        if hasattr(message, "moment"):
            data = line_of(form.LATE_OBSERVATIONS, self._late_observations, (order, message))
            self._space.rotate(self._late, data)
            self._late_observations += 1

    def _keep(self, kind: str, message: Any, order: int) -> bool:
        count = self._counts[kind]
        heavy = count >= _FEWEST_OF_A_KIND and self._weights[kind] >= _BYTES_OF_A_KIND
        if heavy or count >= _MOST_OF_A_KIND:
            return False
        data = line_of(form.OBSERVATIONS, self._observations, (order, message))
        if len(data) + _KEPT_FOR_SMALL * (len(data) > _SMALL) > self._observations_left:
            return False
        self._space.append(data)
        self._observations_left -= len(data)
        self._observations += 1
        self._counts[kind] += 1
        self._weights[kind] += len(data)
        return True

    def _put_pulse(self, pulse: Pulse) -> None:
        left_out = tuple(sorted(self._left_out))[:16]
        counts = (self.batches, self._observations, self._ended, left_out, self._failure)
        pulse = Pulse(pulse.time, pulse.site, *counts)
        data = line_of(form.PULSE, 0, pulse)
        if len(data) > form.PULSE_BYTES and pulse.site:
            site = replace(pulse.site, file=pulse.site.file[-40:], text="")
            data = line_of(form.PULSE, 0, replace(pulse, site=site))
        self._space.put(data[: form.PULSE_BYTES].ljust(form.PULSE_BYTES, b"\n"), self._pulse_offset)
