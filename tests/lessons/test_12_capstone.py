"""What lesson 12 says where no cell shows it, its partial credit, and the script that it leaves."""

import ast
import inspect
import json
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from ddpgrade.exercises.lesson12_capstone import original
from tests.classroom.mishaps import feedback, results
from tests.cluster.machines import PATIENCE, finish, require, two_machines
from tests.kernels import kernel_in
from tests.masters.lessons import answers, code_cells, master
from tests.masters.test_grading import grade, hand_in, released, text_of
from tests.waiting import wait_until

pytestmark = pytest.mark.lessons

LESSON = "12_capstone"


def cell_with(words):
    (source,) = (cell.source for cell in code_cells(master(LESSON)) if words in cell.source)
    return source


def body(source, name):
    (function,) = (node for node in ast.parse(source).body if node.name == name)
    return [ast.unparse(statement) for statement in function.body]


@pytest.mark.parametrize("name", ["make_model", "one_process"])
def test_the_checks_compare_with_the_script_that_the_lesson_shows(name):
    oracle = inspect.getsource(getattr(original, name)).replace("PIXELS", str(original.PIXELS))
    assert body(cell_with(f"def {name}("), name) == body(oracle, name)


def global_batches(size, ranks, skip=0):
    shards = (list(DistributedSampler(range(size), ranks, rank))[skip:] for rank in range(ranks))
    loaders = [DataLoader(shard, 60 // ranks) for shard in shards]
    return [sorted(torch.cat(batches).tolist()) for batches in zip(*loaders, strict=True)]


def test_the_key_of_the_samples_to_skip():
    left = global_batches(1440, 4)[10:]
    assert [n for n in (10, 150, 199, 200, 600) if global_batches(1440, 3, n) == left] == [200]


def test_a_short_last_batch_may_be_padded():
    (*alone, alone_last), (*shared, shared_last) = global_batches(130, 1), global_batches(130, 3)
    assert shared == alone
    assert (len(alone_last), len(shared_last)) == (10, 12)


@pytest.mark.slow
def test_a_partly_right_script_earns_the_points_of_the_requirements_that_it_meets(tmp_path):
    partly = answers(master(LESSON))["main"]
    for right, wrong in [
        ("range(rank, len(test_set), world_size)", "DistributedSampler(test_set, shuffle=False)"),
        ("step % args.save_every == 0", "step % len(loader) == 0"),
    ]:
        assert right in partly
        partly = partly.replace(right, wrong)
    pasted = cell_with("def one_process(").replace("def one_process(", "def main(")
    course = released(tmp_path, LESSON)
    for student, script in (("partly", partly), ("pasted", pasted)):
        hand_in(course, LESSON, student, {"main": script})
        grade(course, LESSON, student)

    found = results(course, LESSON)
    assert (found["partly"].score, found["partly"].max_score, found["partly"].notes) == (10, 32, ())
    assert [(each.id, each.score, each.diagnosis) for each in found["partly"].exercises] == [
        ("main_weights", 6, ""),
        ("main_scores", 0, "test_loss counts some samples twice."),
        ("main_files", 4, ""),
        ("main_resume", 0, "after a kill, it loses more than `save_every` steps."),
        ("main_torchrun", 0, "main_scores must pass first."),
        ("q_samples_to_skip", 0, "not answered yet."),
    ]
    assert text_of(feedback(course, "partly", LESSON)).count("def main(args):") == 1
    assert found["pasted"].score == 0
    diagnoses = {each.diagnosis for each in found["pasted"].exercises[:5]}
    assert diagnoses == {"the ranks don't train together."}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """A folder with what the finale leaves."""
    folder = tmp_path_factory.mktemp("kept")
    cells = ["import argparse", "def parse_args(", "def one_process(", "data_file = ", "def main("]
    finale = (
        "file = Path(scratch.name, 'train.py')\n"
        "file.write_text(source_of(parse_args, main) + ENDING)\n"
        "keep(file), keep(data_file)"
    )
    with kernel_in(folder) as kernel:
        for source in [*map(cell_with, cells), cell_with("ENDING = "), finale]:
            assert kernel.run(source).error == ""
    assert "ddplab" not in (folder / "train.py").read_text()
    return folder


@pytest.mark.slow
def test_the_kept_script_goes_on_after_ctrl_c_under_plain_torchrun(kept):
    require()
    prose = "\n".join(cell.source for cell in master(LESSON).cells)
    (command,) = re.findall(r"(?m)^torchrun --standalone .*", prose)
    log = kept / "run" / "log.json"
    with two_machines(kept) as (machine, _):
        first = machine.start(*command.split())
        wait_until(
            lambda: log.exists() or first.poll() is not None, lambda: "no epoch ended", PATIENCE
        )
        (agent,) = psutil.Process(first.pid).children()  # `first` only enters the machine
        agent.send_signal(signal.SIGINT)
        finish(first, succeeds=False)
        done = len(json.loads(log.read_text()))
        output = machine.run(*command.split())
    printed = [int(epoch) for epoch in re.findall(r"epoch (\d+):", output)]
    assert 0 < done < 300 and printed[0] in (done, done + 1)
    assert [entry["epoch"] for entry in json.loads(log.read_text())] == list(range(1, 301))


@pytest.mark.slow
def test_the_kept_script_runs_under_ddplab_run(kept):
    command = [sys.executable, "-c", "from ddplab.cli import app; app()"]
    options = ["run", "-n", "3", "train.py", "--out", "run3"]
    done = subprocess.run([*command, *options], cwd=kept, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(json.loads((kept / "run3" / "log.json").read_text())) == 6
