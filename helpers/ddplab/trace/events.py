"""The events that a rank sends about its communication and its end, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Rank = int
Shape = tuple[int, ...]
Record = TypeVar("Record")

POINT_TO_POINT = ("send", "recv")
GROUP_CREATION = ("init_process_group", "new_group")

# Values of `Call.origin` for the calls that DDP makes by itself.
DDP_CONSTRUCTION = "DDP's construction"
DDP_BUFFER_BROADCAST = "DDP's buffer broadcast in forward"
DDP_BUCKET_REBUILD = "DDP's bucket rebuild"
DDP_GRADIENT_SYNC = "DDP's gradient sync"
DDP_ORIGINS = (DDP_CONSTRUCTION, DDP_BUFFER_BROADCAST, DDP_BUCKET_REBUILD, DDP_GRADIENT_SYNC)
# Values of `Call.origin` for PyTorch's other features.
JOIN = "Join"
ZERO = "ZeroRedundancyOptimizer"
FSDP = "FSDP"
DISTRIBUTED_CHECKPOINT = "distributed checkpoint"


def copy_with(record: Record, changes: dict[str, Any]) -> Record:
    """`dataclasses.replace` in a tenth of the time, for what comes in every step."""
    copy = object.__new__(type(record))
    object.__setattr__(copy, "__dict__", record.__dict__ | changes)
    return copy


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's code. In a notebook, `file` is a name such as "Cell 7"."""

    file: str
    line: int
    text: str
    in_cell: bool = False

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.in_cell else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Group:
    """A process group. `generation` counts how often the default group was made before."""

    name: str
    ranks: tuple[Rank, ...]
    generation: int = 0

    def __str__(self) -> str:
        return "the default group" if self.name == "0" else f"the group {list(self.ranks)}"


@dataclass(frozen=True)
class Call:
    """One collective, send or recv, as one rank issued it.

    Times are seconds since the launch began. Ranks are always global ranks.
    """

    rank: Rank
    index: int  # among all of this rank's calls, from 0
    op: str
    group: Group
    position: int = 0  # among this rank's collectives on the group, from 1; otherwise 0
    shapes: tuple[Shape, ...] = ()  # of what this rank contributes (receives, in recv and scatter)
    dtype: str | None = None
    bytes: int = 0
    common_shapes: tuple[Shape, ...] = ()  # the shapes that all ranks must agree on
    peer: Rank | None = None  # the root of a collective, or the other end of a send or recv
    tag: int = 0
    reduction: str | None = None
    site: SourceLine | None = None
    origin: str | None = None  # what made the call, where the line doesn't make it directly
    library: str | None = None  # the installed library's function that made it, if one did
    in_backward: bool = False
    synced_steps: int = 0  # backward passes so far in which DDP synchronised gradients
    start: float = 0.0
    waited: float | None = None  # when the rank began to wait for it
    end: float | None = None  # when that wait was over

    @property
    def is_object_collective(self) -> bool:
        """Whether it is part of a call such as `all_gather_object`, which `origin` then names."""
        return (self.origin or "").endswith(("_object", "_object_list"))

    def finished(self, waited: float, end: float) -> "Call":
        return copy_with(self, {"waited": waited, "end": end})


@dataclass(frozen=True)
class Outlined:
    """From here on, DDP's buckets may be reported a moment after they are sent, and not before."""

    first_bucket: Call


@dataclass(frozen=True)
class Unlisted:
    """So many backward passes in outline have ended well, and their buckets won't be reported.

    The last of those buckets was at `position` in its group.
    """

    passes: int
    group: Group
    position: int


@dataclass(frozen=True)
class Started:
    """The rank is up, and about to join the group and run the function."""

    pid: int


@dataclass(frozen=True)
class Waiting:
    """The rank can do nothing more until these calls of its own are complete."""

    indices: tuple[int, ...]
    time: float


@dataclass(frozen=True)
class Resumed:
    """The wait is over. The calls are not complete if it ended in an error."""

    time: float
    complete: bool = True


@dataclass(frozen=True)
class Returned:
    """The function returned; `value` is its pickled result."""

    value: bytes


Error = TypeVar("Error", bound=BaseException)


@dataclass(frozen=True)
class Refusal:
    """Why ddplab itself raised an error in a rank. `gpu` is the one that was asked for."""

    reason: Literal["no-store", "no-group", "no-such-gpu", "wrong-device-ids", "needs-real-gpu"]
    gpu: int | None = None

    def attach(self, error: Error) -> Error:
        """`error`, marked. It keeps the type that PyTorch would have raised."""
        vars(error)["ddplab_refusal"] = self
        return error

    @staticmethod
    def of(error: BaseException) -> "Refusal | None":
        return vars(error).get("ddplab_refusal")


@dataclass(frozen=True)
class Raised:
    """The function raised. `stack` holds the user's own lines, innermost first."""

    type: str
    message: str
    stack: tuple[SourceLine, ...]
    traceback: str = ""
    refusal: Refusal | None = None
    library: str | None = None  # the installed library's function that it came from, if any


@dataclass(frozen=True)
class Died:
    """The process ended without a result. A negative `code` is a signal.

    When a rank's pipe closes, the launcher adds one with no code, and another once it has the code.
    """

    code: int | None = None
    site: SourceLine | None = None


Ending = Returned | Raised | Died


@dataclass(frozen=True)
class Stopped:
    """The launcher gave up on the rank: after `seconds` or, if that is None, at an interrupt."""

    seconds: float | None
    site: SourceLine | None = None  # the line that the rank was at
    library: str | None = None  # the installed library's function that it was in, if any


@dataclass(frozen=True)
class GpuRequest:
    """Something that a rank asked of the simulated GPUs. `gpu` counts within its node."""

    action: str
    gpu: int | None
    site: SourceLine | None


@dataclass(frozen=True)
class Unwatched:
    """ddplab's own code failed in the rank, which goes on without this part being watched."""

    part: str
    error: str


COMMUNICATION = "communication"  # the part without which no hang can be diagnosed

_InOutline = Outlined | Unlisted
Event = Started | Call | Waiting | Resumed | Ending | Stopped | GpuRequest | Unwatched | _InOutline
