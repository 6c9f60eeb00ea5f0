"""The format of the file that `ddplab.record` writes for a rank. docs/recording.md describes it.

After the first line, every line stands alone: a checksum, a stream's letter, the line's number in
that stream, and JSON. So a reader needn't know where the writer put it.
"""

import json
import re
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddplab.trace.encoding import from_json, to_json
from ddplab.trace.events import POINT_TO_POINT, Call, Ending, Rank, SourceLine

VERSION = 1
MAGIC = b"ddplab record "
SUFFIX = ".ddplab"

# The streams.
HEADER = b"h"
PULSE = b"p"  # one line, which is overwritten
DEFINITIONS = b"d"  # of shorthands, each under its own number
TRAFFIC = b"t"  # batches of calls, waits and spans: the first and the latest
TALLIES = b"c"  # under the number of the batch that comes next
OBSERVATIONS = b"o"  # the first of each kind
LATE_OBSERVATIONS = b"l"  # the latest of those that name their own moment
END = b"e"

PULSE_SECONDS = 1.0
PULSE_BYTES = 1024
FRONT_BYTES = 8192  # the header and the pulse are within these
LARGEST_FILE = 10 << 20

# What `json.dumps` builds anew for each call: `json_pieces(value, 0)` gives the text in pieces.
json_pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, to_json, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
)
_LINE = re.compile(rb"\n([0-9a-f]{8}) (([a-z]) (\d{1,18}) .*)")


@dataclass(frozen=True)
class Header:
    """Whose file this is. The rank's times are seconds since `began`."""

    rank: Rank
    world_size: int
    job: str  # the same on all ranks of an attempt, though another attempt may share it
    restarts: int  # as this node's agent counts them
    host: str
    node: int  # the agent's number
    pid: int
    cwd: str
    began: float  # by the host's clock
    created: float  # by the file system's clock, which the hosts may share


@dataclass(frozen=True)
class Pulse:
    """The latest sign that the process is alive, and how much the file should hold by then."""

    time: float
    site: SourceLine | None = None  # the main thread's line
    batches: int = 0
    observations: int = 0
    ended: bool = False
    left_out: tuple[str, ...] = ()  # the kinds of observation for which there was no more room
    failure: str | None = None  # why nothing more is written


@dataclass(frozen=True)
class Ended:
    """How the script ended, and whether its own handler of SIGTERM ended it."""

    ending: Ending
    time: float
    terminated: bool = False


class Channel(NamedTuple):
    """Calls that pair up by their order: a group's collectives, or one pair's sends and recvs."""

    generation: int
    group: str
    source: Rank | None = None  # None for collectives, and for a recv from anyone
    target: Rank | None = None
    tag: int = 0


def channel_of(call: Call) -> Channel:
    group = call.group
    if call.op not in POINT_TO_POINT:
        return Channel(group.generation, group.name)
    source, target = (call.rank, call.peer) if call.op == "send" else (call.peer, call.rank)
    return Channel(group.generation, group.name, source, target, call.tag)


@dataclass(frozen=True)
class Tally:
    """What a rank has done so far, so that its later calls can be paired without the earlier."""

    calls: dict[Channel, int]
    backward_passes: int
    whole: bool = True  # False if there were too many channels to count them all


def line_of(stream: bytes, number: int, value: Any) -> bytes:
    body = b"%b %d %b" % (stream, number, "".join(json_pieces(to_json(value), 0)).encode())
    return b"\n%08x %b\n" % (zlib.crc32(body), body)


def intact_lines(data: bytes) -> dict[bytes, dict[int, bytes]]:
    """The lines whose checksums are right, by stream and number."""
    streams: dict[bytes, dict[int, bytes]] = {}
    crc32 = zlib.crc32
    for checksum, body, stream, number in _LINE.findall(data):
        if crc32(body) == int(checksum, 16):
            streams.setdefault(stream, {})[int(number)] = body
    return streams


def json_in(body: bytes) -> Any:
    return json.loads(body.split(b" ", 2)[2].decode())


def value_in(body: bytes) -> Any:
    return from_json(json_in(body))
