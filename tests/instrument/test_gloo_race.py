"""DTensor's gathers, which now and then corrupt the heap on gloo as PyTorch ships it."""

import threading

import pytest
import torch
import torch.distributed as dist

from ddplab import LaunchError, launch


def start_gather(*shards):
    wholes = [torch.cat([torch.zeros_like(shard)] * dist.get_world_size()) for shard in shards]
    return wholes, dist.group.WORLD.allgather_into_tensor_coalesced(wholes, list(shards))


@pytest.mark.parametrize("diagnose", [True, False])
def test_gloo_never_gets_the_gather_with_the_long_name(diagnose):
    def main():
        _, work = start_gather(torch.ones(2))
        work.wait()
        return torch._C._distributed_c10d.OpType(work._get_op_type()).name

    assert launch(main, diagnose=diagnose).results == ["ALLGATHER"] * 2


def test_gathers_that_end_together_leave_the_heap_whole():
    def hold_a_thread_of_gloos(until):
        held = threading.Event()

        def hold(_):
            if threading.current_thread() is not threading.main_thread():
                held.set()
                until.wait()

        while not held.wait(0.05):  # a gather that has already ended calls back in this thread
            start_gather(torch.ones(2**20))[1].get_future().add_done_callback(hold)

    def main():
        finished = 0
        for _ in range(4):
            all_queued = threading.Event()
            hold_a_thread_of_gloos(all_queued)
            hold_a_thread_of_gloos(all_queued)
            started = [start_gather(torch.ones(1)) for _ in range(2500)]
            all_queued.set()
            finished += sum(work.wait() for _, work in reversed(started))
        return finished

    assert launch(main, world_size=1).results == [10_000]


def test_any_shards_are_gathered_in_rank_order_and_recorded_as_they_were_asked_for():
    def shards(seed, rank):
        draw = torch.Generator().manual_seed(seed)
        count, dimensions = torch.randint(1, 4, (2,), generator=draw).tolist()
        dtype = [torch.float32, torch.bfloat16, torch.int64, torch.bool][seed % 4]
        shapes = torch.randint(1, 5, (count, dimensions), generator=draw).tolist()
        return [
            ((torch.randint(9, shape, generator=draw) + rank) % 3).to(dtype) for shape in shapes
        ]

    def main():
        started = [start_gather(*shards(seed, dist.get_rank())) for seed in range(40)]
        return [wholes for wholes, work in started if work.wait()]

    run = launch(main, world_size=3)
    expected = [
        [torch.cat(parts) for parts in zip(*(shards(seed, rank) for rank in range(3)), strict=True)]
        for seed in range(40)
    ]
    assert {len(wholes) for wholes in expected} == {1, 2, 3}
    torch.testing.assert_close(run.results, [expected] * 3)
    assert [call.op for call in run.trace[0]] == ["all_gather_coalesced"] * 40


def test_a_dtensor_with_uneven_shards_is_gathered_whole():
    def main():
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = dist.init_device_mesh("cpu", (3,))
        wholes = [torch.arange(2.0 * rows).view(rows, 2) for rows in (1, 4, 6)]
        return [
            torch.equal(distribute_tensor(whole, mesh, [Shard(dim)]).full_tensor(), whole)
            for whole in wholes
            for dim in (0, 1)
        ]

    assert launch(main, world_size=3).results == [[True] * 6] * 3


def test_an_output_of_the_wrong_size_is_still_an_error():
    def main():
        dist.group.WORLD.allgather_into_tensor_coalesced([torch.zeros(6)], [torch.ones(2)]).wait()

    with pytest.raises(LaunchError, match="size"):
        launch(main)
