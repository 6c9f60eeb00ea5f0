import ctypes
import os
import random
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist

from ddplab import LaunchError, expect_failure, launch
from ddplab.launcher import arguments, placement


def total_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return total.item()


@pytest.mark.parametrize("world_size", [1, 2, 3, pytest.param(16, marks=pytest.mark.slow)])
def test_ranks_are_real_and_connected(world_size):
    run = launch(lambda: (os.getpid(), total_of_ranks()), world_size=world_size)
    pids, totals = zip(*run.results, strict=True)
    assert len({os.getpid(), *pids}) == world_size + 1
    assert totals == (sum(range(world_size)),) * world_size


def test_torchruns_variables_split_ranks_over_nodes():
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    run = launch(lambda: "".join(os.environ[name] for name in names), world_size=4, nodes=2)
    assert run.results == ["00420", "11420", "20421", "31421"]


def test_a_rank_can_join_leave_and_join_again():
    def twice():
        totals = [dist.is_initialized()]
        for _ in range(3):
            dist.init_process_group("gloo")
            totals.append(total_of_ranks())
            dist.destroy_process_group()
        return totals

    assert launch(twice, init=False, world_size=3).results == [[False, 3, 3, 3]] * 3


@pytest.mark.slow
def test_a_rank_that_leaves_at_once_breaks_no_peer():
    for _ in range(15):
        assert launch(dist.destroy_process_group, world_size=4).results == [None] * 4


def test_each_launch_gets_the_callers_present_surroundings(tmp_path, monkeypatch):
    launch(os.getpid)  # the server is now older than the changes below
    (tmp_path / "late_module.py").write_text("VALUE = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE_VARIABLE", "set")
    monkeypatch.delenv("HOME")

    def look():
        variables = os.environ["LATE_VARIABLE"], os.environ.get("HOME")
        return __import__("late_module").VALUE, os.getcwd(), variables

    assert launch(look).results[1] == (42, str(tmp_path), ("set", None))


def test_ranks_draw_different_random_numbers():
    def draw():
        return torch.rand((), dtype=torch.float64).item(), numpy.random.rand(), random.random()

    draws = launch(draw).results + launch(draw).results
    assert all(len(set(column)) == 4 for column in zip(*draws, strict=True))


def test_the_caller_may_have_computed_with_threads():
    def product():
        return (torch.ones(500, 500) @ torch.ones(500, 500))[0, 0].item()

    assert [product(), *launch(product).results] == [500] * 3


def test_ranks_listen_on_loopback_only():
    def listening():
        total_of_ranks()
        sockets = psutil.Process().net_connections("inet")
        return {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}

    assert launch(listening).results == [{"127.0.0.1"}] * 2


def test_temporary_files_go_with_the_launch():
    paths = launch(lambda: tempfile.mkstemp()[1]).results
    assert not any(Path(path).parent.exists() for path in paths)


def test_real_gpus_are_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert launch(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).results == ["", ""]


def test_threads_can_launch_at_the_same_time():
    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(lambda size: launch(total_of_ranks, world_size=size), (2, 3, 4))
    assert [run.results[0] for run in runs] == [1, 3, 6]


@pytest.mark.slow
def test_fresh_interpreters_work_and_do_not_share_a_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def look():
        print("hello")
        return total_of_ranks(), hash("text")

    run = launch(look, start_method="spawn")
    (first, first_hash), (second, second_hash) = run.results
    assert (first, second) == (1, 1)
    assert first_hash != second_hash
    assert run.output == ["hello", "hello"]
    assert [call.op for call in run.trace[1]] == ["all_reduce"]


@pytest.mark.slow
def test_a_fresh_interpreters_crash_is_diagnosed():
    def crash():
        if dist.get_rank() == 1:
            ctypes.string_at(0)
        dist.barrier()

    with pytest.raises(LaunchError, match=r"rank 1 +killed by SIGSEGV .*string_at") as failure:
        launch(crash, start_method="spawn")
    assert (failure.value.kind, failure.value.ranks) == ("died", [1])


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_no_line_is_made_up_where_none_of_the_users_was_running(start_method):
    (barrier,), _ = launch(dist.barrier, start_method=start_method).trace
    assert barrier.site is None
    with pytest.raises(LaunchError, match=r"(?m)killed by SIGABRT *$"):
        launch(os.abort, world_size=1, start_method=start_method)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_never_fork(platform, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert arguments.choose_start_method(None, None) == "spawn"
    with pytest.raises(ValueError, match="not safe"):
        arguments.choose_start_method("fork", None)


def test_output_is_labelled_ordered_and_never_on_stderr(capfd):
    def talk():
        if dist.get_rank() == 1:
            print("first in time")
        dist.barrier()
        if dist.get_rank() == 0:
            print("to stderr", file=sys.stderr)
            os.write(2, b"from a descriptor \xff\n")
            ctypes.CDLL(None).printf(b"from C, unflushed")

    launch(talk)
    assert capfd.readouterr() == (
        "[rank 0] to stderr\n"
        "[rank 0] from a descriptor \ufffd\n"
        "[rank 0] from C, unflushed\n"
        "[rank 1] first in time\n",
        "",
    )


def test_warnings_are_output_and_quiet_keeps_it(capfd):
    run = launch(lambda: warnings.warn("careful", stacklevel=1), quiet=True)
    assert "UserWarning: careful" in run.output[0]
    assert capfd.readouterr() == ("", "")


def test_a_flood_of_output_is_capped_and_drained():
    def flood():
        print("x" * 20_000_000)
        sys.stdout.write("".join(f"line {n}\n" for n in range(200_000)))
        return "done"

    run = launch(flood, quiet=True)
    assert run.results == ["done", "done"]
    assert len(run.output[0]) < 5000
    assert "... 199900 more lines ..." in run.output[0]
    assert run.output[0].endswith("line 199999")


def rank_and_size(rank, world_size): ...


def generator():
    yield


@pytest.mark.parametrize(
    ("fn", "options", "error", "words"),
    [
        (None, {}, TypeError, "needs a function"),
        (rank_and_size, {}, TypeError, "rank is not passed"),
        (generator, {}, TypeError, "would run none"),
        (print, {"world_size": 0}, ValueError, "from 1 to 16"),
        (print, {"world_size": 17}, ValueError, "from 1 to 16"),
        (print, {"world_size": 2.0}, TypeError, "whole number"),
        (print, {"world_size": True}, TypeError, "whole number"),
        (print, {"world_size": 3, "nodes": 2}, ValueError, "split evenly"),
        (print, {"nodes": 0}, ValueError, "nodes must be"),
        (print, {"backend": "cuda"}, ValueError, "backend must be"),
        (print, {"backend": "nccl", "simulated_gpus": 2}, ValueError, "compute on the CPU"),
        (print, {"simulated_gpus": 0}, ValueError, "simulated_gpus must be"),
        (print, {"timeout": 0}, ValueError, "more than 0"),
        (print, {"timeout": float("nan")}, ValueError, "more than 0"),
        (print, {"timeout": "60"}, TypeError, "number of seconds"),
        (print, {"init": "no"}, TypeError, "True or False"),
        (print, {"start_method": "thread"}, ValueError, "start_method must be"),
    ],
)
def test_a_bad_argument_is_refused(fn, options, error, words):
    with pytest.raises(error, match=words):
        launch(fn, **options)


@pytest.mark.skipif(dist.is_nccl_available(), reason="this PyTorch has NCCL")
def test_nccl_on_a_cpu_build_says_why_not():
    with pytest.raises(RuntimeError, match="built without NCCL"):
        launch(print, backend="nccl")


def test_nccl_shares_the_visible_gpus_out_by_node(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    gpus = placement.gpus_for_nccl(4)
    seen = [placement.environment(rank, 4, 2, gpus)["CUDA_VISIBLE_DEVICES"] for rank in range(4)]
    assert seen == ["7,5", "7,5", "3,1", "3,1"]
    with pytest.raises(RuntimeError, match=r"5 wanted, 4 visible \(CUDA_VISIBLE_DEVICES="):
        launch(print, world_size=5, backend="nccl")


if dist.is_nccl_available() and torch.cuda.device_count():

    def test_nccl_trains_on_one_gpu_a_rank():
        def step():
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
            model(torch.full((1, 1), float(dist.get_rank())).cuda()).backward()
            return torch.cuda.current_device(), model.module.weight.grad.item()

        size = min(torch.cuda.device_count(), 2)
        run = launch(step, world_size=size, backend="nccl")
        assert run.results == [(rank, (size - 1) / 2) for rank in range(size)]
        assert run.trace[0][-1].origin == "DDP's gradient sync"


def test_expect_failure_shows_the_diagnosis_and_objects_to_success(capsys):
    with expect_failure():
        launch(lambda: 1 / 0)
    assert "raised ZeroDivisionError" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="expected to fail"), expect_failure():
        launch(os.getpid)
