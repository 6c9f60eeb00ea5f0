"""What a rank reports about the tensors that it gives to collectives."""

from dataclasses import dataclass
from typing import Literal

from ddplab.trace.events import SourceLine
from ddplab.trace.observations import Observation


@dataclass(frozen=True)
class Followed(Observation):
    """The tensors of a line's first calls are followed, until the wait or into backward."""

    until: Literal["wait", "backward"]
    site: SourceLine | None


@dataclass(frozen=True)
class EarlyUse(Observation):
    """A tensor was used before the asynchronous call that has it was waited for."""

    op: str
    call_site: SourceLine | None
    use: Literal["read", "write"]
    use_site: SourceLine | None
    overtaken: bool  # a later call of the group was waited for, which only NCCL makes enough


@dataclass(frozen=True)
class InGraph(Observation):
    """A collective was given a tensor of the autograd graph, and a backward pass followed."""

    op: str
    call_site: SourceLine | None
    backward: Literal["through", "around"]
    backward_site: SourceLine | None
