"""Mistake: gradients are summed by hand with async_op=True and used without wait(). Truth: the
division and the step race with the sum; the returned weight sums should be equal.
"""

import torch
import torch.distributed as dist
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Linear(64, 64)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(6):
        opt.zero_grad()
        model(torch.randn(8, 64)).pow(2).mean().backward()
        for p in model.parameters():
            dist.all_reduce(p.grad, async_op=True)
            p.grad /= dist.get_world_size()
        opt.step()
    dist.barrier()
    return {"weight_sum": model.weight.sum().item()}
