"""Run one notebook's own tests by the rules of grading. `nbgrader validate` always exits 0."""

from pathlib import Path

import nbformat

from ddpgrade.classroom.autograde.autograder import conditions_of, is_notebook
from ddpgrade.classroom.autograde.execute import Step, execute
from ddpgrade.classroom.autograde.submission import files_in, printable
from ddpgrade.classroom.autograde.template import grade_id, is_test
from ddpgrade.classroom.course import Course, CourseError, NotGraded


def validate(course: Course, file: Path) -> tuple[list[str], int]:
    """A line for each test that fails, and the number of tests."""
    try:
        cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise CourseError(f"{file} is not a notebook: {error}") from error
    steps = [
        Step(
            cell, f"code cell {n}", points=cell.metadata.nbgrader.points if is_test(cell) else None
        )
        for n, cell in enumerate(cells, 1)
    ]
    points = {grade_id(step.cell): step.points for step in steps if step.points is not None}
    if not points:
        raise CourseError(f"{file} has no test cells.")
    folder = file.resolve().parent
    # A notebook that was saved at the top of the course must not be shown the course.
    beside = {} if course.root.is_relative_to(folder) else files_in(course, folder)
    files = {name: path for name, path in beside.items() if not is_notebook(name)}
    try:
        verdicts, _ = execute(steps, files, conditions_of(course, every_cell=True))
    except NotGraded as reason:
        raise CourseError(f"{file} can't be run: {printable(str(reason))}") from None
    failed = [(name, verdict) for name, verdict in verdicts.items() if verdict.headline]
    return [printable(f"{name}: {verdict.headline}") for name, verdict in failed], len(points)
