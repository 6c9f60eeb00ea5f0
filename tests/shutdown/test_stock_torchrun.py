"""The lessons that use torchrun, under the stock command and the guard in `sitecustomize`.

The other tests of masters and answers run forked agents, as a student on Linux does.
"""

import pytest

from ddpgrade import check
from ddplab.torchrun import START_METHOD_VARIABLE, TorchrunError, torchrun
from tests.masters.lessons import LESSONS, REPOSITORY, code_cells, listed_answers, master
from tests.masters.test_nbval import nbval
from tests.shutdown.sitecustomize import STRICT

pytestmark = pytest.mark.slow

MASTERS = [
    lesson
    for lesson in LESSONS
    if any("torchrun(" in cell.source for cell in code_cells(master(lesson)))
]
EXERCISES = {
    "train_resumably": "07_checkpoints",
    "cluster_main": "08_multi_node",
    "main_torchrun": "12_capstone",
}


@pytest.fixture(autouse=True)
def stock_command_with_the_guard(monkeypatch):
    for name, value in {**STRICT, START_METHOD_VARIABLE: "spawn"}.items():
        monkeypatch.setenv(name, value)


def test_the_guard_fails_a_script_that_never_destroys_its_group(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch\ntorch.distributed.init_process_group('gloo')")
    with pytest.raises(TorchrunError, match="did not end gloo's threads"):
        torchrun(script, nproc_per_node=1)


def test_the_lessons_that_use_torchrun_are_found():
    assert {"04_training_step", *EXERCISES.values()} <= set(MASTERS)


@pytest.mark.parametrize("lesson", MASTERS)
def test_the_master_reproduces_its_outputs(lesson, tmp_path):
    done = nbval(REPOSITORY / "source" / lesson, tmp_path)
    assert done.returncode == 0, done.stdout
    assert f" {len(code_cells(master(lesson)))} passed" in done.stdout


@pytest.mark.parametrize("exercise", EXERCISES)
def test_the_right_answers_pass(exercise, capsys):
    answers = listed_answers(EXERCISES[exercise])
    right = [answer for answer in answers if answer.exercise == exercise and not answer.verdict]
    assert right
    for answer in right:
        check(exercise, answer.code)
        assert capsys.readouterr().out.startswith(f"{exercise}: passed on ")
