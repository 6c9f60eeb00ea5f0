"""`ddplab run`, on scripts that know nothing of ddplab."""

import signal
import subprocess
from pathlib import Path

import pytest

CASES = Path(__file__).parents[1] / "cases"
JOIN = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"


def start(folder, source, *arguments):
    (folder / "train.py").write_text(source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(["ddplab", "run", *arguments], cwd=folder, **pipes)


def finish(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


def test_a_script_runs_as_it_would_under_torchrun(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 7")
    source = f"""
import atexit, os, sys, threading, time, neighbour
os.environ["MASTER_PORT"] = "29500"
{JOIN}
if __name__ == "__main__":
    print(sys.argv, neighbour.VALUE, os.environ["LOCAL_RANK"], dist.is_torchelastic_launched())
    log = open(f"log{{dist.get_rank()}}", "w")
    log.write("never closed")
    threading.Thread(target=lambda: time.sleep(0.3) or log.write(", thread")).start()
    atexit.register(print, "no newline at exit", end="")
    dist.destroy_process_group()
    sys.exit(0)
"""
    arguments = ("-n", "2", "--nodes", "2", "train.py", "-n", "5", "--help", "a b")
    code, out, err = finish(start(tmp_path, source, *arguments))
    assert code == 0, err
    assert sorted(out.splitlines()) == [
        f"[rank {rank}] {line}"
        for rank in (0, 1)
        for line in ("['train.py', '-n', '5', '--help', 'a b'] 7 0 True", "no newline at exit")
    ]
    assert (tmp_path / "log1").read_text() == "never closed, thread"


@pytest.mark.slow
def test_a_hang_is_explained_and_drawn(tmp_path):
    source = (CASES / "uneven_batches.py").read_text() + JOIN + "main()"
    code, _, err = finish(start(tmp_path, source, "--timeline", "hang.png", "train.py"))
    assert code == 1
    assert "train.py:22" in err
    assert "Rank 0 ran 5 backward passes and rank 1 ran 4" in err
    assert (tmp_path / "hang.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_silent_bug_is_reported_without_failing(tmp_path):
    source = (CASES / "missing_set_epoch.py").read_text() + JOIN + "main()"
    code, _, err = finish(start(tmp_path, source, "train.py"))
    assert code == 0
    assert "The shuffle repeats" in err


@pytest.mark.slow
def test_output_streams_and_an_interrupt_shows_where_each_rank_stood(tmp_path):
    source = "import time\nwhile True:\n    print('working') or time.sleep(600)\n"
    process = start(tmp_path, source, "-n", "1", "train.py")
    assert process.stdout.readline() == "[rank 0] working\n"
    process.send_signal(signal.SIGINT)
    code, _, err = finish(process)
    assert code == 1
    assert "Interrupted: rank 0 was still running" in err
    assert "train.py:3" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "no script 'absent.py'"),
        (["-n", "17", "train.py"], "from 1 to 16"),
        (["--timeline", "train.py", "train.py"], "needs a .png"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, words):
    code, _, err = finish(start(tmp_path, "", *arguments))
    assert code == 2
    assert words in err
