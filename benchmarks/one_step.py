"""The job that every launcher is timed on: one DDP step. Run as a script, it expects torchrun."""

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, by DDP, it would keep the group alive
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def step() -> None:
    model = DDP(nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 16)).sum().backward()
    optimizer.step()


def join_and_step(rank: int = -1, world_size: int = -1, init_method: str = "env://") -> None:
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    join_and_step()
