"""Which rank of which job this process is, from the variables that its launcher has set."""

from collections.abc import Mapping
from typing import NamedTuple


class Identity(NamedTuple):
    rank: int
    world_size: int
    job: str
    restarts: int
    node: int


def identity(environment: Mapping[str, str]) -> Identity:
    """torchrun's variables come first: under `srun torchrun`, Slurm's describe the agent."""
    get = environment.get
    if get("RANK") and get("WORLD_SIZE"):
        names = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "GROUP_RANK")
        job = f"{get('TORCHELASTIC_RUN_ID', 'none')} at port {get('MASTER_PORT', 'none')}"
    elif get("SLURM_PROCID") and get("SLURM_STEP_NUM_TASKS"):  # a batch script has only the first
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_RESTART_COUNT", "SLURM_NODEID")
        job = f"Slurm {get('SLURM_JOB_ID')}.{get('SLURM_STEP_ID')}"
    else:
        raise ValueError(
            "Nothing says which rank this is. Start it with torchrun or srun, or set RANK and "
            "WORLD_SIZE."
        )
    for name in names:
        if not (get(name) or "0").isdecimal():
            raise ValueError(f"{name} must be a whole number, not {get(name)!r}.")
    rank, world_size, restarts, node = (int(get(name) or "0") for name in names)
    if rank >= world_size:
        raise ValueError(f"{names[0]} is {rank}, but {names[1]} is only {world_size}.")
    return Identity(rank, world_size, job[:200], restarts, node)
