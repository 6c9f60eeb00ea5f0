"""`launch` on any system, with that system's own way to start ranks."""

import faulthandler
import ipaddress
import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

from ddplab import Link, launch
from tests.programs import failure
from tests.waiting import wait_until

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ddp_averages_gradients_over_loopback_only():
    def step():
        model = DDP(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([dist.get_rank() + 1.0])).backward()
        print("naïve ✓ 日本")
        sockets = psutil.Process().net_connections("tcp")
        listening = [own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN]
        return model.module.weight.grad.item(), listening, torch.accelerator.is_available()

    run = launch(step)
    assert run.output == ["naïve ✓ 日本"] * 2
    assert run.trace[0][-1].origin == "DDP's gradient sync"
    for gradient, listening, sees_a_gpu in run.results:
        assert gradient == 1.5 and not sees_a_gpu
        assert listening and all(ipaddress.ip_address(ip).is_loopback for ip in listening)


def test_a_deadlock_is_diagnosed():
    def alone():
        if dist.get_rank() == 0:
            dist.barrier()

    error = failure(alone)
    assert error.kind == "deadlock" and "dist.barrier()" in str(error)


def test_a_crash_is_named_and_leaves_no_process(tmp_path):
    def crash():
        child = subprocess.Popen(SLEEPER)
        (tmp_path / str(dist.get_rank())).write_text(f"{os.getpid()} {child.pid}")
        dist.barrier()
        if dist.get_rank() == 1:
            faulthandler._read_null()
        dist.barrier()

    error = failure(crash)
    assert (error.kind, list(error.ranks)) == ("died", [1])
    assert ("an access violation" if sys.platform == "win32" else "SIGSEGV") in str(error)
    assert "faulthandler._read_null()" in str(error) and "compiled code" in str(error)
    pids = [int(pid) for file in tmp_path.iterdir() for pid in file.read_text().split()]
    assert len(pids) == 4
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
def test_a_timeout_shows_where_the_rank_stood():
    def sleep():
        time.sleep(600)

    error = failure(sleep, world_size=1, init=False, timeout=3)
    assert error.kind == "timeout" and "time.sleep(600)" in str(error)


@pytest.mark.slow
def test_a_killed_caller_leaves_no_rank(tmp_path):
    script, noted = tmp_path / "caller.py", tmp_path / "pid"
    script.write_text(
        "import os, pathlib, time, ddplab\n"
        "def wait():\n"
        f"    pathlib.Path({str(noted)!r}).write_text(str(os.getpid()))\n"
        "    time.sleep(600)\n"
        "print(os.getpid(), flush=True)\n"
        "ddplab.launch(wait, world_size=1, timeout=None)\n",
        encoding="utf-8",
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as caller:
        python = psutil.Process(int(caller.stdout.readline()))  # a venv's python.exe is its parent
        try:
            pid = int(wait_until(lambda: noted.exists() and noted.read_text(), seconds=300))
        finally:
            python.kill()
    wait_until(lambda: is_gone(pid))


@pytest.mark.slow
def test_a_spawned_loader_worker_gets_a_notebooks_class():
    class Squares(Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index**2

    def read():
        multiprocessing.set_start_method("spawn", force=True)
        return list(DataLoader(Squares(), batch_size=None, num_workers=1))

    assert launch(read, world_size=1, timeout=300).results == [[0, 1, 4]]


def test_an_emulated_link_works_or_names_wsl():
    if sys.platform == "win32":
        with pytest.raises(ValueError, match="WSL"):
            launch(dist.barrier, link=Link(1e-3, 1e9))
    else:
        assert launch(dist.barrier, link=Link(1e-3, 1e9)).trace[0][0].op == "barrier"
