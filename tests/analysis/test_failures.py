"""Real ranks that go wrong. A diagnosis that had to wait would be of the kind `timeout`."""

import ctypes
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import LaunchError, launch
from tests.programs import failure, run_case


@pytest.mark.parametrize(
    ("name", "kind", "patterns"),
    [
        ("rank0_collective", "deadlock", ["rank 0 waits for rank 1, which has already returned"]),
        ("send_send_deadlock", "deadlock", ["rank 0 waits for rank 1, which waits for rank 0"]),
        ("new_group_members_only", "mismatch", [r"new_group\(\[0, 1\]\)", "member or not"]),
        ("gather_ragged", "mismatch", [r"rank 0 .*float32\[5\]", r"rank 1 .*float32\[3\]"]),
        ("unused_parameter", "exception", ["without a gradient: spare.weight, spare.bias\n"]),
        ("module_prefix", "exception", ["Unexpected key", 'puts the prefix "module." before']),
        (
            "uneven_batches",
            "mismatch",
            [
                r"rank 0 .*uneven_batches.py:22 .*backward\(\) +\(DDP's gradient sync\)",
                r"rank 1 .*uneven_batches.py:24 +dist.barrier\(\)",
                "Rank 0 ran 5 backward passes and rank 1 ran 4",
            ],
        ),
    ],
)
def test_broken_case(name, kind, patterns):
    with pytest.raises(LaunchError) as caught:
        run_case(name)
    assert caught.value.kind == kind
    for pattern in patterns:
        assert re.search(pattern, str(caught.value))


def test_an_extra_call_inside_the_training_loop_is_not_blamed_on_the_batches_alone():
    def main():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(5):
            model(torch.ones(2)).sum().backward()
            if step == 2 and dist.get_rank() == 1:
                dist.all_gather_object([None, None], step)

    with pytest.raises(LaunchError, match="an `if` that only rank 1 took"):
        launch(main)


@pytest.mark.slow
def test_right_cases_raise_no_alarm():
    names = ("daemon_dataloader", "ok_slow_rank", "ok_join_uneven", "ok_subgroups")
    workers, slow, join, subgroups = runs = list(map(run_case, names))
    assert (workers.results, slow.results) == ([28, 28], [2, 2])
    assert join.results[0] == join.results[1]
    assert [result["team"] for result in subgroups.results] == [0, 0, 1, 1]
    assert [run.findings for run in runs] == [[]] * 4


def test_only_the_root_cause_is_shown():
    def main():
        if dist.get_rank() == 2:
            raise ValueError("bad batch")
        dist.barrier()

    error = failure(main, world_size=4)
    assert (error.kind, error.ranks) == ("exception", [2])
    assert len(str(error).splitlines()) == 2
    assert re.match(r"Rank 2 raised ValueError: bad batch\n.*:\d+  raise ValueError", str(error))
    assert "Traceback (most recent call last)" in error.tracebacks[2]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_one_error_on_every_rank_is_shown_once():
    error = failure(lambda: nn.Linear(2, 2)(torch.ones(3)), world_size=3)
    assert error.ranks == [0, 1, 2]
    assert str(error).startswith("Ranks 0-2 raised RuntimeError")
    assert str(error).count("nn.Linear(2, 2)") == 1
    assert "site-packages" not in str(error)


def test_an_error_ends_the_launch_though_a_peer_is_busy():
    error = failure(lambda: time.sleep(600) if dist.get_rank() else 1 / 0, timeout=None)
    assert (error.kind, error.ranks) == ("exception", [0])


@pytest.mark.parametrize(
    ("end", "how"),
    [
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: sys.exit(3), r"exited with code 3 .*sys\.exit\(3\)"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: ctypes.string_at(0), "killed by SIGSEGV .*string_at"),
    ],
)
def test_a_death_is_blamed_and_not_its_victims(end, how):
    def main():
        dist.barrier()
        if dist.get_rank() == 1:
            end()
        dist.all_reduce(torch.ones(1))

    error = failure(main, world_size=3)
    assert (error.kind, error.ranks) == ("died", [1])
    assert re.search(how, str(error))
    assert "by peer" not in str(error)


def test_a_timeout_shows_each_ranks_line_even_with_the_gil_held():
    def main():
        if dist.get_rank() == 0:
            re.match("(a+)+$", "a" * 99 + "b")
        dist.barrier()

    error = failure(main, timeout=3)
    assert (error.kind, error.ranks) == ("timeout", [0])
    assert re.search(
        r"rank 0 +running .*re\.match.*\n +rank 1 +barrier .*dist\.barrier", str(error)
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: dist.all_reduce(torch.ones(2, dtype=(torch.float32, torch.int32)[r])), "dtypes"),
        (lambda r: dist.all_reduce(torch.ones(2 + r, 3 - r)), "shapes"),
        (lambda r: dist.all_reduce(torch.ones(10 ** (5 * r))), "shapes"),
        (lambda r: dist.all_to_all_single(torch.ones(2 + 2 * r), torch.ones(2 + 2 * r)), "shapes"),
        (lambda r: dist.broadcast(torch.ones(1), src=r), "roots"),
        (
            lambda r: dist.all_reduce(torch.ones(1), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[r]),
            "MAX",
        ),
        (lambda r: dist.barrier() if r else dist.all_gather_object([0, 0], 1), "all_gather_object"),
        (lambda r: dist.recv(torch.ones(2), 0) if r else dist.send(torch.ones(3), 1), "its recv"),
        (lambda r: DDP(nn.Linear(1, 1)) if r else dist.barrier(), "Wrapping a model in DDP"),
    ],
)
def test_mismatch(call, words):
    error = failure(lambda: call(dist.get_rank()))
    assert (error.kind, error.ranks) == ("mismatch", [0, 1])
    assert words in str(error)


def test_a_collective_in_a_finally_block_does_not_hide_the_error():
    def main():
        try:
            assert dist.get_rank() == 0, "no data"
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()

    assert "(while handling AssertionError: no data" in str(failure(main))


def test_a_rank_that_left_the_group_and_returned_is_the_cause():
    def main():
        if dist.get_rank() == 0:
            dist.barrier()
        dist.destroy_process_group()

    error = failure(main)
    assert error.kind == "deadlock"
    assert "rank 1, which has already returned" in str(error)


def test_a_cycle_through_ddps_wait_in_backward():
    def main():
        model = DDP(nn.Linear(1, 1))
        if dist.get_rank() == 1:
            dist.recv(torch.ones(1), 0)
        model(torch.ones(1)).backward()

    error = failure(main)
    assert (error.kind, error.ranks) == ("deadlock", [0, 1])
    assert "DDP's gradient sync" in str(error)


def test_forward_on_one_rank_is_explained():
    def main():
        model = DDP(nn.BatchNorm1d(1))
        if dist.get_rank() == 0:
            model(torch.ones(2, 1))

    assert re.search(r"buffer broadcast in forward(.|\n)*model\.module", str(failure(main)))


def test_async_calls_in_any_order_are_no_deadlock():
    def main():
        rank, value, inbox = dist.get_rank(), torch.ones(1), torch.zeros(1)
        unused = dist.irecv(torch.zeros(1), 1 - rank, tag=9)  # never sent, and never waited for
        if rank == 0:
            handle = dist.all_reduce(value, async_op=True)
            time.sleep(0.6)
            dist.send(torch.ones(1), 1)
        else:
            dist.recv(inbox, 0)
            handle = dist.all_reduce(value, async_op=True)
        handle.wait()
        return value.item(), unused is not None

    assert launch(main).results == [(2, True)] * 2


def test_a_thread_that_waits_is_no_deadlock():
    def main():
        peer, inbox = 1 - dist.get_rank(), torch.zeros(1)
        receiver = threading.Thread(target=dist.recv, args=(inbox, peer))
        receiver.start()
        time.sleep(0.6)
        dist.send(torch.ones(1), peer)
        receiver.join()
        return inbox.item()

    assert launch(main).results == [1, 1]


def test_a_cycle_across_subgroups():
    def main():
        pairs = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
        dist.barrier(pairs[dist.get_rank()])

    error = failure(main, world_size=3)
    assert error.kind == "deadlock"
    assert "rank 0 waits for rank 1, which waits for rank 2, which waits for rank 0" in str(error)
    assert "barrier in group [1, 2]" in str(error)


def test_new_group_that_a_member_never_reaches():
    error = failure(lambda: dist.new_group([0, 1]) if dist.get_rank() else dist.barrier())
    assert (error.kind, error.ranks) == ("deadlock", [0, 1])
    assert "Every rank must make every new_group call" in str(error)


def test_a_bucket_rebuild_on_one_rank_is_named():
    def main():
        model = DDP(nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        if dist.get_rank() == 0:
            model(torch.ones(1))

    assert "(DDP's bucket rebuild)" in str(failure(main))


def test_a_parameter_that_one_rank_skips_is_not_blamed_on_the_batches():
    class Branch(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if dist.get_rank() else self[0](x)

    def main():
        model = DDP(Branch(nn.Linear(1, 1), nn.Linear(1, 1)))
        model(torch.ones(1)).backward()
        dist.barrier()

    assert "on rank 0 DDP didn't synchronise" in str(failure(main))


def test_without_diagnosis_pytorchs_own_timeout_speaks():
    def main():
        if dist.get_rank() == 0:
            dist.monitored_barrier(timeout=timedelta(seconds=1))

    error = failure(main, diagnose=False)
    assert (error.kind, error.ranks) == ("exception", [0])
    assert "failed to pass monitoredBarrier" in str(error)


def test_without_diagnosis_a_dead_ranks_peer_reaches_pytorchs_own_error():
    def main():
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if dist.get_rank() == 1:
            time.sleep(0.2)  # by now rank 0 waits
            os.kill(pids[0], signal.SIGSTOP)  # as on a busy machine, it notices the death late
            subprocess.Popen(["sh", "-c", f"sleep 1.5; kill -CONT {pids[0]}"])
            os._exit(1)
        try:
            dist.broadcast(torch.zeros(1), src=1)
        except RuntimeError as error:
            print(error)

    error = failure(main, diagnose=False)
    assert (error.kind, error.ranks) == ("died", [1])
    assert "by peer" in error.run.output[0]
