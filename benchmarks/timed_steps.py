"""A plain torchrun script that trains when it is told to, and says how long its steps took.

Its arguments are the batch size and a folder of named pipes. Each line in a rank's `go` is a number
of steps to take, after which rank 0 writes their mean to `times`, in ms.
"""

import itertools
import sys
import time
from collections.abc import Iterator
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


def batches() -> Iterator[list[torch.Tensor]]:
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


stream = batches()
with (folder / f"go{dist.get_rank()}").open() as go:
    times = (folder / "times").open("w") if dist.get_rank() == 0 else None
    for line in go:
        began = time.perf_counter()
        for inputs, targets in itertools.islice(stream, int(line)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        if times:
            print(1000 * (time.perf_counter() - began) / int(line), file=times, flush=True)
