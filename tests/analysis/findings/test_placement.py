"""Mistakes of placement on simulated GPUs are found, and right programs are left alone."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

from ddplab import LaunchError, launch
from tests.instrument.dry_runs import dry_run, join, placement


def local_rank():
    return int(os.environ["LOCAL_RANK"])


def summary(finding):
    return finding.kind, finding.level, finding.ranks, finding.evidence[0].site.text


def all_on_the_first_gpu(backend):
    dist.init_process_group(backend)
    model = nn.Linear(1, 1).cuda()
    DDP(model)


def test_every_rank_on_one_gpu_is_a_bug_under_nccl():
    (found,) = placement(dry_run(all_on_the_first_gpu, "nccl"))
    assert summary(found) == ("shared-gpu", "bug", (0, 1), "model = nn.Linear(1, 1).cuda()")
    assert "cuda:0 (simulated)" in str(found) and "set_device" in found.advice


def test_under_gloo_it_is_a_caution():
    (found,) = placement(dry_run(all_on_the_first_gpu, "gloo"))
    assert summary(found)[:3] == ("shared-gpu", "caution", (1,))


def test_launch_gets_no_such_finding():
    run = launch(all_on_the_first_gpu, "gloo", init=False, simulated_gpus=2)
    assert (run.findings, [text for text in run.checked if "placement" in text]) == ([], [])


def test_objects_go_through_the_current_device():
    def gather():
        dist.init_process_group("nccl")
        DDP(nn.Linear(1, 1).to(local_rank()))
        dist.all_gather_object([None, None], 1)

    (found,) = placement(dry_run(gather))
    assert summary(found)[:3] == ("shared-gpu", "bug", (0, 1))
    assert "all_gather_object" in str(found) and "set_device" in found.advice


def test_each_call_that_cuda_would_reject_is_found_once_with_its_line():
    def mistakes():
        device = join()
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
        for batch in DataLoader(torch.ones(3, 2), num_workers=1):
            output = model(batch)
            F.mse_loss(output.detach() + 1, torch.ones(1, 2, device="cuda:0"))
        dist.all_reduce(torch.ones(1))
        torch.ones(1, device=device).numpy()
        return torch.ones(2)[torch.zeros(1, device=device).long()].item()

    caution, *bugs = sorted(placement(dry_run(mistakes)), key=lambda found: found.level == "bug")
    assert summary(caution)[:3] == ("shared-gpu", "caution", (1,))
    assert {summary(found)[2:] for found in bugs} == {
        ((1,), 'F.mse_loss(output.detach() + 1, torch.ones(1, 2, device="cuda:0"))'),
        ((0, 1), "output = model(batch)"),
        ((0, 1), "dist.all_reduce(torch.ones(1))"),
        ((0, 1), "torch.ones(1, device=device).numpy()"),
        ((0, 1), "return torch.ones(2)[torch.zeros(1, device=device).long()].item()"),
    }
    assert len(bugs) == 5 and all("simulated" in str(found) for found in bugs)


def test_a_batch_on_another_gpu_and_a_checkpoint_loaded_onto_it(tmp_path):
    def resume():
        model = nn.Linear(1, 1).to(join())
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), tmp_path / "model.pt")
        dist.barrier()
        model.load_state_dict(torch.load(tmp_path / "model.pt"))
        model(torch.ones(1).to("cuda:0"))

    assert [summary(found) for found in placement(dry_run(resume))] == [
        ("wrong-device", "bug", (1,), 'model(torch.ones(1).to("cuda:0"))'),
        (
            "wrong-device",
            "caution",
            (1,),
            'model.load_state_dict(torch.load(tmp_path / "model.pt"))',
        ),
    ]


def test_ranks_that_draw_the_same_numbers_on_their_gpus_are_still_noticed():
    def train():
        device = join()
        torch.manual_seed(0)
        model = DDP(nn.Linear(1, 1).to(device))
        for _ in range(6):
            model(torch.randn(1, device=device)).backward()

    run = dry_run(train)
    assert "same-random-numbers" in [found.kind for found in run.findings]
    assert run.unwatched == []


def test_a_call_that_the_simulation_cannot_reach_is_not_told_to_simulate():
    def scripted():
        join()
        torch.jit.CompilationUnit("def f():\n return torch.ones(1, device='cuda')\n").f()

    with pytest.raises(LaunchError) as failure:
        dry_run(scripted, world_size=1)
    assert "such as TorchScript" in failure.value.diagnosis.advice


def cpu_tensors_that_cuda_accepts():
    device = join()
    x = torch.ones(2, 3, 4, device=device)
    assert (x[torch.tensor([1])] * torch.tensor(2.0)).is_cuda
    x.copy_(torch.zeros(2, 3, 4))
    (torch.empty(2, 3, 4).copy_(x) + torch.ones(4)).numpy()
    packed = pack_padded_sequence(x, torch.tensor([2, 3]), batch_first=True, enforce_sorted=False)
    output, lengths = pad_packed_sequence(nn.LSTM(4, 4).to(device)(packed)[0])
    assert (output + x[0, 0]).is_cuda and (lengths + torch.ones(2)).tolist() == [3, 4]
    torch.ones(4).expand_as(x).numpy()
    number = torch.tensor(1, device=device)
    (torch.arange(number) + torch.ones(2)[number] + torch.ones(1).repeat(number)).numpy()
    torch.ones(1).add(torch.ones(1), alpha=number).numpy()
    model = DDP(nn.TransformerEncoderLayer(4, 2, 4).to(device), device_ids=[device])
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(src=torch.ones(2, 3, 4)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        state = optimizer.state_dict()
        state["state"] = {
            key: {name: value.cpu() for name, value in values.items()}
            for key, values in state["state"].items()
        }
        optimizer.load_state_dict(state)
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad + optimizer.state[parameter]["exp_avg"])


def one_visible_gpu_each():
    os.environ["CUDA_VISIBLE_DEVICES"] = str(local_rank())
    assert torch.cuda.device_count() == 1
    all_on_the_first_gpu("nccl")


def two_gpus_each():
    dist.init_process_group("nccl")
    first, second = 2 * local_rank(), 2 * local_rank() + 1
    model = nn.Sequential(nn.Linear(1, 1).to(first), nn.Linear(1, 1).to(second))
    model[1].register_forward_pre_hook(lambda layer, args: args[0].to(second))
    DDP(model)(torch.ones(1).to(first)).backward()


@pytest.mark.parametrize(
    ("program", "cluster"),
    [
        (cpu_tensors_that_cuda_accepts, {}),
        (one_visible_gpu_each, {}),
        (two_gpus_each, {"gpus": 4}),
        (lambda: all_on_the_first_gpu("nccl"), {"nodes": 2, "gpus": 1}),
        (lambda: all_on_the_first_gpu("gloo"), {"gpus": 1}),
    ],
)
def test_a_right_program_gets_no_finding(program, cluster):
    run = dry_run(program, **cluster)
    assert placement(run) == []
    assert any("placement" in text for text in run.checked)
