"""A plain torchrun script that trains when it is told to, and says how long its steps took.

Its arguments are the batch size and a folder with two named pipes. For each line in `go`, it
trains for an epoch, and rank 0 writes the mean step to `times`, in ms.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
batch, folder = int(sys.argv[1]), Path(sys.argv[2])
size = 100 * batch * dist.get_world_size()
data = TensorDataset(torch.randn(size, 64), torch.randint(10, (size,)))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=batch, sampler=sampler)
hidden = [layer for _ in range(3) for layer in (nn.Linear(320, 320), nn.ReLU())]
model = DDP(nn.Sequential(nn.Linear(64, 320), nn.ReLU(), *hidden, nn.Linear(320, 10)))
# Far too small to learn with, so that every epoch does the same arithmetic.
optimizer = torch.optim.Adam(model.parameters(), lr=1e-7)


def train(epoch: int) -> float:
    dist.barrier()
    began = time.perf_counter()
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return 1000 * (time.perf_counter() - began) / len(loader)


if dist.get_rank() == 0:
    with (folder / "go").open() as go, (folder / "times").open("w") as times:
        for line in go:
            dist.broadcast(torch.tensor(int(line)), 0)
            print(train(int(line)), file=times, flush=True)
    dist.broadcast(torch.tensor(-1), 0)
else:
    epoch = torch.tensor(0)
    while dist.broadcast(epoch, 0) or epoch >= 0:
        train(int(epoch))
dist.barrier()
dist.destroy_process_group()
