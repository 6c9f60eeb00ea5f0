"""`set_up`'s files, and what grading makes of a notebook from Colab. None needs its packages."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from ddpgrade.classroom.autograde.autograder import Autograder
from ddpgrade.classroom.autograde.demonstrations import plan
from ddpgrade.classroom.autograde.recover import recover
from ddpgrade.classroom.autograde.submission import read_cells
from ddpgrade.classroom.course import Course
from ddpgrade.classroom.release.generate import register
from ddplab import colab
from ddplab.course import StartError
from tests.classroom.tiny_course import LESSON, RIGHT, hand_in, ready_course
from tests.colab.runtime import save_as_colab, set_up_cell


@pytest.fixture
def content(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}


def test_each_lesson_gets_a_folder_and_nothing_is_overwritten(content):
    colab.set_up(1)
    colab.set_up("08_multi_node")
    (script := content.cwd() / "train.py").write_text("mine")
    (content.cwd() / "train.sbatch").unlink()
    colab.set_up(8)

    assert script.read_text() == "mine"
    eighth = {f"08_multi_node/{name}" for name in ("questions.toml", "train.py", "train.sbatch")}
    assert files(content) == {"01_process_groups/questions.toml", *eighth}


def test_an_unknown_lesson_gets_the_list(content):
    with pytest.raises(StartError, match=r"no lesson '99'.*01_process_groups"):
        colab.set_up(99)
    assert files(content) == set()


def test_in_grading_it_does_nothing(content, monkeypatch):
    monkeypatch.setenv("NBGRADER_EXECUTION", "autograde")
    colab.set_up(1)
    assert (content.cwd(), files(content)) == (content, set())


@pytest.fixture(scope="module")
def recovered(tmp_path_factory):
    """Makes a solved notebook with a first cell of this text, and rebuilds it as grading does."""
    course = Course.open(ready_course(tmp_path_factory.mktemp("colab") / "course"))
    register(course, LESSON)
    (reference,) = Autograder.of(course, LESSON, every_cell=False).references

    def recovered(first_cell, answers=RIGHT, keep_metadata=True):
        path = hand_in(course.root, "ada", answers)
        notebook = nbformat.read(path, 4)
        notebook.cells.insert(0, new_code_cell(first_cell))
        save_as_colab(notebook, path, keep_metadata)
        return recover(reference, read_cells(path)[0])

    return recovered


def skippable(notebook):
    cells = notebook.code_cells
    unchanged = {index for index, cell in enumerate(cells) if cell.unchanged}
    return plan([cell.node.source for cell in cells], unchanged).skippable


@pytest.mark.parametrize(
    "cell",
    [
        set_up_cell(),
        '%pip install --quiet --no-deps "git+https://example.invalid/course"',
        "if True:\n    !pip install ddplab-0.1.0-py3-none-any.whl",
    ],
)
def test_the_set_up_cell_runs_no_pip_and_no_more_demonstrations(recovered, cell):
    notebook = recovered(cell)
    assert notebook.notes == []
    assert skippable(notebook) == {1}  # with a magic left in, every cell would run


def test_another_install_is_left_as_it_is(recovered):
    assert recovered("%pip install tqdm").code_cells[0].node.source == "%pip install tqdm"


def test_without_nbgraders_metadata_an_answer_is_found_by_colabs_id(recovered):
    unfinished = "def double(x:"  # so not by what it defines
    notebook = recovered(set_up_cell(), RIGHT | {"double": unfinished}, keep_metadata=False)
    answers = {cell.label: cell.node.source for cell in notebook.code_cells}
    assert answers["the answer double"] == unfinished
