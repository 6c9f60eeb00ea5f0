"""Small pieces that the programs in these tests are built from."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import TensorDataset

from ddplab import launch


def dataset(size=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(size, 3, generator=generator), torch.arange(size) % 7.0)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def wrapped(lr=0.01, **options):
    model = DDP(network(), **options)
    return model, torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)


def step(model, optimizer, inputs=None):
    optimizer.zero_grad()
    model(torch.randn(4, 3) if inputs is None else inputs).square().mean().backward()
    optimizer.step()


def train(loader, epochs=1, set_epoch=True, trainer=None):
    model, optimizer = trainer or wrapped()
    for epoch in range(epochs):
        if set_epoch and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for inputs, _ in loader:
            step(model, optimizer, inputs)


def take_steps(steps):
    """Each rank takes its own number of steps, and then meets the others."""
    model, optimizer = wrapped()
    for _ in range(steps[dist.get_rank()]):
        step(model, optimizer)
    dist.barrier()


def findings_of(run):
    """The findings of a run in which nothing of ours failed."""
    assert run.unwatched == []
    return run.findings


def only_finding(fn, kind, world_size=2, level="bug", **options):
    (finding,) = findings_of(launch(fn, world_size=world_size, **options))
    assert (finding.kind, finding.level) == (kind, level)
    return str(finding)


def lines_of(finding):
    """The code of each row of a finding's evidence."""
    return [row.site.text for row in finding.evidence]
