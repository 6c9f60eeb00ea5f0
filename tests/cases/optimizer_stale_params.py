"""Mistake: the optimizer is built before sharding replaces the parameters. Truth: it steps
tensors that the model no longer uses, so nothing is learnt; the returned change should be
above 0.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    start = model.weight.detach().clone()
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(4):
        opt.zero_grad()
        model(torch.randn(8, 4)).pow(2).mean().backward()
        opt.step()
    return {"change": (model.weight.full_tensor() - start).norm().item()}
