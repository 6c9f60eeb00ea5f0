"""What lesson 05 says about PyTorch, where no cell shows it."""

import io
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn, serialization
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler

from ddplab import LaunchError, launch
from ddplab.trace.events import DDP_BUFFER_BROADCAST

pytestmark = pytest.mark.lessons


def reads(size, ranks, **options):
    samplers = (
        DistributedSampler(range(size), ranks, rank, shuffle=False, **options)
        for rank in range(ranks)
    )
    return [index for sampler in samplers for index in sampler]


def test_padding_moves_an_accuracy_by_less_than_ranks_over_samples():
    for size in range(1, 25):
        for ranks in range(1, 9):
            for hits in range(size + 1):
                accuracy = (torch.tensor(reads(size, ranks)) < hits).float().mean()
                assert abs(accuracy - hits / size) < ranks / size


def test_the_key_of_the_padded_accuracy():
    hits = [index not in (1, 6) for index in reads(10, 4)]
    assert 100 * sum(hits) / len(hits) == 75


@pytest.mark.parametrize(
    ("layer", "gradients", "passes_that_broadcast"),
    [(nn.BatchNorm1d(2), True, 3), (nn.BatchNorm1d(2), False, 1), (nn.Linear(2, 2), False, 0)],
)
def test_buffers_are_broadcast_after_a_pass_with_gradients(layer, gradients, passes_that_broadcast):
    def validate():
        model = DDP(layer)
        model(torch.eye(2)).sum().backward()
        dist.barrier()
        model.eval()
        with torch.set_grad_enabled(gradients):
            for _ in range(3):
                model(torch.eye(2))

    calls = launch(validate).trace[0]
    calls = calls[[call.op for call in calls].index("barrier") :]
    sent = [c for c in calls if c.origin == DDP_BUFFER_BROADCAST and c.dtype == "float32"]
    assert len(sent) == passes_that_broadcast


@pytest.mark.slow
def test_a_broadcast_against_an_all_reduce_hangs_in_plain_pytorch():
    def validate():
        dist.init_process_group("gloo", timeout=timedelta(seconds=5))
        model = DDP(nn.BatchNorm1d(2))
        for _ in range(2):
            model(torch.eye(2)).sum().backward()
        if dist.get_rank() == 0:
            with torch.no_grad():
                model.eval()(torch.eye(2))
        dist.all_reduce(torch.tensor(1))

    with pytest.raises(LaunchError) as failure:
        launch(validate, init=False, diagnose=False)
    assert "Timed out" in str(failure.value)


@pytest.mark.slow
def test_a_ragged_gather_aborts_or_hangs_in_plain_pytorch():
    def gather():
        dist.init_process_group("gloo", timeout=timedelta(seconds=5))
        own = torch.zeros(3 - 2 * dist.get_rank())
        dist.all_gather([torch.empty_like(own) for _ in range(2)], own)

    with pytest.raises(LaunchError) as failure:
        launch(gather, init=False, diagnose=False)
    text = "\n".join([str(failure.value), *failure.value.run.output])
    assert "op.preamble.length <= op.nbytes" in text or "Timed out" in text


def saved_from(location, monkeypatch, save=torch.save):
    """A file with the note that a GPU's tensor would get."""
    file = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "location_tag", lambda storage: location)
        save(torch.ones(2), file)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    ("save", "load", "expected"),
    [
        (torch.save, torch.load, "cuda:1"),
        (pickle.dump, pickle.load, "cuda:1"),  # as in all_gather_object
        (torch.save, lambda file: torch.load(file, map_location="cpu"), "cpu"),
        (torch.save, lambda file: torch.load(file, map_location="cuda:3"), "cuda:3"),
    ],
)
def test_a_load_asks_for_the_saved_device_unless_it_is_mapped(save, load, expected, monkeypatch):
    file, asked = saved_from("cuda:1", monkeypatch, save), []

    def restore(storage, location):
        asked.append(location)
        return storage

    monkeypatch.setattr(serialization, "default_restore_location", restore)
    load(file)
    assert asked == [expected]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_file_from_a_gpu_fails_to_load_without_one(monkeypatch):
    with pytest.raises(RuntimeError, match="deserialize object on a CUDA device"):
        torch.load(saved_from("cuda:0", monkeypatch))


def test_a_state_dict_does_not_carry_the_mode():
    model = nn.BatchNorm1d(2)
    model.load_state_dict(nn.BatchNorm1d(2).eval().state_dict())
    assert model.training


def test_a_scheduler_fed_local_losses_parts_the_replicas_without_an_error():
    def train():
        model = DDP(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for epoch in range(4):
            optimizer.zero_grad()
            model(torch.ones(1) + dist.get_rank()).backward()
            optimizer.step()
            scheduler.step(10 + epoch if dist.get_rank() else 10 - epoch)
        return model.module.weight.item()

    first, second = launch(train, quiet=True).results
    assert first != second
