"""Every master still prints what it has stored."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from tests.classroom.tiny_course import LESSON, empty_course, refresh, save
from tests.masters.lessons import LESSONS, REPOSITORY, code_cells, master
from tests.shutdown.sitecustomize import STRICT

SANITIZER = Path(__file__).with_name("nbval.cfg")
FIRST_IS_QUICK = [
    LESSONS[0],
    *(pytest.param(name, marks=pytest.mark.lessons) for name in LESSONS[1:]),
]


def nbval(folder: Path, scratch: Path) -> subprocess.CompletedProcess:
    # nbval runs a notebook where it lies, and files left beside a master would go to students.
    copy = shutil.copytree(folder, scratch / folder.name)
    options = ["--nbval", "--nbval-current-env", "--nbval-cell-timeout=180"]
    options += [f"--nbval-sanitize-with={SANITIZER}", "--color=no", "-vv"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"{folder.name}.ipynb"],
        cwd=copy,
        env=os.environ | STRICT | {"PYTEST_ADDOPTS": ""},  # Those are for the outer run.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("lesson", FIRST_IS_QUICK)
def test_the_master_reproduces_its_outputs(lesson, tmp_path):
    done = nbval(REPOSITORY / "source" / lesson, tmp_path)
    if done.returncode != 0:
        pytest.fail(done.stdout, pytrace=False)
    assert f" {len(code_cells(master(lesson)))} passed" in done.stdout


@pytest.mark.lessons
def test_a_changed_output_fails_and_only_the_cell_number_is_forgiven(tmp_path):
    course = empty_course(tmp_path / "course")
    save(course, "# %%\nprint('Cell 7, line 9   loss 0.25')\n" * 4)
    refresh(course)
    path = course / "source" / LESSON / f"{LESSON}.ipynb"
    notebook = nbformat.read(path, 4)
    changes = [("7, line 9 ", "12, line 9"), ("line 9", "line 8"), ("0.25", "0.26")]
    for cell, (old, new) in zip(notebook.cells[1:], changes, strict=True):
        cell.outputs[0].text = cell.outputs[0].text.replace(old, new)
    nbformat.write(notebook, path)

    done = nbval(path.parent, tmp_path)

    assert done.returncode == 1
    assert "2 failed, 2 passed" in done.stdout
    assert "Cell 2: Cell outputs differ" in done.stdout
    assert "Cell 3: Cell outputs differ" in done.stdout
