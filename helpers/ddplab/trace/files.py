"""What a rank reports about the files that it writes and reads."""

from dataclasses import dataclass

from ddplab.trace.events import SourceLine
from ddplab.trace.observations import Observation

# The default group's generation and position, which order events without a clock. It is None
# while there is no such group.
Moment = tuple[int, int] | None


@dataclass(frozen=True)
class FileWrite(Observation):
    """A file is being replaced. It is sent at the start, and again when it is `finished`."""

    path: str  # absolute, with links resolved
    node: str
    site: SourceLine | None
    time: float
    began: Moment
    in_turn: bool  # the rank has just read the file, or has signalled to some of the others
    finished: bool = False
    ended: Moment = None
    contents: int | None = None  # a checksum of what this rank wrote, in a line's first writes


@dataclass(frozen=True)
class LastRead(Observation):
    """The last file that a rank opened to read, or the last that it didn't find."""

    path: str
    name: str  # as the program gave it
    node: str
    moment: Moment
    missing: bool
