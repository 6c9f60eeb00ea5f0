"""A script sees the same under a forked agent as under the stock command: each test runs both."""

import ast
import gzip
import os
import re
import signal
from pathlib import Path

import pytest

from ddplab import launch
from ddplab.torchrun import TorchrunError, torchrun

LOOKS_AROUND = """
import os, pickle, random, signal, sys, tempfile
import numpy, torch
import neighbour, from_pythonpath

class Box: ...

print({
    "main": (__name__, __file__, __spec__, sys.modules["__main__"].Box is Box),
    "pickles": type(pickle.loads(pickle.dumps(Box()))) is Box,
    "argv": sys.argv,
    "folders": (sys.path[0], os.getcwd(), tempfile.gettempdir()),
    "variables": [os.environ.get(name) for name in ("LATE", "HOME", "WORLD_SIZE")],
    "threads": torch.get_num_threads(),
    "stdin": sys.stdin.read(),
    "sigterm": signal.getsignal(signal.SIGTERM).name,
    "leads": os.getsid(0) == os.getpid(),
    "neighbour": neighbour.VALUE,
    "draws": (torch.rand((), dtype=torch.float64).item(), numpy.random.rand(), random.random()),
})
"""

LEAVES_THINGS_OPEN = """
import atexit, ctypes, gzip, tempfile, threading, time

log = open("log", "w")
log.write("never closed")
packed = gzip.open("log.gz", "wt")
packed.write("nor this")
scratch = tempfile.TemporaryDirectory(prefix="scratch", dir=".")
threading.Thread(target=lambda: time.sleep(0.1) or log.write(", thread")).start()
atexit.register(print, "exit handler")

class Last:
    def __del__(self):
        ctypes.CDLL(None).printf(b"finalizer, from C")

last = Last()
"""

FAILS_ONCE = """
import os, sys, torch

print(hasattr(torch, "mark"), "MARK" in os.environ, torch.get_default_dtype())
torch.mark = os.environ["MARK"] = "set"
torch.set_default_dtype(torch.float64)
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""

LOADS_IN_A_WORKER = """
import os, sys, torch

class Pids(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, index): return os.getppid()

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Pids(), num_workers=1, multiprocessing_context=sys.argv[1])
    print([int(pid) for pid in loader] == [os.getpid()])
"""


@pytest.fixture
def run(start_method, tmp_path, monkeypatch):
    """Runs source text as scripts/train.py, from the folder above it."""
    launch(int, world_size=1)  # the fork server is now older than what a test changes
    monkeypatch.chdir(tmp_path)
    Path("scripts").mkdir()

    def run(source, *args, nproc_per_node=1, **options):
        Path("scripts/train.py").write_text(source)
        return torchrun("scripts/train.py", *args, nproc_per_node=nproc_per_node, **options)

    return run


def test_a_script_gets_the_callers_present_surroundings_and_its_own_seeds(
    run, tmp_path, monkeypatch
):
    for folder in ("library", "temporary"):
        Path(folder).mkdir()
    Path("library/from_pythonpath.py").touch()
    monkeypatch.setenv("PYTHONPATH", "library")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("LATE", "set")
    monkeypatch.delenv("HOME")
    script = str(tmp_path / "scripts" / "train.py")
    draws = []
    # PyTorch starts with no more threads than there are cores.
    for value, threads in [("first", 1), ("edited", min(2, len(os.sched_getaffinity(0))))]:
        Path("scripts/neighbour.py").write_text(f"VALUE = {value!r}")
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        (attempt,) = run(LOOKS_AROUND, "--flag", "a b", 3, nproc_per_node=2).attempts
        assert attempt.errors == ["", ""]
        for seen in map(ast.literal_eval, attempt.output):
            draws += seen.pop("draws")
            assert seen == {
                "main": ("__main__", script, None, True),
                "pickles": True,
                "argv": [script, "--flag", "a b", "3"],
                "folders": (str(tmp_path / "scripts"), str(tmp_path), str(tmp_path / "temporary")),
                "variables": ["set", None, "2"],
                "threads": threads,
                "stdin": "",
                "sigterm": "SIG_DFL",
                "leads": True,
                "neighbour": value,
            }
    assert len(set(draws)) == 12


def test_threads_exit_handlers_and_finalizers_run_and_files_are_flushed(run):
    (attempt,) = run(LEAVES_THINGS_OPEN).attempts
    assert (attempt.output, attempt.errors) == (["exit handler\nfinalizer, from C"], [""])
    assert Path("log").read_text() == "never closed, thread"
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"nor this"
    assert not list(Path().glob("scratch*"))


@pytest.mark.parametrize(
    ("ending", "status", "last_error", "frames"),
    [
        ("sys.exit(3)", 3, [], 0),
        ("sys.exit('no data')", 1, ["no data"], 0),
        ("(lambda: 1 / 0)()", 1, ["ZeroDivisionError: division by zero"], 2),
        ("def", 1, ["SyntaxError: invalid syntax"], 1),
        ("raise KeyboardInterrupt", -signal.SIGINT, ["KeyboardInterrupt"], 1),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, [], 0),
    ],
)
def test_a_failure_keeps_its_status_and_shows_only_the_scripts_frames(
    run, ending, status, last_error, frames
):
    with pytest.raises(TorchrunError) as failure:
        run(f"import os, sys\n{ending}")
    (errors,) = failure.value.job.attempts[0].errors
    assert errors.splitlines()[-1:] == last_error
    assert re.findall(r'File "(.*)"', errors) == [os.path.abspath("scripts/train.py")] * frames
    assert f"failed (exitcode: {status:d})" in failure.value.job.agent_logs[0]


def test_a_restart_begins_from_a_clean_state(run):
    job = run(FAILS_ONCE, max_restarts=1)
    assert [attempt.output for attempt in job.attempts] == [["False False torch.float32"]] * 2


@pytest.mark.parametrize("workers", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_loader_workers_find_the_scripts_classes(run, workers):
    assert run(LOADS_IN_A_WORKER, workers).attempts[0].output == ["True"]
