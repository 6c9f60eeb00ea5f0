"""An instructor's own exercise, from the manual's example: proven, released, checked and graded."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.classroom.tiny_course import (
    LESSON,
    MASTER,
    answer,
    ddpgrade,
    empty_course,
    exported,
    save,
    snapshot,
    tiny_course,
)
from tests.kernels import kernel_in
from tests.masters.lessons import REPOSITORY

PAGE = (REPOSITORY / "docs" / "writing-a-check.md").read_text()
FILES = dict(re.findall(r"(?s)in `(\S+\.py)`:\n\n```python\n(.*?)```", PAGE))
COMMANDS, SHOWN = re.search(r"(?s)```sh\n(.*?)```\n\n```text\n(.*?)```", PAGE).groups()
EXTREMES = "20_extremes"
CHECKS, ANSWERS = f"source/{EXTREMES}/checks.py", f"answers/{EXTREMES}.py"
RIGHT = """\
def global_max(values):
    largest = values.max()
    dist.all_reduce(largest, op=dist.ReduceOp.MAX)
    return largest.item()
"""


def write(course, name, text):
    (course / name).parent.mkdir(parents=True, exist_ok=True)
    (course / name).write_text(text)


def check_named(name, body="pass"):
    return f"from ddpgrade.kit import exercise\n@exercise()\ndef {name}(trial):\n    {body}\n"


@pytest.fixture
def example(tmp_path):
    course = empty_course(tmp_path / "course")
    for name in (CHECKS, ANSWERS):
        write(course, name, FILES[name])
    save(course, FILES["draft.py"], EXTREMES)
    return course


@pytest.mark.lessons
def test_the_manuals_example_is_proven_and_released(tmp_path):
    course = empty_course(tmp_path / "course")
    assert set(FILES) == {"draft.py", CHECKS, ANSWERS}
    for name, text in FILES.items():
        write(course, name, text)
    shutil.copytree(REPOSITORY / "tools", course / "tools")
    printed = ""
    for program, *words in map(shlex.split, COMMANDS.splitlines()):
        if program == "python":
            subprocess.run([sys.executable, *words], cwd=course, check=True)
        else:
            done = ddpgrade(course, *words)
            assert done.exit_code == 0, done.output
            printed += done.stdout
    assert printed.startswith(SHOWN)
    for step in ("source", "notebooks"):
        files = {str(name) for name in snapshot(course / step / EXTREMES)}
        assert files == {f"{EXTREMES}.ipynb", "checks.py"}


@pytest.mark.slow
def test_a_student_gets_its_verdicts_and_hints_and_an_edit_takes_effect(example):
    assert ddpgrade(example, "release").exit_code == 0
    folder = shutil.copytree(example / "notebooks" / EXTREMES, example.parent / "mine" / EXTREMES)
    with kernel_in(folder) as kernel:
        kernel.run("import os, torch.distributed as dist\nfrom ddpgrade import *\nos.chdir('..')")
        reply = kernel.run("check('global_max', lambda values: values.max().item())")
        assert "each rank returns its own largest value" in reply.error
        assert (
            kernel.run(f"{RIGHT}\ncheck('global_max', global_max)\nhint('global_max')").error == ""
        )
        write(folder, "checks.py", FILES[CHECKS].replace("== 1", "== 0"))
        assert "more than one collective" in kernel.run("check('global_max', global_max)").error


@pytest.mark.slow
def test_grading_uses_the_masters_checks_and_not_the_students(example):
    assert ddpgrade(example, "release").exit_code == 0
    for student, solved in (("ada", {"global_max": RIGHT}), ("ben", {})):
        folder = example / "submitted" / student / EXTREMES
        shutil.copytree(example / "notebooks" / EXTREMES, folder)
        answer(folder / f"{EXTREMES}.ipynb", solved)
    (example / "submitted" / "ada" / EXTREMES / "checks.py").unlink()
    write(example, f"submitted/ben/{EXTREMES}/checks.py", check_named("global_max"))

    def scores():
        assert ddpgrade(example, "grade", EXTREMES).exit_code == 0
        return [float(exported(example)[student, EXTREMES][0]) for student in ("ada", "ben")]

    assert scores() == [4, 0]
    write(example, CHECKS, FILES[CHECKS].replace("== 1", "== 0"))
    assert scores() == [0, 0]


@pytest.mark.slow
def test_each_kind_of_misjudged_answer_is_named(example):
    mistakes = FILES[ANSWERS].replace('@right("global_max")', '@wrong("global_max", "anything")')
    mistakes = mistakes.replace(
        '@wrong("global_max", "its own largest value")', '@right("global_max")'
    )
    mistakes = mistakes.replace("adds the ranks' values", "other words")
    write(example, ANSWERS, mistakes + 'right("globalmax")(alone)\n')
    done = ddpgrade(example, "verify")
    assert done.exit_code == 1
    for words in (
        "1 of 5 answers",
        "by_the_minimum, an answer to global_max, is listed as wrong, and passes.",
        "alone, an answer to global_max, is listed as right, and fails:",
        "summed, an answer to global_max, fails, but not with the words 'other words':",
        "There is no exercise 'globalmax'. Did you mean 'global_max'?",
    ):
        assert words in done.output


def test_a_test_that_the_master_fails_or_the_starter_passes_is_named(tmp_path):
    master = MASTER.replace("double(2) == 4", "double(2) == 5")
    master += '\n# %% test="double_exists" points=1\nassert callable(double)\n'
    course = tiny_course(tmp_path / "course", master)
    before = snapshot(course)
    done = ddpgrade(course, "verify", LESSON)
    assert done.exit_code == 1
    assert "3 of 4 tests pass on the master.\n  double_visible: " in done.output
    assert "double_exists: an untouched notebook earns 1 of its 1 points." in done.output
    assert snapshot(course) == before


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        (check_named("global_mean"), "'global_mean', and lesson 01_process_groups has one"),
        (check_named("twice") * 2, f"'twice', and {LESSON}/checks.py has one"),
        (check_named("global_max"), f"'global_max', and {LESSON}/checks.py has one"),
        ("import torch\ntorch.nothing", f"{LESSON}/checks.py fails in line 2: AttributeError"),
        ("\n\ndef (", f"{LESSON}/checks.py fails in line 3: SyntaxError"),
    ],
    ids=["built-in", "same-file", "other-lesson", "error", "syntax"],
)
def test_a_duplicate_id_or_a_broken_file_is_refused(example, checks, words):
    save(example, MASTER)
    write(example, f"source/{LESSON}/checks.py", checks)
    for command in ("verify", "release"):
        done = ddpgrade(example, command, LESSON)
        assert done.exit_code != 0
        assert words in " ".join(done.output.split())
    assert not (example / "notebooks").exists()


@pytest.mark.slow
def test_nbgraders_own_command_refuses_a_duplicate_id(example):
    write(example, CHECKS, check_named("global_mean"))
    command = ["nbgrader", "generate_assignment", EXTREMES]
    done = subprocess.run(command, cwd=example, capture_output=True, text=True)
    assert done.returncode != 0
    assert "Give the new one another id." in done.stderr


@pytest.mark.slow
def test_a_lesson_of_the_course_is_proven(tmp_path):
    course, lesson = empty_course(tmp_path / "course"), "01_process_groups"
    shutil.copytree(REPOSITORY / "source" / lesson, course / "source" / lesson)
    shutil.copytree(REPOSITORY / "answers", course / "answers")
    done = ddpgrade(course, "verify")
    assert done.exit_code == 0, done.output
    counts = re.findall(r"(\d+) of (\d+)", done.output)
    assert len(counts) == 3
    assert all(good == tried != "0" for good, tried in counts)
