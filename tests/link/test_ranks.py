"""Real ranks on an emulated link. A busy machine only adds time, so no upper limit is tested."""

import json
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import Link, launch
from ddplab.compute import EmulatedCompute
from ddplab.instrument.link import EmulatedLink
from tests.launcher.scripts import JOIN, reported
from tests.programs import failure

QUICK = Link(1e-4, 1e9)


def every_call():
    """Each kind of call's result, and the seconds from before any rank had made it."""
    rank, size = dist.get_rank(), dist.get_world_size()

    def own(count=size):
        return torch.arange(float(count)) + 10 * rank

    def many():
        return [own() for _ in range(size)]

    def into(call, *tensors, **options):
        call(*tensors, **options)
        return torch.stack(tensors[0]) if isinstance(tensors[0], list) else tensors[0]

    def swap(source):
        handle, received = dist.isend(own(), (rank + 1) % size), own()
        sender = dist.recv(received, source)
        handle.wait()
        return torch.cat([received, torch.tensor([sender])])

    def gather():
        gathered = many() if rank == 0 else None
        dist.gather(own(), gathered)
        return torch.stack(gathered or many())

    calls = {
        "all_reduce": lambda: into(dist.all_reduce, own()),
        "broadcast": lambda: into(dist.broadcast, own(), src=1),
        "reduce": lambda: into(dist.reduce, own(), dst=0) * (rank == 0),
        "all_gather": lambda: into(dist.all_gather, many(), own()),
        "all_gather_single": lambda: into(dist.all_gather_single, own(), own(1)),
        "reduce_scatter": lambda: into(dist.reduce_scatter, own(), many()),
        "reduce_scatter_single": lambda: into(dist.reduce_scatter_single, own(1), own()),
        "all_to_all_single": lambda: into(dist.all_to_all_single, own(), own()),
        "scatter": lambda: into(dist.scatter, own(), many() if rank == 0 else None),
        "gather": gather,
        "barrier": lambda: into(lambda _: dist.barrier(), own()),
        "monitored_barrier": lambda: into(lambda _: dist.monitored_barrier(), own()),
        "recv": lambda: swap((rank - 1) % size),
        "recv from any": lambda: swap(None),
    }
    results, seconds = {}, {}
    for name, call in calls.items():
        began = time.monotonic()
        with torch.inference_mode(name.startswith("reduce_scatter")):
            results[name] = call().tolist()
        seconds[name] = time.monotonic() - began
    return results, seconds


def test_every_call_gives_the_same_result_and_takes_its_time():
    plain, slow = (launch(every_call, world_size=3, link=k) for k in (None, Link(0.02, 1e9)))
    assert [results for results, _ in slow.results] == [results for results, _ in plain.results]
    for _, seconds in slow.results:
        assert [name for name, taken in seconds.items() if taken < 0.02] == []
        assert seconds["all_reduce"] >= 4 * 0.02
    assert [[call.op for call in calls] for calls in slow.trace] == [
        [call.op for call in calls] for calls in plain.trace
    ]
    assert slow.findings == slow.unwatched == []


def train(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 8)).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compressed(net):
    model = DDP(net)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def searching(net):
    return DDP(net, find_unused_parameters=True, bucket_cap_mb=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [DDP, *(pytest.param(w, marks=pytest.mark.slow) for w in (compressed, searching, fully_shard))],
)
def test_training_is_unchanged(wrap):
    slow = launch(train, wrap, link=QUICK)
    assert slow.results == launch(train, wrap).results
    assert slow.unwatched == []


def test_ddps_own_buckets_queue_on_the_link():
    def second_step():
        net = nn.Sequential(*(nn.Linear(50, 50, bias=False) for _ in range(4)))
        model = DDP(net, bucket_cap_mb=1e-3)
        for _ in range(2):
            model(torch.randn(50)).sum().backward()

    for calls in launch(second_step, link=Link(0, 1e6)).trace:
        buckets = calls[-4:]
        assert [call.bytes for call in buckets] == [10_000] * 4
        assert buckets[-1].end - buckets[0].start >= 4 * 0.01


def test_calls_queue_although_a_peer_is_held_up_just_after_making_them():
    def queued():
        if dist.get_rank() == 0:
            delayed = EmulatedLink._delayed
            EmulatedLink._delayed = lambda *args: time.sleep(0.02) or delayed(*args)
        began = time.monotonic()
        for handle in [dist.all_reduce(torch.ones(2500), async_op=True) for _ in range(3)]:
            handle.wait()
        return time.monotonic() - began

    assert min(launch(queued, link=Link(0, 1e5)).results) >= 3 * 0.1


def test_a_call_that_pytorch_refuses_leaves_the_ranks_in_step():
    def after_a_refusal():
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="invalid root rank"):
                dist.group.WORLD.broadcast(torch.ones(1), 7)
        dist.barrier()
        made = time.monotonic()
        dist.broadcast(torch.ones(2500), src=0)
        return made, time.monotonic()

    run = launch(after_a_refusal, link=Link(0, 1e5), diagnose=False)
    made, ended = zip(*run.results, strict=True)
    assert ended[1] >= made[0] + 0.1


@pytest.mark.slow
def test_dtensors_wait_for_the_link():
    def gathered():
        mesh = init_device_mesh("cpu", (2,))
        shards = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
        began = time.monotonic()
        whole = shards.redistribute(mesh, [Replicate()]).to_local().tolist()
        return whole, time.monotonic() - began >= 0.05

    assert launch(gathered, link=Link(0.05, 1e9)).results == [([0, 1, 2, 3], True)] * 2


def test_an_asynchronous_call_returns_at_once_and_its_wait_can_time_out():
    def start():
        handle = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(RuntimeError, match="timed out"):
            handle.wait(timedelta(milliseconds=20))
        return handle.is_completed(), handle.get_future().done()

    assert launch(start, link=Link(60, 1e9)).results == [(False, False)] * 2


def test_a_handle_works_as_gloos_does():
    def total():
        handle = dist.all_reduce(torch.ones(1), async_op=True)
        doubled = handle.get_future().then(lambda done: 2 * done.value()[0].item())
        waits = [handle.wait(timedelta(seconds=30)) for _ in range(2)]
        return waits, doubled.wait(), handle.is_completed(), handle.result()[0].item()

    assert launch(total, link=QUICK).results == [([True, True], 4, True, 2)] * 2


def test_calls_that_wait_for_a_peer_hold_up_no_others():
    def crossed():
        rank, other = dist.get_rank(), dist.new_group()
        early = dist.irecv(received := torch.zeros(1), 1 - rank)
        groups = [None, other][:: 1 if rank else -1]
        handle = dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)
        dist.all_reduce(torch.ones(1), group=groups[1])
        dist.send(torch.ones(1), 1 - rank)
        return handle.wait(), early.wait(), received.item()

    assert launch(crossed, link=QUICK).results == [(True, True, 1)] * 2


def test_only_calls_between_nodes_take_the_slow_link():
    def pairs():
        within = dist.new_subgroups(2)[0]
        dist.barrier(within)
        return dist.barrier(async_op=True).is_completed()

    link = Link(0, 1e9, between_nodes=Link(60, 1e9))
    assert launch(pairs, world_size=4, nodes=2, link=link, timeout=30).results == [False] * 4


@pytest.mark.slow
def test_a_long_transfer_is_no_deadlock_and_a_real_one_is_named():
    def send():
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
        dist.broadcast(torch.ones(1), 0)

    assert launch(send, link=Link(0.8, 1e9)).diagnosis is None
    error = failure(lambda: dist.get_rank() or dist.barrier(), link=QUICK)
    assert (error.kind, error.run.link) == ("deadlock", QUICK)
    uneven = failure(lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())), link=QUICK)
    assert uneven.kind == "mismatch"


@pytest.mark.slow
@pytest.mark.parametrize("waits", ["in Python", "in DDP", "in DTensor"])
def test_gloos_errors_are_not_lost(waits):
    def abandoned():
        group = dist.new_group(timeout=timedelta(seconds=1))
        model = DDP(nn.Linear(1, 1), process_group=group)
        if dist.get_rank():
            return time.sleep(2)
        with pytest.raises(RuntimeError, match="Timed out") as caught:
            if waits == "in Python":
                dist.all_reduce(torch.ones(1), group=group)
            elif waits == "in DDP":
                model(torch.ones(1)).backward()
            else:
                functional = torch.ops._c10d_functional
                functional.wait_tensor(
                    functional.all_reduce(torch.ones(1), "sum", group.group_name)
                )
        return caught.type.__name__

    assert launch(abandoned, link=QUICK, diagnose=False).results == ["RuntimeError", None]


def test_all_that_it_shows_says_emulated(tmp_path, capsys):
    run = launch(train, DDP, link=QUICK)
    assert "emulated link of 0.1 ms and 1 GB/s" in capsys.readouterr().out
    assert "emulated" in run.timeline().axes[0].get_xlabel()
    run.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == ["rank 0 (emulated link)", "rank 1 (emulated link)"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"link": (1e-4, 1e8)}, "must be a ddplab.Link"),
        ({"link": QUICK, "backend": "nccl"}, "on the CPU"),
        ({"link": Link(0, 1e9, between_nodes=QUICK)}, "two nodes or more"),
    ],
)
def test_a_link_that_cannot_be_used_is_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        launch(print, **options)


TIMED_STEPS = """
import time, torch
from torch.nn.parallel import DistributedDataParallel as DDP
def train(device):
    model = DDP(torch.nn.Linear(2, 2).to(device))
    optimizer, times = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(60):
        began = time.monotonic()
        optimizer.zero_grad()
        model(torch.randn(2, device=device)).sum().backward()
        optimizer.step()
        times.append(time.monotonic() - began)
    print("always slow", min(times) >= 0.01)
"""
SCRIPTS = {
    "plain": (JOIN + "train('cpu')", "--nodes", "2", "--link=0,1e9", "--between-nodes=0.005,1e9"),
    "simulated GPUs": (
        "import os\ntorch.cuda.set_device(int(os.environ['LOCAL_RANK']))\n"
        "torch.distributed.init_process_group('nccl')\ntrain('cuda')",
        *("--simulated-gpus", "2", "--link", "0.005,1e9"),
    ),
    "own ranks": (
        "def main(rank):\n"
        "    torch.distributed.init_process_group('gloo', 'tcp://localhost:1', rank=rank, "
        "world_size=2)\n    train('cpu')\n"
        "if __name__ == '__main__':\n    torch.multiprocessing.spawn(main, nprocs=2)",
        *("--link", "0.005,1e9"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_script_runs_on_it(tmp_path, kind):
    source, *options = SCRIPTS[kind]
    report, out, err = reported(tmp_path, TIMED_STEPS + source, *options, "train.py")
    assert report["exit_code"] == 0, err
    assert out.count("always slow True") == 2
    assert "emulated link" in report["notes"][0]


def test_emulated_compute_sleeps_and_changes_nothing(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    inputs = torch.tensor([[1.0], [-2.0], [3.0]], requires_grad=True)
    net = nn.Sequential(EmulatedCompute(1), EmulatedCompute(10, 7, per_sample=True), nn.ReLU(True))
    (outputs := net(inputs)).sum().backward()
    assert slept == [1, 30, 21, 2]
    assert (outputs.flatten().tolist(), inputs.grad.flatten().tolist()) == ([1, 0, 3], [1, 0, 1])
    with pytest.raises(ValueError, match="in seconds"):
        EmulatedCompute(-1)
