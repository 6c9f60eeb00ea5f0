"""What other systems do, imitated where they aren't at hand."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from ddplab import launch
from ddplab.analysis.crashes import how
from ddplab.checkup import slurm
from ddplab.trace.events import Died
from tests.programs import failure

# PyTorch's two answers on a Mac with a GPU.
APPLE_GPU = """\
import torch
torch._C._get_accelerator = torch._C._accelerator_getAccelerator = lambda *_: torch.device("mps")
"""


def join_and_add():
    dist.init_process_group()
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item(), torch.accelerator.current_accelerator()


def test_pytorch_alone_refuses_the_cpu_beside_an_apple_gpu():
    def on_a_mac():
        exec(APPLE_GPU, {})
        join_and_add()

    error = failure(on_a_mac, world_size=1, init=False)
    assert "No backend type associated with device type cpu" in str(error)
    assert 'pass "gloo" to init_process_group' in str(error)


@pytest.mark.slow
def test_a_launch_hides_an_apple_gpu(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(APPLE_GPU)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run = launch(join_and_add, world_size=1, init=False, start_method="spawn")
    assert run.results == [(1, None)]


@pytest.mark.slow
def test_a_timeout_shows_the_line_without_a_signal_to_ask_by(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import signal\nvars(signal).pop('SIGUSR2', None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("ddplab.launcher.stacks.DUMP_SIGNAL", None)

    def sleep():
        time.sleep(600)

    error = failure(sleep, world_size=1, init=False, timeout=3, start_method="spawn")
    assert error.kind == "timeout" and "time.sleep(600)" in str(error)


def test_a_name_that_windows_lacks_is_explained():
    def kill():
        import signal

        vars(signal).pop("SIGKILL", None)
        os.kill(os.getpid(), signal.SIGKILL)

    assert "Run this in WSL" in str(failure(kill, world_size=1, init=False))


def test_windows_codes_for_crashes_are_put_in_words():
    assert how(Died(0xC0000005)) == "ended by an access violation (0xC0000005)"
    assert how(Died(3)) == "exited with code 3"


@pytest.mark.parametrize(("step", "holder"), [("0", "this step of job 7"), ("4294967290", "job 7")])
def test_sallocs_shell_is_no_step(step, holder):
    env = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "ash", "SLURM_STEP_ID": step}
    assert next(slurm.examine(env, True, 0, None)).text.startswith(f"{holder} has")
