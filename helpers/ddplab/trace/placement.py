"""What a rank of a script reports about its simulated GPUs. A `gpu` counts within its node."""

from dataclasses import dataclass
from typing import Literal

from ddplab.trace.events import SourceLine
from ddplab.trace.observations import Observation


@dataclass(frozen=True)
class UsedGpu(Observation):
    """The first time that a rank used a GPU in one way.

    It put a tensor there, loaded a checkpoint there, wrapped a model that is there, or made a
    collective there on the NCCL group that `group` names.
    """

    node: int
    gpus_on_node: int
    gpu: int
    how: Literal["tensor", "load", "model", "nccl"]
    site: SourceLine | None
    by_default: bool = False  # it is the current device, which the rank never chose
    group: str | None = None


@dataclass(frozen=True)
class WrongDevice(Observation):
    """A call that CUDA or NCCL would reject, and the devices of its tensors. None is the CPU."""

    rule: Literal["one-device", "nccl-needs-gpu", "needs-cpu"]
    operation: str
    gpus: tuple[int | None, ...]
    site: SourceLine | None


@dataclass(frozen=True)
class RanUncompiled(Observation):
    """The script called `torch.compile`, whose result ran as plain PyTorch."""
