"""`python -m ddplab.record` runs a script as Python itself would."""

import os
import signal
import subprocess
import sys

import pytest

from ddplab.record import parse
from ddplab.recording.identity import identity
from ddplab.trace.events import Died, Returned
from ddplab.trace.record_reader import read_record
from tests.recording.records import JOB, explained

SHOW = """\
import atexit, os, pickle, signal, sys, threading
class Own: pass
def late():
    print(type(pickle.loads(pickle.dumps(Own()))).__name__, sys.modules["__main__"].late is late)
atexit.register(late)
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__loader__), type(__builtins__), "torch" in sys.modules)
print(signal.getsignal(signal.SIGTERM), threading.active_count(), flush=True)
"""
SPAWN = """\
import multiprocessing, os, signal, time
def child(): print("child of", __name__, flush=True)
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=child)
    worker.start(); worker.join()
    if not (pid := os.fork()):
        os.kill(os.getpid(), signal.SIGTERM)
    print(os.waitpid(pid, 0)[1], flush=True)
    if not (pid := os.fork()):
        raise SystemExit(4)
    print(os.waitpid(pid, 0)[1])
"""
# Gloo's threads run only when nothing else wants the core.
LATE_THREADS = """\
import os, sys, torch, torch.distributed as dist
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
earlier = set(os.listdir("/proc/self/task"))
store = dist.FileStore(sys.argv[1])
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
for thread in set(os.listdir("/proc/self/task")) - earlier:
    os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
model(torch.ones(1, 2)).sum().backward()
del model
dist.destroy_process_group()
"""
# The ranks are forked to save importing torch, and each goes through Python's real shutdown.
AGAIN_AND_AGAIN = """\
import gc, os, sys, torch._dynamo, ddplab.record
gc.freeze()
statuses = set()
for job in range(8):
    for rank in "01":
        if not os.fork():
            os.environ.update(RANK=rank, WORLD_SIZE="2")
            sys.argv[1:] = ["--to", "records", "late.py", f"store{job}"]
            sys.exit(ddplab.record.main())
    statuses |= {os.wait()[1], os.wait()[1]}
print(statuses)
"""
RECORD = ["-m", "ddplab.record", "--to", "records"]
slow = pytest.mark.slow


def python(folder, *words, **variables):
    env = os.environ | {"RANK": "0", "WORLD_SIZE": "1"} | variables
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=folder, env=env, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


def compare(folder, source, *words):
    (folder / "a package").mkdir()
    for name in ("a package/script.py", "a package/__main__.py", "module.py"):
        (folder / name).write_text(source)
    assert python(folder, *RECORD, *words) == python(folder, *words)
    (path,) = (folder / "records").iterdir()
    return read_record(path)


@pytest.mark.parametrize(
    "words",
    [
        ["a package/script.py", "--", "--to", "-m"],
        pytest.param(["-m", "module", "-h"], marks=slow),
        pytest.param(["a package", "x"], marks=slow),
    ],
)
def test_arguments_paths_main_exit_handlers_and_the_traceback(tmp_path, words):
    ending = compare(tmp_path, SHOW + "def fail(): 1 / 0\nfail()", *words).ended.ending
    assert (ending.type, ending.stack[0].text) == ("ZeroDivisionError", "def fail(): 1 / 0")


@slow
@pytest.mark.parametrize(
    ("last_line", "kind", "code"),
    [
        ("", "Returned", None),
        ("sys.exit()", "Returned", None),
        ("sys.exit('no data')", "Died", 1),
        ("os._exit(3)", "Died", 3),
        ("raise KeyboardInterrupt", "Raised", None),
        ("def (", "Raised", None),
    ],
)
def test_each_way_to_end(tmp_path, last_line, kind, code):
    ending = compare(tmp_path, SHOW + last_line, "module.py").ended.ending
    assert (type(ending).__name__, getattr(ending, "code", None)) == (kind, code)


def test_sigterm_ends_it_at_once_and_is_noted(tmp_path):
    record = compare(tmp_path, SHOW + "os.kill(os.getpid(), signal.SIGTERM)", "module.py")
    assert (record.ended, record.dump.signal) == (None, signal.SIGTERM)
    (row,) = explained(tmp_path / "records")["diagnosis"]["evidence"]
    assert (row["doing"], row["file"], row["line"]) == ("killed by SIGTERM", "module.py", 9)


@slow
def test_a_handler_of_sigterm_is_the_scripts_own(tmp_path):
    handled = "signal.signal(15, lambda *_: sys.exit(5)); signal.raise_signal(15)"
    ended = compare(tmp_path, SHOW + handled, "module.py").ended
    assert ended.terminated and isinstance(ended.ending, Died)


@slow
def test_children_run_and_end_without_a_mark_in_the_file(tmp_path):
    record = compare(tmp_path, SPAWN, "module.py")
    assert (record.ended.ending, record.dump) == (Returned(b""), None)


@slow
def test_the_script_imports_torch_and_so_can_set_its_variables(tmp_path):
    source = (
        "import os; os.environ['OMP_NUM_THREADS'] = '1'; os.environ['GLOO_SOCKET_IFNAME'] = 'lo'\n"
        "import importlib.util; assert importlib.util.find_spec('torch')\n"
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.all_reduce(torch.ones(3))\n"
        "dist.destroy_process_group()\n"
        "print(torch.get_num_threads())\n"
    )
    record = compare(tmp_path, source, "module.py")
    ops = [event.op for event in record.first if hasattr(event, "op")]
    assert (ops, record.ended.ending) == (["init_process_group", "all_reduce"], Returned(b""))


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and schedules threads")
def test_ranks_shut_python_down_cleanly_though_gloos_threads_are_late(tmp_path):
    (tmp_path / "late.py").write_text(LATE_THREADS)
    assert python(tmp_path, "-c", AGAIN_AND_AGAIN, GLOO_SOCKET_IFNAME="lo") == (0, "{0}\n", "")


def test_a_folder_that_cannot_be_made_is_refused_before_the_script_runs(tmp_path):
    (tmp_path / "records").write_text("mine")
    code, output, errors = python(tmp_path, *RECORD, JOB)
    assert (code, output) == (2, "") and errors.startswith("ddplab.record: Can't record there")
    assert (tmp_path / "records").read_text() == "mine"


@pytest.mark.parametrize(
    "words", [[], [str(JOB)], ["--to", "x"], ["--to", "x", "-m"], ["--to", "x", "absent.py"]]
)
def test_a_bad_command_is_refused(words):
    with pytest.raises(ValueError, match="script"):
        parse(words)


def test_torchrun_gives_the_rank_before_slurm_does():
    step = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7"}
    assert identity(step | {"SLURM_STEP_ID": "0"})[:3] == (1, 2, "Slurm 7.0")
    assert identity(step | {"RANK": "5", "WORLD_SIZE": "8"})[:2] == (5, 8)
    for bad in (
        {"SLURM_PROCID": "0"},
        {"RANK": "2", "WORLD_SIZE": "2"},
        step | {"SLURM_PROCID": "x"},
    ):
        with pytest.raises(ValueError, match=r"RANK|SLURM_PROCID"):
            identity(bad)
