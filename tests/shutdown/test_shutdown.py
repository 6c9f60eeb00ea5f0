"""Ranks that finish their work also end, however late gloo's threads are."""

import os
import subprocess
import sys

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import launch
from ddplab.torchrun_function import call_under_torchrun
from tests.kernels import kernel_in
from tests.shutdown.sitecustomize import STRICT, follow_gloo_threads

JOIN = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
EARLY_IMPORT = "import torch.distributed.nn\n"
WRAP = "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
LEAVE, DROP = "dist.destroy_process_group()\n", "del model\n"
# As threads look that have not had their first turn on a core.
UNNAME = """\
import pathlib
for name in pathlib.Path("/proc/self/task").glob("*/comm"):
    name.write_text("python")
"""


def python(source, **env):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": ""} | env
    return subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "ends_them"),
    [
        pytest.param([EARLY_IMPORT, JOIN, WRAP, DROP, LEAVE], True, id="as the lessons teach"),
        pytest.param([JOIN, WRAP, DROP, LEAVE], False, id="no early import"),
        pytest.param([EARLY_IMPORT, JOIN, WRAP, LEAVE], False, id="the model lives on"),
        pytest.param([JOIN], False, id="never destroyed"),
        pytest.param([JOIN, UNNAME], False, id="nor its threads named yet"),
    ],
)
def test_destroy_ends_gloos_threads_only_if_nothing_holds_the_group(parts, ends_them):
    done = python("".join(parts), **STRICT, TORCHELASTIC_RUN_ID="job")
    complaint = "destroy_process_group did not end gloo's threads.\n"
    assert (done.returncode, done.stderr) == ((0, "") if ends_them else (1, complaint))


def leave_before_the_model_goes():
    import torch.distributed.nn  # so that only the model would hold the group

    gloo_threads = follow_gloo_threads()
    dist.init_process_group("gloo")
    model = DDP(torch.nn.Linear(1, 1))
    before = gloo_threads()
    dist.destroy_process_group()
    del model
    return before, gloo_threads()


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_students_model_is_never_the_last_to_hold_a_group(start_method):
    (launched,) = launch(leave_before_the_model_goes, world_size=1, init=False).results
    (under_torchrun,) = call_under_torchrun(
        leave_before_the_model_goes, world_size=1, start_method=start_method
    ).results
    for before, after in (launched, under_torchrun):
        assert before
        assert after == before


@pytest.mark.parametrize(
    ("ending", "status", "last_error"),
    [
        pytest.param("pass", 0, [], marks=pytest.mark.slow),
        pytest.param("sys.exit()", 0, [], marks=pytest.mark.slow),
        ("sys.exit(3)", 3, []),
        pytest.param("sys.exit('no data')", 1, ["no data"], marks=pytest.mark.slow),
        pytest.param("1 / 0", 1, ["ZeroDivisionError: division by zero"], marks=pytest.mark.slow),
    ],
)
def test_a_safe_exit_keeps_output_and_status_and_skips_the_shutdown(ending, status, last_error):
    done = python(
        "import atexit, os, sys\n"
        "from ddplab.safe_exit import safe_exit\n"
        "atexit.register(os.abort)\n"
        f"with safe_exit():\n    print('done', end='')\n    {ending}\n"
    )
    assert (done.returncode, done.stdout) == (status, "done")
    assert done.stderr.splitlines()[-1:] == last_error


@pytest.mark.slow
def test_a_safe_exit_refuses_to_end_a_notebooks_kernel(tmp_path):
    with kernel_in(tmp_path) as kernel:
        cell = "from ddplab.safe_exit import safe_exit\nwork = 7\nwith safe_exit():\n    work = 0"
        assert "it would end the kernel" in kernel.run(cell).error
        assert kernel.run("assert work == 7").error == ""
