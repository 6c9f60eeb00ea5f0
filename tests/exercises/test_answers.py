"""Proves each check: its starter fails, right answers pass, and wrong ones get their verdict."""

import ast
import inspect
import re
from pathlib import Path

import nbformat
import pytest
import torch

from ddpgrade import CheckFailed, check
from ddpgrade.checking.registry import built_in, built_in_lessons
from ddpgrade.classroom.autograde.judge.fixed_wording import FALLBACK, fixed_wording
from ddpgrade.classroom.autograde.judge.remote_launcher import killed_from_outside
from tests.masters.lessons import REPOSITORY, listed_answers, tasks

EVERY = [(lesson, exercise) for lesson in built_in_lessons() for exercise in built_in(lesson)]
EXERCISES = {exercise.id: exercise for _, exercise in EVERY}
LESSON_OF = {exercise.id: lesson for lesson, exercise in EVERY}
ANSWERS = [answer for lesson in built_in_lessons() for answer in listed_answers(lesson)]
RIGHT = [answer for answer in ANSWERS if answer.verdict is None]
WRONG = [answer for answer in ANSWERS if answer.verdict is not None]


def name(value):
    if isinstance(value, str):
        return f"{LESSON_OF[value]}-{value}"
    return f"{name(value.exercise)}-{value.code.__name__}"


def first_of_each(answers):
    return list({answer.exercise: answer for answer in reversed(answers)}.values())


def marked(values, quick):
    """`make test` has the `quick` ones, and `make validate` the others."""
    return [pytest.param(v, marks=[] if v in quick else [pytest.mark.lessons]) for v in values]


def test_exercise_ids_are_unique():
    assert len(EVERY) == len(EXERCISES) >= 86


@pytest.mark.parametrize("exercise", EXERCISES, ids=name)
def test_exercise_has_hints_three_ranks_and_enough_answers(exercise):
    assert len(EXERCISES[exercise].hints) >= 3
    assert 3 in EXERCISES[exercise].world_sizes
    assert sum(answer.exercise == exercise for answer in RIGHT) >= 2
    assert len({answer.verdict for answer in WRONG if answer.exercise == exercise}) >= 4


@pytest.mark.parametrize("answer", marked(RIGHT, quick=first_of_each(RIGHT)), ids=name)
def test_right_answer_passes(answer, capfd):
    generator = torch.get_rng_state()
    check(answer.exercise, answer.code)
    assert torch.equal(torch.get_rng_state(), generator)  # the notebook's draws stay as they were
    out, err = capfd.readouterr()
    assert out.startswith(f"{answer.exercise}: passed on ")
    assert err == ""  # nbgrader gives zero to a test cell that writes to stderr


@pytest.mark.slow
@pytest.mark.parametrize("answer", RIGHT, ids=name)
def test_right_answer_passes_on_other_values(answer, capsys):
    check(answer.exercise, answer.code, seed=7, world_sizes=(4,))
    assert "passed on 4 ranks" in capsys.readouterr().out


@pytest.mark.parametrize("answer", marked(WRONG, quick=first_of_each(WRONG)), ids=name)
def test_wrong_answer_gets_its_verdict(answer):
    with pytest.raises(CheckFailed) as failure:
        check(answer.exercise, answer.code)
    print(failure.value)  # for reading the verdicts with -s
    assert answer.verdict in str(failure.value)
    # In grading it must get a score, and a hidden test must be able to say what is wrong.
    assert not killed_from_outside(failure.value.diagnosis)
    check_file = Path(inspect.getfile(EXERCISES[answer.exercise].judge))
    assert fixed_wording(failure.value.mistake, check_file) != FALLBACK


@pytest.mark.parametrize("exercise", marked(EXERCISES, quick=list(EXERCISES)[:1]), ids=name)
def test_starter_fails(exercise):
    lesson = LESSON_OF[exercise]
    notebook = nbformat.read(REPOSITORY / "notebooks" / lesson / f"{lesson}.ipynb", as_version=4)
    answer, namespace = tasks(notebook)[exercise], {"__name__": "__main__"}
    for cell in notebook.cells:
        if cell.cell_type != "code" or cell.source.startswith("%%"):
            continue
        if cell.metadata.get("nbgrader", {}).get("grade_id") == answer:
            exec(cell.source, namespace)
            break
        kinds = (ast.Import, ast.ImportFrom)
        if cell.metadata.get("nbgrader", {}).get("solution"):
            kinds += (ast.ClassDef,)  # a later answer may inherit from it
        needed = [node for node in ast.parse(cell.source).body if isinstance(node, kinds)]
        exec(compile(ast.Module(needed, []), "<earlier cells>", "exec"), namespace)
    # The check names the answer: `overlap_ddp` is a class, and so is called `OverlapDDP`.
    sources = "\n".join(cell.source for cell in notebook.cells)
    starter = re.search(rf'\bcheck\(\s*"{exercise}",\s*(\w+)', sources)[1]
    with pytest.raises(CheckFailed) as failure:
        check(exercise, namespace[starter])
    assert failure.value.kind == "unwritten"
    assert "not written yet" in str(failure.value)
