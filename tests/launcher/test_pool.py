"""Spare ranks: the path that a notebook takes on macOS and Windows."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from ddpgrade import CheckFailed, check
from ddpgrade.kit.answers import listed_in
from ddplab import LaunchError, launch
from ddplab.launcher import pool
from ddplab.launcher.capacity import Capacity
from tests.kernels import kernel_in
from tests.launcher.test_cleanup import is_gone
from tests.waiting import wait_until

ANSWERS = Path(__file__).parents[2] / "answers/01_process_groups.py"


@pytest.fixture(autouse=True)
def without_fork(monkeypatch, tmp_path):
    monkeypatch.setenv("DDPLAB_START_METHOD", "spawn")
    monkeypatch.setenv("DDPLAB_SPARE_RANKS", "2")
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "runtime"))


@pytest.fixture
def spares(monkeypatch):
    monkeypatch.setattr(pool, "_pool", None)
    kept = pool.warm_up()
    yield kept
    kept.empty()


def loaded(kept):
    """The pids of the interpreters, once the pool is full."""
    wait_until(lambda: not kept._is_filling())
    return [psutil.Process(s.watchdog.process.pid).children()[0].pid for s in kept.spares]


def test_a_spare_serves_one_launch_in_the_callers_present_state(spares, monkeypatch, tmp_path):
    waiting = loaded(spares)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATER", "yes")

    def look():
        print("hello")
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        state = total.item(), os.getcwd(), os.environ["SET_LATER"], sys.stdin.read()
        return os.getpid(), torch.rand(()).item(), state

    run = launch(look, world_size=3)  # one more than there are spares
    pids, draws, states = zip(*run.results, strict=True)
    assert list(pids[:2]) == waiting
    assert len(set(draws)) == 3
    assert set(states) == {(3, str(tmp_path), "yes", "")}
    assert run.output == ["hello"] * 3
    assert all(map(is_gone, pids))


@pytest.mark.parametrize(("gigabytes", "size"), [(0.5, 0), (4, 4), (8, 8), (64, 14)])
def test_the_budget_is_a_quarter_of_the_memory(gigabytes, size, monkeypatch):
    monkeypatch.delenv("DDPLAB_SPARE_RANKS")
    monkeypatch.setattr(pool, "capacity", lambda: Capacity(8, int(gigabytes * 2**30)))
    assert pool.size() == size


@pytest.mark.parametrize("value", ["-1", "many", "2.5", "1000"])
def test_a_bad_size_is_refused(value, monkeypatch):
    monkeypatch.setenv("DDPLAB_SPARE_RANKS", value)
    with pytest.raises(ValueError, match="DDPLAB_SPARE_RANKS must be"):
        pool.size()


def test_a_bad_default_start_method_is_refused(monkeypatch):
    monkeypatch.setenv("DDPLAB_START_METHOD", "thread")
    with pytest.raises(ValueError, match="DDPLAB_START_METHOD must be"):
        launch(int)


def test_none_is_started_when_memory_is_short(monkeypatch, request):
    short, looks = psutil.virtual_memory()._replace(available=1_100_000_000), []
    monkeypatch.setattr(psutil, "virtual_memory", lambda: looks.append(1) or short)
    kept = request.getfixturevalue("spares")
    wait_until(lambda: len(looks) > 6)
    assert kept.spares == []


@pytest.mark.slow
def test_the_pool_fills_again_and_a_dead_spare_fails_no_launch(spares):
    first = loaded(spares)
    os.kill(first[0], signal.SIGKILL)
    wait_until(lambda: is_gone(first[0]))
    assert launch(os.getpid).results[0] == first[1]
    assert len({*first, *loaded(spares)}) == 4


@pytest.mark.slow
def test_failures_are_diagnosed(spares):
    faults = {
        "died": lambda: os._exit(3) if dist.get_rank() else dist.barrier(),
        "mismatch": lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())),
        "timeout": lambda: time.sleep(60),
    }
    for kind, fault in faults.items():
        waiting = loaded(spares)
        with pytest.raises(LaunchError, match="code 3" if kind == "died" else None) as failure:
            launch(fault, timeout=3 if kind == "timeout" else 60)
        assert failure.value.kind == kind
        assert all(map(is_gone, waiting))


@pytest.mark.slow
def test_asking_for_spawn_gives_new_interpreters(spares):
    waiting = loaded(spares)
    assert launch(os.getpid, world_size=1, start_method="spawn").results[0] not in waiting
    assert loaded(spares) == waiting


@pytest.mark.slow
def test_a_spare_that_is_loading_waits_while_a_launch_runs(spares):
    wait_until(lambda: spares.spares)
    (interpreter,) = wait_until(psutil.Process(spares.spares[0].watchdog.process.pid).children)
    wait_until(lambda: "watchdog" not in " ".join(interpreter.cmdline()))
    with pool.lend(0):
        wait_until(lambda: interpreter.status() == psutil.STATUS_STOPPED)
    assert interpreter.pid in loaded(spares)


@pytest.mark.slow
def test_spares_that_nobody_uses_are_ended(spares, monkeypatch):
    waiting = loaded(spares)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    wait_until(lambda: all(map(is_gone, waiting)))


def started_by(kernel):
    return psutil.Process(kernel.manager.provisioner.pid).children(recursive=True)


def two_spares_of(kernel):
    wait_until(lambda: len(started_by(kernel)) == 4)  # with their watchdogs
    return [process.pid for process in started_by(kernel)]


@pytest.mark.slow
def test_only_the_notebook_that_was_used_last_keeps_spares(tmp_path):
    with kernel_in(tmp_path) as first, kernel_in(tmp_path) as second:
        first.run("import ddplab", watched=True)
        firsts = two_spares_of(first)
        second.run("import ddplab", watched=True)
        seconds = two_spares_of(second)
        wait_until(lambda: all(map(is_gone, firsts)))
        assert first.run("print(ddplab.launch(int).results)").text == "[0, 0]\n"
        two_spares_of(first)
        wait_until(lambda: all(map(is_gone, seconds)))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["kill", "restart", "shutdown"])
def test_no_spare_outlives_its_kernel(ending, tmp_path):
    with kernel_in(tmp_path) as kernel:
        kernel.run("import ddplab", watched=True)
        pids = two_spares_of(kernel)
        if ending == "kill":
            os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
        elif ending == "restart":
            kernel.manager.restart_kernel()
        else:
            kernel.client.shutdown()
        wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
def test_a_batch_run_keeps_no_spares(tmp_path):
    with kernel_in(tmp_path) as kernel:
        reply = kernel.run("import ddplab\nprint(ddplab.launcher.pool._pool)")
        assert reply.text == "None\n"


@pytest.mark.slow
def test_checks_judge_on_spares(spares):
    """`benchmarks/spare_ranks.py` runs the whole of lessons 01 to 04, which takes many minutes."""
    listed = [each for each in listed_in(ANSWERS) if each.exercise == "global_mean"]
    right = next(each for each in listed if each.verdict is None)
    wrong = next(each for each in listed if each.verdict)
    loaded(spares)
    check("global_mean", right.code, world_sizes=[2])
    loaded(spares)
    with pytest.raises(CheckFailed, match=wrong.verdict):
        check("global_mean", wrong.code, world_sizes=[2])
