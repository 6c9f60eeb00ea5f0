"""`ddplab run`, on scripts that know nothing of ddplab."""

import json
import signal

import pytest
from typer.testing import CliRunner

from ddplab.cli import app
from tests.launcher.scripts import CASES, JOIN, finish, reported, start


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
    outputs = ("--timeline", "hang.png", "--trace", "hang.json")
    code, _, err = finish(start(tmp_path, source, *outputs, "train.py"))
    events = json.loads((tmp_path / "hang.json").read_text())["traceEvents"]
    assert any("all_reduce" in event["name"] for event in events)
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


@pytest.mark.slow
def test_torchruns_command_line_runs_a_module_as_people_save_it(tmp_path):
    package = tmp_path / "my project" / "trainer"
    package.mkdir(parents=True)
    (package / "settings.py").write_text("NAME = 'caf\\xe9'")
    source = f"""import os, sys
from .settings import NAME
os.environ["MASTER_PORT"] = "12345"
{JOIN}
print(NAME == "café", sys.argv[1:], os.environ["ROLE_NAME"], __name__, dist.get_world_size())
"""
    (package / "__main__.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    line = "--standalone --nnodes=1 --nproc_per_node=2 --master_port 12345 --role coach -t3"
    line += " --local-ranks-filter 1 -m trainer --nnodes 9"
    report, out, err = reported(package.parent, "", *line.split())
    assert out == "[rank 1] True ['--nnodes', '9'] coach __main__ 2\n"
    assert "--tee is ignored" in err
    assert (report["exit_code"], report["group_formed"]) == (0, True)


@pytest.mark.slow
def test_a_script_that_forms_no_group_is_no_pass_under_strict(tmp_path):
    report, _, err = reported(tmp_path, "print('needs 2 GPUs')", "-n", "1", "--strict", "train.py")
    assert (report["exit_code"], report["group_formed"], report["diagnosis"]) == (1, False, None)
    assert "No process group was formed" in err
    assert "--simulated-gpus" in err


LIBRARY = """import time
class Trainer:
    def fit(self, rank):
        self.wait() if rank else self.fail()
    def wait(self):
        print("waiting") or time.sleep(600)
    def fail(self):
        import torch
        torch.nn.Linear(2, 2)(torch.ones(3))
"""


@pytest.mark.slow
def test_a_librarys_call_is_named_and_whole_stacks_have_no_frame_of_ours(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "coach.py").write_text(LIBRARY)
    source = "import os, sys\nsys.path.append(os.path.abspath('site-packages'))\nimport coach\n"
    process = start(tmp_path, source + "coach.Trainer().fit(1)", "-n1", "--stacks", "train.py")
    assert process.stdout.readline() == "[rank 0] waiting\n"
    process.send_signal(signal.SIGINT)
    _, _, err = finish(process)
    assert "coach.Trainer().fit(1)   (Trainer.wait in coach)" in err
    assert 'coach.py", line 6, in wait' in err
    assert "launcher" not in err

    report, _, err = reported(tmp_path, source + "coach.Trainer().fit(0)", "--stacks", "train.py")
    assert report["diagnosis"]["evidence"][0]["note"] == "Trainer.fail in coach"
    stack = report["stacks"]["ranks 0 and 1"]
    assert stack.rstrip() in err
    assert "linear.py" in stack
    assert stack.splitlines()[1].endswith('train.py", line 4, in <module>')
    assert "instrument" not in stack


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.py", "no script 'absent.py'"),
        ("-m absent.module", "no module 'absent.module'"),
        ("-n 17 train.py", "from 1 to 16"),
        ("-n 0 train.py", "from 1 to 16"),
        ("--nodes 0 train.py", "from 1 to 16"),
        ("--simulated-gpus -1 train.py", "simulated_gpus must be"),
        ("--timeline train.py train.py", "needs a .png"),
        ("--json train.py train.py", "needs a .json"),
        ("--json a.json --trace a.json train.py", "different files"),
        ("--allow typo train.py", "knows no kind 'typo'"),
        ("--nnodes=2 train.py", "ddplab.record"),
        ("--node_rank 1 train.py", "--node-rank 1 can't be honoured"),
        ("--no-python train.py", "--no-python can't be honoured"),
        ("--nproc-per-node many train.py", "a number, gpu, cpu or auto"),
        ("--nproc 2 -n 2 train.py", "Use one"),
        ("--own-ranks --nodes 2 train.py", "--nodes can't split"),
        ("--unheard-of train.py", "No such option"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    result = CliRunner().invoke(app, ["run", *line.split()])
    assert result.exit_code == 2
    assert words in result.stderr
