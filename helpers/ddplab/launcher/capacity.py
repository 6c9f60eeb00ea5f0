"""The cores, memory and GPUs that this process may use."""

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP = Path("/sys/fs/cgroup")


class Capacity(NamedTuple):
    cores: int
    memory: int  # in bytes


def capacity() -> Capacity:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    memory = psutil.virtual_memory().total
    # A container sees all of its host's cores and memory. Where it has no limit, these say "max".
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int((CGROUP / "memory.max").read_text()))
    return Capacity(cores, memory)


def real_gpus() -> int:
    """The CUDA devices that PyTorch sees. It takes seconds to ask."""
    import torch

    return torch.cuda.device_count()
