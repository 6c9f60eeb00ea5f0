"""A training script for torchrun or srun, with a fault that its first argument chooses."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def spin():
    while True:
        time.sleep(0.05)  # spinning


def main(fault, timeout=600, steps=5):
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", rank=rank, world_size=size)
    other = dist.new_group()
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * (1 + rank * ("drift" in fault)))
    for group in (dist.group.WORLD, other):
        group.set_timeout(timedelta(seconds=float(timeout)))
    first_start = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    for step in range(int(steps)):
        if step == 3 and rank == 1 and first_start:
            if fault == "spin":
                spin()
            elif fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "segfault":
                ctypes.string_at(0)
            elif fault == "raise":
                raise KeyError("label")
        optimizer.zero_grad()
        model(torch.randn(8, 4)).pow(2).mean().backward()
        optimizer.step()
    if "deadlock" in fault:
        dist.all_reduce(torch.zeros(1), group=other if rank == 0 else None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
