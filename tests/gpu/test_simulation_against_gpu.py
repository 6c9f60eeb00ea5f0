"""A simulated GPU answers as the real one does, and reports what the real one rejects."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ddplab import launch
from tests.instrument.dry_runs import dry_run, join, placement

pytestmark = pytest.mark.slow


def saved_and_loaded(**options):
    file = io.BytesIO()
    torch.save(torch.ones(2).cuda(), file)
    file.seek(0)
    return torch.load(file, **options)


def under_autocast(**options):
    with torch.autocast("cuda", **options):
        product = nn.Linear(2, 2).cuda()(torch.ones(1, 2).cuda())
        return product.dtype, product.softmax(1).dtype, product.sum().dtype


def averaged():
    value = torch.full((2,), 3.0, device="cuda")
    dist.all_reduce(value, dist.ReduceOp.AVG)
    return value.tolist()


ANSWERS = {
    "a move": lambda: torch.ones(2).to("cuda").device,
    "a result": lambda: (torch.ones(2).cuda() * 2).sum().device,
    "a scalar from the CPU": lambda: (torch.ones(2).cuda() + torch.tensor(1.0)).device,
    "indices from the CPU": lambda: torch.ones(2).cuda()[torch.tensor([0])].device,
    "like": lambda: torch.zeros_like(torch.ones(2).cuda()).is_cuda,
    "a move copies": lambda: (x := torch.ones(2)).cuda().add_(1).tolist() == x.tolist(),
    "no move": lambda: (x := torch.ones(2).cuda()).cuda() is x,
    "type": lambda: torch.ones(2).cuda().type(),
    "pinned": lambda: torch.ones(2).pin_memory().is_pinned(),
    "a module": lambda: nn.BatchNorm1d(2).cuda().running_mean.device,
    "a generator": lambda: torch.Generator("cuda").device.type,
    "a checkpoint": lambda: saved_and_loaded().device,
    "map_location": lambda: saved_and_loaded(map_location="cpu").device,
    "float16": under_autocast,
    "bfloat16": lambda: under_autocast(dtype=torch.bfloat16),
    "the backend": lambda: str(dist.get_backend()),
    "an average": averaged,
    "the accelerator": lambda: torch.accelerator.current_accelerator().type,
}
MISTAKES = {
    "a sum": lambda: torch.ones(2).cuda() + torch.ones(2),
    "a layer": lambda: nn.Linear(2, 1).cuda()(torch.ones(1, 2)),
    "a loss": lambda: nn.functional.mse_loss(torch.ones(2).cuda(), torch.ones(2)),
    "numpy": lambda: torch.ones(2).cuda().numpy(),
    "pinning": lambda: torch.ones(2).cuda().pin_memory(),
    "a collective": lambda: dist.all_reduce(torch.ones(2)),
}


def simulated(probe):
    return dry_run(lambda: join() and probe(), world_size=1, gpus=1)


def test_the_answers_are_the_same():
    def ask():
        return {name: str(question()) for name, question in ANSWERS.items()}

    run = simulated(ask)
    assert run.results[0] == launch(ask, world_size=1, backend="nccl").results[0]
    assert placement(run) == []


def test_what_is_reported_is_what_a_gpu_rejects():
    def rejected():
        names = []
        for name, mistake in MISTAKES.items():
            try:
                mistake()
            except (RuntimeError, TypeError):
                names.append(name)
        return names

    assert launch(rejected, world_size=1, backend="nccl", diagnose=False).results == [[*MISTAKES]]
    for name, mistake in MISTAKES.items():
        found = placement(simulated(lambda mistake=mistake: mistake() is None))
        assert [finding.kind for finding in found] == ["wrong-device"], name
