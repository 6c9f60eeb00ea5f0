import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import launch
from ddplab.analysis import history
from ddplab.trace import events


def test_a_call_has_its_op_group_tensors_line_and_times():
    def main():
        pair = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            dist.reduce(torch.ones(2, 3), dst=2, op=dist.ReduceOp.MAX, group=pair)

    run = launch(main, world_size=3)
    assert run.trace[0] == []
    (call,) = run.trace[1]
    assert (call.op, call.group.ranks, call.peer, call.reduction) == ("reduce", (1, 2), 2, "MAX")
    assert (call.shapes, call.dtype, call.bytes) == (((2, 3),), "float32", 24)
    assert call.site.file.endswith("test_recorder.py")
    assert call.site.line == main.__code__.co_firstlineno + 3
    assert call.site.text.startswith("dist.reduce(")
    assert 0 < call.start <= call.waited <= call.end


def test_every_kind_of_call_is_seen():
    def main():
        rank, one = dist.get_rank(), torch.ones(2)

        def pair():
            return [torch.ones(2), torch.ones(2)]

        dist.broadcast(one, 0)
        dist.all_gather(pair(), one)
        dist.all_gather_single(torch.ones(4), one)
        dist.gather(one, pair() if rank == 0 else None, 0)
        dist.scatter(one, pair() if rank == 1 else None, 1)
        dist.reduce_scatter_single(one, torch.ones(4))
        dist.all_to_all_single(torch.ones(2), one)
        dist.barrier()
        dist.monitored_barrier()
        dist.send(one, 1, tag=7) if rank == 0 else dist.recv(one, tag=7)
        dist.broadcast_object_list(["text"], 0)

    sender, receiver = launch(main).trace
    assert [call.op for call in sender] == [
        *("broadcast", "all_gather", "all_gather_single", "gather", "scatter"),
        *("reduce_scatter_single", "all_to_all_single", "barrier", "monitored_barrier"),
        *("send", "broadcast", "broadcast"),
    ]
    assert (sender[9].peer, sender[9].tag, receiver[9].op, receiver[9].peer) == (1, 7, "recv", None)
    assert sender[-1].origin == "broadcast_object_list"


def test_ddps_own_calls_are_seen_and_named():
    def main():
        model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        for _ in range(2):
            model(torch.randn(4, 2)).sum().backward()

    trace = launch(main).trace[1]
    origins = [call.origin for call in trace]
    changes = [now for before, now in zip([None, *origins], origins, strict=False) if now != before]
    assert changes == [
        events.DDP_CONSTRUCTION,
        *(events.DDP_BUFFER_BROADCAST, events.DDP_GRADIENT_SYNC),
        *(events.DDP_BUCKET_REBUILD, events.DDP_BUFFER_BROADCAST, events.DDP_GRADIENT_SYNC),
    ]
    last = trace[-1]
    assert (last.op, last.in_backward, last.synced_steps, last.bytes) == ("all_reduce", True, 2, 40)
    assert "backward()" in last.site.text
    assert all(call.end is not None for call in trace)


def test_an_async_call_shows_when_it_was_waited_for():
    def main():
        handle = dist.all_reduce(torch.ones(1), async_op=True)
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        handle.wait()

    overlapped, at_once = launch(main).trace[0]
    assert overlapped.start < at_once.start < at_once.end <= overlapped.waited


def test_a_repeated_call_has_its_own_counts_and_times_however_many_kinds_there_are():
    sizes = [1, 2, 1, 3, 4, 5, 1, 5, 4]

    def main():
        from ddplab.instrument import recorder

        recorder._REPEATABLE_CALLS = 3
        for size in sizes:
            dist.all_reduce(torch.ones(size))

    trace = launch(main).trace[1]
    assert [call.shapes for call in trace] == [((size,),) for size in sizes]
    assert [call.position for call in trace] == list(range(1, len(sizes) + 1))
    assert [call.index for call in trace] == list(range(1, len(sizes) + 1))
    times = [time for call in trace for time in (call.start, call.waited, call.end)]
    assert times == sorted(set(times))


def test_a_long_trace_keeps_its_latest_calls(monkeypatch):
    monkeypatch.setattr(history, "TRACE_LIMIT", 10)
    run = launch(lambda: [dist.barrier() for _ in range(25)])
    assert [call.position for call in run.trace[0]] == list(range(16, 26))


def test_the_passes_in_a_steps_closure_are_phases_of_their_own():
    def main():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def closure():
            optimizer.zero_grad()
            model(torch.randn(3, 2)).sum().backward()

        optimizer.step(closure)
        optimizer.step(closure=closure)
        optimizer.step(lambda: None)

    run = launch(main)
    assert [span.phase for span in run.spans[0]] == [*["forward", "backward", "step"] * 2, "step"]
    assert run.findings == run.unwatched == []
