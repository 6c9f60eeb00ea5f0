"""Mistake: one seed on every rank, with well-sharded data. Truth: every rank draws the same
noise and dropout masks at every step, so the global batch holds one rank's randomness; the
returned sums should differ.
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    torch.manual_seed(7)
    data = TensorDataset(torch.randn(64, 4))
    model = DDP(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 4)))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    drawn = 0.0
    for (x,) in DataLoader(data, 8, sampler=DistributedSampler(data)):
        noise = torch.randn_like(x)
        drawn += noise.sum().item()
        opt.zero_grad()
        (model(x + noise) - noise).pow(2).mean().backward()
        opt.step()
    return {"noise_sum": drawn}
