"""The scheduling policy of the ranks' threads, on one core, where two ranks are a crowd."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the policies are Linux's")

CALLER = """
import os
os.environ["OMP_NUM_THREADS"] = "1"  # no pool of threads for arithmetic
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
"""
LAUNCHES = """
from ddplab import launch

def policies():
    threads = os.listdir("/proc/self/task")
    assert len(threads) > 3  # the main thread and gloo's three, at least
    return {os.sched_getscheduler(int(thread)) for thread in threads}

for size in (2, 1):
    print(*set.union(*launch(policies, world_size=size, quiet=True).results))
print(os.sched_getscheduler(0))
"""
SCRIPT = """
import subprocess
subprocess.run(["ddplab", "run", "-n", "2", "train.py"], check=True)
"""


def printed(code, folder):
    command = [sys.executable, "-c", CALLER + code]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [int(line.split("] ")[-1]) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_only_ranks_that_outnumber_the_cores_stop_preempting(tmp_path):
    crowded, alone, caller = printed(LAUNCHES, tmp_path)
    assert (crowded, alone, caller) == (os.SCHED_BATCH, os.SCHED_OTHER, os.SCHED_OTHER)


def test_a_policy_that_the_user_chose_is_kept(tmp_path):
    code = """
from ddplab.launcher import processes
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
processes.stop_preempting()
print(os.sched_getscheduler(0), flush=True)
os._exit(0)
"""
    assert printed(code, tmp_path) == [os.SCHED_IDLE]


@pytest.mark.slow
def test_a_script_is_scheduled_as_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text("import os\nprint(os.sched_getscheduler(0))")
    assert printed(SCRIPT, tmp_path) == [os.SCHED_OTHER] * 2
