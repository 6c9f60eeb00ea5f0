"""No mistake: PyTorch's own post-local SGD, which averages the parameters every 4 steps.
Truth: the replicas are meant to differ between averages, and training needn't end on one.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP


def main():
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Linear(4, 1))
    alone, _ = dist.new_subgroups(1)
    model.register_comm_hook(PostLocalSGDState(None, alone, 2), post_localSGD_hook)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    opt = PostLocalSGDOptimizer(inner, PeriodicModelAverager(period=4, warmup_steps=2))
    for _ in range(20):
        opt.zero_grad()
        model(torch.randn(8, 4)).pow(2).mean().backward()
        opt.step()
    return {"weight_sum": model.module.weight.sum().item()}
