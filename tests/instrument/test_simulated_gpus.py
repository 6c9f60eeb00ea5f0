"""Simulated GPUs record placement, fail as a real node would, and refuse everything else."""

import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import LaunchError, launch
from ddplab.gpus import simulated_gpu, where


def alone(fn, *args):
    return launch(fn, *args, world_size=1, simulated_gpus=3)


def requests(run, rank=0):
    return [(request.action, request.gpu) for request in run.gpu_requests[rank]]


def error_of(attempt):
    def tried():
        try:
            attempt()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return "no error"

    return alone(tried).results[0]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def test_each_rank_has_its_own_current_device_and_its_requests_have_lines():
    def choose():
        before = torch.cuda.current_device()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return before, torch.cuda.current_device(), torch.cuda.device_count()

    run = launch(choose, world_size=4, nodes=2, simulated_gpus=2)
    assert run.results == [(0, 0, 2), (0, 1, 2), (0, 0, 2), (0, 1, 2)]
    assert requests(run, 3) == [
        ("current_device", 0),
        ("set_device", 1),
        ("current_device", 1),
        ("device_count", None),
    ]
    assert run.gpu_requests[3][1].site.text.startswith("torch.cuda.set_device(")


def test_every_way_to_name_a_gpu():
    def spell():
        found = []
        for name in (2, "cuda:2", torch.device(2), torch.device("cuda", 2)):
            torch.cuda.set_device(0)
            found += [torch.ones(1).to(name), torch.ones(1).to(device=name)]
            found += [torch.ones(1).cuda(name), nn.Linear(1, 1).to(name)]
            torch.cuda.set_device(name)
            found += [torch.ones(1).to("cuda"), torch.ones(1).cuda(), nn.Linear(1, 1).cuda()]
        found.append(torch.ones(1).to(found[0]))
        return {simulated_gpu(value) for value in found}, isinstance(torch.device(2), torch.device)

    assert alone(spell).results == [({2}, True)]


def test_the_accelerator_names_mean_the_same():
    def choose():
        torch.accelerator.set_device_index(2)
        return (
            torch.accelerator.is_available(),
            torch.accelerator.device_count(),
            torch.accelerator.current_accelerator(),
            torch.accelerator.current_device_index(),
            torch.cuda.current_device(),
        )

    assert alone(choose).results == [(True, 3, torch.device("cuda"), 2, 2)]


def test_a_tensor_is_copied_a_model_moves_and_both_stay_on_the_cpu():
    def move():
        tensor, model = torch.ones(2), nn.Linear(2, 1)
        copy = tensor.to(1)
        assert model.cuda(1) is model and copy.to(1) is copy
        model(copy).backward()
        assert model.weight.grad.tolist() == [[1, 1]]
        assert copy.device.type == model.weight.device.type == "cpu"
        return [where(value) for value in (tensor, copy, model, copy.cpu())]

    run = alone(move)
    assert run.results == [["cpu", "cuda:1 (simulated)", "cuda:1 (simulated)", "cpu"]]
    assert requests(run) == [("to", 1), ("cuda", 1), ("cpu", None)]


def test_a_change_of_dtype_is_no_move():
    def cast():
        model = nn.BatchNorm1d(2).to(1).double().to(torch.float32).to(1, torch.float64)
        return where(model), model.running_mean.dtype, where(torch.ones(1).to(2).half())

    run = alone(cast)
    assert run.results == [("cuda:1 (simulated)", torch.float64, "cuda:2 (simulated)")]
    assert requests(run) == [("to", 1), ("to", 2)]


def test_a_half_moved_model_is_shown_as_one():
    def split():
        model = nn.Sequential(nn.Linear(1, 1).to(1), nn.Linear(1, 1)).to(torch.float64)
        return where(model), simulated_gpu(model), where(model.cpu())

    assert alone(split).results == [("cpu and cuda:1 (simulated)", None, "cpu")]


def test_map_location_is_recorded():
    def load():
        state = {"model": {"weight": torch.ones(1)}}
        loaded = [
            torch.load(saved(state), "cuda:2"),
            torch.load(f=saved(state), map_location=torch.device("cpu")),
        ]
        return [where(state["model"]["weight"]) for state in loaded]

    run = alone(load)
    assert run.results == [["cuda:2 (simulated)", "cpu"]]
    assert requests(run) == [("map_location", 2), ("map_location", None)]


def test_device_ids_is_recorded_and_ddp_still_averages():
    def step():
        gpu = dist.get_rank()
        model = DDP(nn.Linear(1, 1).to(gpu), device_ids=[gpu], output_device=gpu)
        model(torch.full((1, 1), 2.0 * gpu).to(gpu)).backward()
        return model.module.weight.grad.item()

    run = launch(step, simulated_gpus=2)
    assert run.results == [1, 1]
    assert requests(run, 1) == [("to", 1), ("device_ids", 1), ("wrap", 1), ("to", 1)]


NO_SUCH_GPU = {
    "set_device": lambda: torch.cuda.set_device(3),
    "to": lambda: torch.ones(1).to("cuda:3"),
    "cuda": lambda: nn.Linear(1, 1).cuda(3),
    "map_location": lambda: torch.load(saved(torch.ones(1)), map_location="cuda:3"),
    "device_ids": lambda: DDP(nn.Linear(1, 1).to(0), device_ids=[3]),
    "output_device": lambda: DDP(nn.Linear(1, 1).to(0), device_ids=[0], output_device=3),
}


@pytest.mark.parametrize("name", NO_SUCH_GPU)
def test_a_gpu_that_the_node_lacks_is_an_invalid_ordinal(name):
    assert "invalid device ordinal (simulated). This node has 3 GPUs" in error_of(NO_SUCH_GPU[name])


def test_the_global_rank_fails_on_the_second_node():
    with pytest.raises(LaunchError, match="invalid device ordinal") as failure:
        launch(lambda: torch.cuda.set_device(dist.get_rank()), nodes=2, simulated_gpus=1)
    assert failure.value.ranks == [1]


MISTAKES = {
    "a specified index": lambda: torch.cuda.set_device("cuda"),
    "Invalid device string": lambda: torch.cuda.set_device("1"),
    "must be cuda device": lambda: torch.ones(1).cuda("cpu"),
    "only work with": lambda: DDP(nn.Linear(1, 1), device_ids=[0]),
    "a single element": lambda: DDP(nn.Linear(1, 1).to(0), device_ids=[0, 1]),
    "has no len()": lambda: DDP(nn.Linear(1, 1).to(0), device_ids=0),
    "cuda:1 (simulated), but device_ids names 0": lambda: DDP(nn.Linear(1, 1).to(1), [0]),
    "must name that GPU": lambda: DDP(nn.Linear(1, 1).to(1), ["cpu"]),
    "cpu and cuda:1 (simulated)": lambda: DDP(
        nn.Sequential(nn.Linear(1, 1).to(1), nn.Linear(1, 1))
    ),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_in_placement_fail(words):
    assert words in error_of(MISTAKES[words])


def in_device_block():
    with torch.cuda.device(1):
        pass


NEED_A_REAL_GPU = {
    "factory": lambda: torch.zeros(1, device="cuda"),
    "layer": lambda: nn.Linear(1, 1, device="cuda:1"),
    "synchronize": lambda: torch.cuda.synchronize(),
    "accelerator": lambda: torch.accelerator.synchronize(),
    "name": lambda: torch.cuda.get_device_name(0),
    "memory": lambda: torch.cuda.max_memory_allocated(),
    "stream": lambda: torch.cuda.Stream(),
    "event": lambda: torch.cuda.Event(enable_timing=True),
    "block": in_device_block,
    "pin_memory": lambda: torch.ones(1).pin_memory(),
    "DataParallel": lambda: nn.DataParallel(nn.Linear(1, 1)),
    "mapping": lambda: torch.load(saved(torch.ones(1)), map_location={"cuda:0": "cuda:1"}),
}


@pytest.mark.parametrize("name", NEED_A_REAL_GPU)
def test_the_rest_is_refused_as_simulated(name):
    error = error_of(NEED_A_REAL_GPU[name])
    assert error.startswith("RuntimeError") and "simulated" in error


def test_pytorch_itself_sees_no_gpu():
    def join():
        dist.init_process_group()
        total = torch.ones(1).cuda()
        dist.all_reduce(total)
        dist.barrier()
        return total.item()

    assert launch(join, init=False, simulated_gpus=2).results == [2, 2]


def test_nothing_leaks_into_the_next_launch_or_the_caller():
    def state():
        return torch.cuda.is_available(), type(torch.device("cpu")) is torch.device

    before = state()
    alone(lambda: torch.cuda.set_device(2))
    assert alone(lambda: torch.cuda.current_device()).results == [0]
    run = launch(state, world_size=1)
    assert (run.results, run.gpu_requests) == ([(False, True)], [[]])
    assert state() == before
