"""`launch` and the doctor, on a machine with a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddplab import launch
from ddplab.checkup.examination import gpus

pytestmark = pytest.mark.slow


def test_a_rank_on_nccl_trains_and_its_results_come_back_on_the_cpu():
    def step():
        model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).cuda())
        model(torch.ones(2, 3, device="cuda")).sum().backward()
        gradient = model.module.weight.grad
        return dist.get_backend(), gradient.device.type, gradient, model

    run = launch(step, world_size=1, backend="nccl")
    ((backend, device, gradient, model),) = run.results
    assert (backend, device) == ("nccl", "cuda")
    assert gradient.is_cpu and gradient.tolist() == [[2, 2, 2]]
    assert model.weight.is_cpu
    assert run.trace[0][-1].origin == "DDP's gradient sync"
    assert (run.findings, run.unwatched) == ([], [])


def test_more_ranks_than_gpus_are_refused():
    count = torch.cuda.device_count()
    with pytest.raises(RuntimeError, match=f"{count + 1} wanted, {count} visible"):
        launch(int, world_size=count + 1, backend="nccl")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_ranks_on_gloo_see_no_gpu_even_if_the_caller_uses_it(start_method):
    held = torch.ones(2, device="cuda")

    def look():
        model = DistributedDataParallel(torch.nn.Linear(3, 1))
        model(torch.ones(3)).backward()
        torch.optim.AdamW(model.parameters()).step()
        return torch.cuda.is_available(), torch.cuda.device_count()

    assert launch(look, start_method=start_method).results == [(False, 0)] * 2
    assert held.sum() == 2


def test_an_argument_on_the_gpu_reaches_ranks_on_the_cpu():
    model = torch.nn.Linear(2, 1).cuda()
    run = launch(lambda x: (x.tolist(), model.weight.is_cpu), torch.ones(2, device="cuda"))
    assert run.results == [([1, 1], True)] * 2


def test_the_doctor_finds_the_gpu_and_tries_nccl():
    remarks = {remark.topic: remark for remark in gpus(1)}
    assert torch.cuda.get_device_name() in remarks["GPUs"].text
    assert remarks["All-reduce"].status == "ok" and "nccl" in remarks["All-reduce"].text.lower()
    too_many = {remark.topic: remark.status for remark in gpus(torch.cuda.device_count() + 1)}
    assert too_many["Ranks"] == "problem" and "All-reduce" not in too_many
