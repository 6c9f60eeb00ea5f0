"""Simulated GPUs: a rank chooses devices as on a real node, while its tensors stay on the CPU.

There are two kinds. A function under `launch` practises placement: its requests are recorded,
`.device` tells the truth, and all else is refused (`requests`). A script under `ddplab run` gets as
much of CUDA and NCCL as a CPU can give (`dry_run`). PyTorch's own code sees no GPU in either.
"""

from collections.abc import Callable
from typing import Any

from ddplab.instrument.simulated_gpus import dry_run, requests
from ddplab.trace.sites import Sites


def simulate(count: int, send: Callable[[Any], None], sites: Sites, is_script: bool) -> None:
    """Give this process's node `count` simulated GPUs. Call it once."""
    (dry_run if is_script else requests).install(count, send, sites)
