"""Reads what can be trusted of one rank's file, whatever has happened to it."""

import contextlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, get_type_hints

from ddplab.trace import record_format as form
from ddplab.trace.codec import Expander, Message
from ddplab.trace.encoding import UnknownRecord, from_json
from ddplab.trace.record_format import Ended, Header, Pulse, Tally, intact_lines, value_in
from ddplab.trace.signal_dump import SignalDump, dump_in

MOST_RANKS = 1 << 16
_HEADER_TYPES = get_type_hints(Header)


class NotARecord(ValueError):
    """The file is no record that this release can read. The text completes "The file ..."."""


@dataclass
class RankRecord:
    """One rank's file. Its calls, waits and spans are `first`, then any that were dropped, then
    `latest`, which follows `tally`. With nothing dropped, they are all in `first`."""

    header: Header
    pulse: Pulse | None = None
    first: list[Any] = field(default_factory=list)
    tally: Tally | None = None
    latest: list[Any] = field(default_factory=list)
    batches: int = 0  # how many had been written by the last that was read
    ended: Ended | None = None
    dump: SignalDump | None = None
    cut: bool = False  # what the rank did last is not in the file
    damaged: bool = False  # something else is lost
    unknown: set[str] = field(default_factory=set)  # kinds of record from a later release
    observed: tuple[list[bytes], ...] = ()

    def observations(self) -> Iterator[Message]:
        """In the rank's order. They may be large, so each is decoded when it is asked for."""
        ordered = heapq.merge(*map(self._decoded, self.observed), key=itemgetter(0))
        return map(itemgetter(1), ordered)

    def _decoded(self, bodies: list[bytes]) -> Iterator[tuple[int, Message]]:
        for body in bodies:
            try:
                order, message = value_in(body)
                yield int(order), message
            except UnknownRecord as error:
                self.unknown.add(str(error))
            except Exception:
                self.damaged = True
                return


def read_front(path: Path) -> tuple[Header, Pulse | None]:
    """The header and the pulse, without reading the rest."""
    for _ in range(3):  # the pulse may be read while it is being overwritten
        with path.open("rb") as file:
            data = file.read(form.FRONT_BYTES)
        version = data.partition(b"\n")[0].removeprefix(form.MAGIC)
        if not data.startswith(form.MAGIC) or not version.isdigit() or len(version) > 9:
            raise NotARecord("is no record of ddplab's" if data else "is empty")
        if int(version) > form.VERSION:
            raise NotARecord(f"has format {int(version)}, which needs a newer ddplab")
        streams = intact_lines(data)
        if pulse := _single(streams, form.PULSE, Pulse):
            break
    header = _single(streams, form.HEADER, Header)
    if not (
        header
        and all(type(getattr(header, name)) is kind for name, kind in _HEADER_TYPES.items())
        and 0 <= header.rank < header.world_size <= MOST_RANKS
    ):
        raise NotARecord("has a damaged header")
    return header, pulse


def read_record(path: Path, enough_batches: int = 1 << 30) -> RankRecord:
    """The file's contents, with the latest traffic from a tally `enough_batches` ago or more."""
    for _ in range(2):  # a ring that is read while it turns may seem to have a hole
        record = RankRecord(*read_front(path))
        with path.open("rb") as file:
            data = file.read(2 * form.LARGEST_FILE)
        streams = intact_lines(data)
        record.ended, record.dump = _single(streams, form.END, Ended), dump_in(data)
        _read_traffic(record, streams, enough_batches)
        early, late = (streams.get(s, {}) for s in (form.OBSERVATIONS, form.LATE_OBSERVATIONS))
        record.observed = (
            [early[number] for number in _first_run(early)],
            [late[number] for number in _last_run(late)[-max(enough_batches // 2, 1) :]],
        )
        pulse = record.pulse
        record.cut |= not pulse or bool(pulse.failure) or pulse.batches > record.batches
        record.cut |= bool(pulse and pulse.ended and not record.ended)
        record.damaged |= len(record.observed[0]) < max(
            len(early), pulse.observations if pulse else 0
        )
        if not record.cut:
            break
    return record


def _single(streams: dict[bytes, dict[int, bytes]], stream: bytes, kind: type) -> Any:
    with contextlib.suppress(Exception):
        value = value_in(streams[stream][0])
        return value if isinstance(value, kind) else None
    return None


def _first_run(lines: dict[int, bytes]) -> range:
    return range(next(number for number in range(len(lines) + 1) if number not in lines))


def _last_run(lines: dict[int, bytes]) -> range:
    start = stop = max(lines, default=-1) + 1
    while start - 1 in lines:
        start -= 1
    return range(start, stop)


def _read_traffic(
    record: RankRecord, streams: dict[bytes, dict[int, bytes]], enough_batches: int
) -> None:
    batches, tallies = streams.get(form.TRAFFIC, {}), streams.get(form.TALLIES, {})
    first, latest = _first_run(batches), _last_run(batches)
    if starts := sorted(number for number in tallies if number in latest):
        start = max((n for n in starts if latest.stop - n >= enough_batches), default=starts[0])
        first, latest = first[: min(tallies)], range(start, latest.stop)
    else:
        record.cut = latest.stop > first.stop
        latest = range(0)
    expander, definitions = Expander(), dict(streams.get(form.DEFINITIONS, {}))

    def read(numbers: range, into: list[Any]) -> None:
        for number in numbers:
            items = []
            for item in form.json_in(batches[number]):
                if type(item) is list and item[0] in definitions:
                    items.append(value_in(definitions.pop(item[0])))
                items.append(
                    (item[0], from_json(item[1])) if type(item) is list else from_json(item)
                )
            into += expander.expand(items)
            record.batches = number + 1

    try:
        read(first, record.first)
        if latest and latest.start != first.stop:
            record.tally = value_in(tallies[latest.start])
        read(latest, record.latest if record.tally else record.first)
    except Exception:  # a definition is lost, for example
        record.cut = True
