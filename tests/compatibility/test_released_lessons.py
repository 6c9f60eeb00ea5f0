"""The release's student notebooks, solved with its answers, earn its scores in today's course.

`make validate` grades the first lesson, right and partly wrong, in `test_released_class.py`.
"""

import shutil

import nbformat
import pytest

from tests.compatibility import released
from tests.compatibility.released import CONFIG, FIRST, REPOSITORY, load, run
from tests.kernels import run_all

POINTS = load("expected.json")["points"]
# These also run their demonstrations, which use launch, torchrun and the plots.
WHOLE = (FIRST, "04_training_step")

pytestmark = pytest.mark.slow


def errors(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return [output for output in outputs if output.output_type == "error"]


@pytest.mark.parametrize("lesson", POINTS)
def test_a_solved_lesson_earns_the_same_in_every_test_cell(files, tmp_path, lesson):
    course = released.make_course(tmp_path, lesson, REPOSITORY / CONFIG)
    folder = shutil.copytree(files / "notebooks" / lesson, course / "submitted" / "ada" / lesson)
    released.solve(folder / f"{lesson}.ipynb", load("answers.json")[lesson])

    run(course, "ddpgrade", "grade", lesson, *(["--every-cell"] if lesson in WHOLE else []))

    assert errors(nbformat.read(course / "autograded/ada" / lesson / f"{lesson}.ipynb", 4)) == []
    assert released.auto_scores(course, lesson, "ada") == POINTS[lesson]


def test_the_welcome_notebook_runs(files, tmp_path):
    folder = shutil.copytree(files / "student", tmp_path / "student")
    notebook = nbformat.read(folder / "Welcome.ipynb", 4)
    run_all(notebook, folder)
    assert errors(notebook) == []
    (magic,) = (cell for cell in notebook.cells if cell.source.startswith("%%ranks"))
    assert "rank 1" in str(magic.outputs)
