"""Run one notebook's own tests by the rules of grading, and save nothing."""

from contextlib import closing
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from ddpgrade.classroom.autograde.autograder import run_settings
from ddpgrade.classroom.autograde.execute import execute
from ddpgrade.classroom.autograde.notebook_run import CodeCell
from ddpgrade.classroom.autograde.reference import is_test
from ddpgrade.classroom.autograde.scoring import Verdict
from ddpgrade.classroom.autograde.submission import files_in, is_notebook, printable
from ddpgrade.classroom.course import Course, CourseError, NotGraded


def run_tests(
    course: Course, lesson: str, notebook: NotebookNode, folder: Path
) -> dict[str, Verdict]:
    """Run every cell in the sandbox, and return each test cell's verdict by its grade id.

    The kernel gets a copy of the files in `folder`, and the judge only those of the lesson's
    master. The notebook's cells receive their outputs.
    Raises `NotGraded` if the notebook can't be run to its end.
    """
    code = (cell for cell in notebook.cells if cell.cell_type == "code")
    cells = [
        CodeCell(
            cell, f"code cell {n}", points=cell.metadata.nbgrader.points if is_test(cell) else None
        )
        for n, cell in enumerate(code, 1)
    ]
    # A notebook that was saved at the top of the course must not be shown the course.
    beside = {} if course.root.is_relative_to(folder.resolve()) else files_in(course, folder)
    files = {name: path for name, path in beside.items() if not is_notebook(name)}
    with closing(run_settings(course, lesson, every_cell=True)) as settings:
        return execute(cells, files, settings)[0]


def validate(course: Course, file: Path) -> tuple[list[str], int]:
    """A line for each of the notebook's tests that fails, and the number of its tests."""
    try:
        notebook = nbformat.read(file, 4)
        has_tests = any(map(is_test, notebook.cells))
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise CourseError(f"{file} is not a notebook: {error}") from error
    if not has_tests:
        raise CourseError(f"{file} has no test cells.")
    folder = file.resolve().parent
    lesson = folder.name if course.folder("source", folder.name).is_dir() else file.stem
    try:
        verdicts = run_tests(course, lesson, notebook, folder)
    except NotGraded as reason:
        raise CourseError(f"{file} can't be run: {printable(str(reason))}") from None
    failed = {name: verdict for name, verdict in verdicts.items() if verdict.kind != "passed"}
    return [printable(f"{name}: {each.headline}") for name, each in failed.items()], len(verdicts)
