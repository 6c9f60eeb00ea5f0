"""A student's day on Colab's versions of the packages: set-up, a whole lesson, and its grade."""

import shutil
import sys
from types import SimpleNamespace

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from tests.classroom.mishaps import autograded, results
from tests.colab import runtime
from tests.masters.lessons import (
    LESSONS,
    REPOSITORY,
    answers,
    code_cells,
    grade_id,
    master,
    points,
)
from tests.masters.test_grading import failures, grade, hand_in, released

pytestmark = pytest.mark.slow

LESSON = LESSONS[0]
SOLVED = answers(master(LESSON))
REMOVED = "tomlkit"  # Colab has everything, and a later one may not


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """A kernel in which one cell has run, and then the set-up cell."""
    root = tmp_path_factory.mktemp("colab")
    content, python = root / "content", runtime.create(root / "environment")
    runtime.run(python, "-m", "pip", "uninstall", "--yes", REMOVED)
    runtime.run(sys.executable, "-m", "build", "--wheel", "--outdir", content, REPOSITORY)
    before, cell = runtime.versions(python), new_code_cell(runtime.set_up_cell(content))
    with runtime.colab_kernel(python, content) as kernel:
        kernel.run("def earlier():\n    1 / 0", watched=True)
        reply = runtime.run_cell(kernel, cell)
        assert reply.error == ""
        yield SimpleNamespace(python=python, kernel=kernel, before=before, cell=cell, reply=reply)
    shutil.rmtree(root / "environment")


def test_the_cell_adds_what_is_missing_and_replaces_nothing(colab):
    assert (colab.before["ipython"], colab.before["notebook"]) == ("7.34.0", "6.5.7")
    after = runtime.versions(colab.python)
    assert after.keys() - colab.before.keys() == {"ddplab", REMOVED}
    assert colab.before.items() <= after.items()
    assert f"Installed {REMOVED}." in colab.reply.text
    assert colab.kernel.run(f"import {REMOVED}").error == ""


def test_a_package_that_needs_another_jupyter_is_refused(colab):
    before = runtime.versions(colab.python)
    reply = colab.kernel.run(
        "from ddplab.colab_packages import Requirement, install\n"
        "install([Requirement('nbgrader==0.9.5')])"
    )
    assert "pip couldn't add nbgrader" in reply.error and "constraint" in reply.error
    assert runtime.versions(colab.python) == before


def test_the_doctor_asks_for_no_upgrade(colab):
    text = colab.kernel.run("ddplab.doctor()").text
    assert "This machine is ready" in text and "pip install" not in text


def test_a_diagnosis_names_a_cell_from_before_the_import(colab):
    assert "Cell 1, line 2  1 / 0" in colab.kernel.run("ddplab.launch(earlier)").error


def test_the_ranks_magic_names_its_own_lines(colab):
    reply = colab.kernel.run("# A comment\n%%ranks 2\n[][0]")
    (count,) = (content["execution_count"] for content in reply.of("execute_input"))
    assert f"Cell {count}, line 3  [][0]" in reply.error


def test_an_answer_whose_cell_failed_is_not_passed(colab):
    run = colab.kernel.run
    run(f"import torch, torch.distributed as dist\n{SOLVED['global_mean']}", watched=True)
    run("def global_mean(values:", watched=True)
    reply = run("import ddpgrade\nddpgrade.check('global_mean', global_mean)", watched=True)
    assert "only your old definition" in reply.error


@pytest.fixture(scope="module")
def worked(colab):
    """The student's notebook, answered and run, and the kernel's replies."""
    notebook = nbformat.read(REPOSITORY / "notebooks" / LESSON / f"{LESSON}.ipynb", 4)
    replies = []
    for cell in code_cells(notebook):
        cell.source = SOLVED.get(grade_id(cell), cell.source)
        replies.append(runtime.run_cell(colab.kernel, cell))
    notebook.cells.insert(0, colab.cell)
    return notebook, replies


def test_a_whole_lesson_runs_with_its_pictures_and_widgets(worked):
    _, replies = worked
    assert [reply.error for reply in replies if reply.error] == []
    shown = (each for reply in replies for each in reply.of("display_data", "execute_result"))
    kinds = {kind for content in shown for kind in content["data"]}
    assert {"image/png", "text/html", "application/vnd.jupyter.widget-view+json"} <= kinds


def test_the_saved_notebook_grades_like_one_from_jupyterlab(worked, tmp_path):
    course = released(tmp_path, LESSON)
    hand_in(course, LESSON, "lab", SOLVED)
    for student in ("colab", "stripped"):
        path = course / "submitted" / student / LESSON / f"Copy of {LESSON}.ipynb"
        runtime.save_as_colab(worked[0], path, keep_metadata=student == "colab")
    ran = {}
    for student in ("lab", "colab", "stripped"):
        grade(course, LESSON, student)
        assert results(course, LESSON)[student].score == sum(points(master(LESSON)).values())
        cells = code_cells(autograded(course, student, LESSON))
        assert [cell.outputs for cell in cells if failures(cell)] == []
        ran[student] = [cell.source for cell in cells if cell.execution_count]
    assert ran["colab"][1:] == ran["stripped"][1:] == ran["lab"]
    (note,) = results(course, LESSON)["colab"].notes
    assert "was graded in place of" in note
