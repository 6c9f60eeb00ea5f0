"""Each error is really raised, so a pattern can't drift from PyTorch's wording."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.programs import failure


class Twice(nn.Linear):
    def forward(self, x):
        for _ in range(2):
            x = checkpoint(super().forward, x, use_reentrant=True)
        return x


def use_a_parameter_twice():
    model = DDP(nn.Sequential(linear(), Twice(1, 1)))
    model(torch.ones(1)).backward()


def rejoin(backend):
    dist.destroy_process_group()
    dist.init_process_group(backend)


class AsksForItsRank(list):
    def __getitem__(self, index):
        return dist.get_rank()


def ask_in_a_spawned_worker():
    list(DataLoader(AsksForItsRank([0]), num_workers=1, multiprocessing_context="spawn"))


def linear():
    return nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (use_a_parameter_twice, "two gradients"),
        (lambda: DDP(linear()).load_state_dict(linear().state_dict()), "expects the prefix"),
        (lambda: DDP(linear()).weight, "on model.module"),
        (lambda: DDP(nn.Linear(1 + dist.get_rank(), 1)), "built different models"),
        (lambda: DDP(nn.Linear(1, 1, bias=dist.get_rank() == 0)), "built different models"),
        (lambda: DDP(linear(), device_ids=[0]), "leave device_ids out"),
        (lambda: dist.destroy_process_group() or dist.get_rank(), "must join the group first"),
        (lambda: dist.init_process_group("gloo"), "has joined already"),
        (lambda: rejoin("mpi"), "lacks that backend"),
        (lambda: rejoin("cuda"), "not a device"),
        (lambda: torch.ones(1).cuda(), "asks for a GPU"),
        (lambda: rejoin("nccl"), "--simulated-gpus"),
        (lambda: torch.cuda.set_device(0), "--simulated-gpus"),
        (lambda: torch.ones(1).to(0), "--simulated-gpus"),
        (lambda: torch.cuda.Event().record(), "--simulated-gpus"),
        (lambda: torch.Generator("cuda"), "--simulated-gpus"),
        *[(lambda: dist.ProcessGroupNCCL, "can't be simulated")] * (not dist.is_nccl_available()),
        (lambda: DDP(nn.SyncBatchNorm(1)), "SyncBatchNorm needs GPUs"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), "Take shuffle=True off"),
        (lambda: DataLoader([1]).sampler.set_epoch(1), "no DistributedSampler"),
        (lambda: dist.all_reduce(1.5), "Collectives move tensors"),
    ],
)
def test_a_common_error_is_explained(mistake, words):
    assert words in failure(mistake).diagnosis.advice


def test_a_gpu_that_the_node_lacks_is_explained():
    error = failure(lambda: torch.cuda.set_device(dist.get_rank()), nodes=2, simulated_gpus=1)
    assert "local rank" in error.diagnosis.advice


@pytest.mark.slow
def test_a_spawned_worker_that_asks_for_its_rank_is_explained():
    error = failure(ask_in_a_spawned_worker, world_size=1)
    assert "loader worker is never in the group" in error.diagnosis.advice


def test_other_errors_get_no_guess():
    assert failure(lambda: 1 / 0).diagnosis.advice == ""


def test_a_distributed_checkpoints_error_gives_its_cause_once_and_no_frames(tmp_path):
    def load_another_key():
        import torch.distributed.checkpoint as dcp

        dcp.save({"saved": torch.ones(1)}, checkpoint_id=tmp_path)
        dcp.load({"wanted": torch.ones(1)}, checkpoint_id=tmp_path)

    error = failure(load_another_key)
    assert error.diagnosis.cause == (
        "Ranks 0 and 1 raised CheckpointException: "
        "RuntimeError: Missing key in checkpoint state_dict: wanted."
    )
    assert "(RANK 1)" in error.tracebacks[0]
