"""Edit a lesson's master as a plain Python file, and refresh its stored outputs.

Run it from the top folder of the course. Cell markers in the Python file:

    # %% solution="global_mean"                  an answer cell
    # %% test="global_mean_visible" points=2     a locked autograder test
    # %% tags=["nbval-ignore-output"]            any cell may have tags
    # %% [markdown]
    # %% [markdown] hints="global_mean"          stays empty; the check's hints are put in it
"""

import difflib
import re
import shutil
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Annotated

import jupytext
import nbformat
import typer
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from nbgrader.preprocessors import Execute
from rich.text import Text
from traitlets.config import Config

from ddpgrade.checking import CHECKS_FILE
from ddpgrade.checking.hints import hints_html
from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.release.generate import release, student_files
from ddplab.course.atomic import replace_file

PERCENT = {
    "extension": ".py",
    "format_name": "percent",
    "notebook_metadata_filter": "-all",
    "cell_metadata_filter": "all",
}
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
HIDDEN_TESTS = re.compile(r"(?s)### BEGIN HIDDEN TESTS.*?### END HIDDEN TESTS")
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


@app.command()
def edit(lesson: str, file: Path) -> None:
    """Write the master of LESSON to FILE, a temporary jupytext percent file."""
    course = Course.open(Path.cwd())
    notebook = read(course.master(course.require(lesson)))
    for cell in notebook.cells:
        collapse(cell)
    notebook.metadata = {}
    replace_file(percent_file(course, file), jupytext.writes(notebook, dict(PERCENT)).encode())
    print(f"Wrote {file}")


@app.command()
def save(lesson: str, file: Path) -> None:
    """Write FILE back to the master of LESSON, creating it if it is new."""
    course = Course.open(Path.cwd())
    if not NAME.fullmatch(lesson):
        raise CourseError(f"A lesson's name is letters, digits, _ and -, unlike {lesson!r}.")
    if not percent_file(course, file).is_file():
        raise CourseError(f"There is no file {file}.")
    text = file.read_text(encoding="utf-8")
    if not re.search(r"^# %%", text, re.MULTILINE):
        raise CourseError(f"{file} has no cells: each starts with a line `# %%`.")

    cells = jupytext.reads(text, dict(PERCENT)).cells
    for cell in cells:
        expand(cell)
    master = course.master(lesson)
    inherit(cells, read(master).cells if master.exists() else [])
    write(master, nbformat.v4.new_notebook(cells=cells))
    print(f"Saved {master.relative_to(course.root)}. Next: make refresh LESSON={lesson}")


@app.command()
def refresh(lessons: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run the masters, store their outputs and regenerate the student versions."""
    course = Course.open(Path.cwd())
    for lesson in course.select(lessons or []):
        student_files(course, lesson)  # A master that nbgrader refuses needn't be run first.
        master = course.master(lesson)
        before = master.read_bytes()
        notebook = execute(master, course.config)
        if master.read_bytes() != before:
            raise CourseError(f"{master.name} was edited while it ran. Refresh it again.")
        write(master, notebook)
        release(course, lesson, gradebook=False)
        print(f"Refreshed {lesson}")


def percent_file(course: Course, file: Path) -> Path:
    """Return `file` if it is a .py file that won't be released to students."""
    if file.suffix != ".py":
        raise CourseError(f"The percent file's name must end in .py, unlike {file}.")
    if any(file.resolve().is_relative_to(course.folder(step)) for step in ("source", "release")):
        raise CourseError(f"{file} would go to students with its solutions. Keep it elsewhere.")
    return file


def read(master: Path) -> NotebookNode:
    try:
        return nbformat.read(master, as_version=4)
    except (OSError, ValueError) as error:
        raise CourseError(f"Can't read {master}: {error}") from error


def write(master: Path, notebook: NotebookNode) -> None:
    notebook.metadata = nbformat.from_dict(METADATA)
    fill_hints(notebook.cells, master)
    for cell in filter(is_hidden_test, notebook.cells):
        cell.metadata["jupyter"] = {"source_hidden": True}
    replace_file(master, (nbformat.writes(notebook) + "\n").encode())


def fill_hints(cells: list[NotebookNode], master: Path) -> None:
    """Give each cell that is marked `hints=` the present hints of that exercise's check."""
    if not (marked := [cell for cell in cells if "hints" in cell.metadata]):
        return
    from ddpgrade.checking.registry import added_by, built_in  # it imports torch

    exercises = [*built_in(master.stem), *added_by(master.parent.glob(CHECKS_FILE))]
    hints = {exercise.id: exercise.hints for exercise in exercises}
    for cell in marked:
        if not hints.get(cell.metadata.hints):
            raise CourseError(f"No check of {master.stem} has hints for {cell.metadata.hints!r}.")
        cell.source = hints_html(hints[cell.metadata.hints])


def is_hidden_test(cell: NotebookNode) -> bool:
    """Whether the cell has hidden tests, and nothing but comments for students to see."""
    public, regions = HIDDEN_TESTS.subn("", cell.source)
    return regions > 0 and not re.search(r"(?m)^\s*[^#\s]", public)


def long_form(grade_id: str, points: float | None) -> dict[str, object]:
    """nbgrader's metadata for a test cell, or for an answer cell if there are no points."""
    is_test = points is not None
    flags = {"grade": is_test, "locked": is_test, "solution": not is_test, "task": False}
    metadata: dict[str, object] = {**flags, "grade_id": grade_id, "schema_version": 3}
    return metadata | {"points": points} if is_test else metadata


def collapse(cell: NotebookNode) -> None:
    """Turn an answer's or a test's nbgrader metadata into a short marker. Others keep theirs."""
    if "hints" in cell.metadata:
        cell.source = ""
    if is_hidden_test(cell):
        cell.metadata.pop("jupyter", None)
    full = cell.metadata.get("nbgrader", {})
    grade_id, points = full.get("grade_id"), full.get("points")
    if full == long_form(grade_id, points):
        del cell.metadata["nbgrader"]
        short = {"solution": grade_id} if points is None else {"test": grade_id, "points": points}
        cell.metadata = short | cell.metadata


def expand(cell: NotebookNode) -> None:
    """Turn a short marker, `solution=` or `test=`, into nbgrader's metadata."""
    metadata = cell.metadata
    for layout in ("lines_to_next_cell", "lines_to_end_of_cell_marker"):
        metadata.pop(layout, None)
    if unread := metadata.get("incorrectly_encoded_metadata") or metadata.get("title"):
        raise CourseError(f'Can\'t read the marker `# %% {unread}`. Write key="value".')
    solution, test, points = (metadata.pop(key, None) for key in ("solution", "test", "points"))
    if solution is None and test is None and points is None:
        return
    grade_id = test or solution
    if not isinstance(grade_id, str) or not NAME.fullmatch(grade_id):
        raise CourseError(f"A cell's name is letters, digits, _ and -, unlike {grade_id!r}.")
    if solution and (test or points is not None):
        raise CourseError(f"Cell {solution} is an answer: `test` and `points` go on its test.")
    if test and not (type(points) in (int, float) and points >= 0):
        raise CourseError(f"Test cell {test} needs its points, such as points=2.")
    metadata["nbgrader"] = long_form(grade_id, points)


def inherit(cells: list[NotebookNode], old_cells: list[NotebookNode]) -> None:
    """Give each cell the id that it has in the old master, and its outputs if it is unedited."""
    unclaimed = [old for old in old_cells if "id" in old]
    names = [cell.metadata.get("nbgrader", {}).get("grade_id") for cell in cells]
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise CourseError(f"More than one cell is named {', '.join(repeated)}.")

    # Unchanged cells choose first, so that an edited look-alike can't take their id.
    sources = {old.source for old in old_cells}
    for cell, name in sorted(
        zip(cells, names, strict=True), key=lambda pair: pair[0].source not in sources
    ):
        peers = [
            old
            for old in unclaimed
            if old.cell_type == cell.cell_type
            and old.metadata.get("nbgrader", {}).get("grade_id") == name
        ]
        former = closest(cell.source, peers)
        if "hints" in cell.metadata:
            name, former = f"{cell.metadata.hints}_hints", None
        cell.id = name or (former.id if former else uuid.uuid4().hex[:8])
        if former:
            unclaimed.remove(former)
            if cell.cell_type == "code" and cell.source == former.source:
                cell.outputs, cell.execution_count = former.outputs, former.execution_count


def closest(source: str, cells: list[NotebookNode]) -> NotebookNode | None:
    texts = [cell.source for cell in cells]
    match = [source] if source in texts else difflib.get_close_matches(source, texts, 1, 0.5)
    return cells[texts.index(match[0])] if match else None


def execute(master: Path, config: Config) -> NotebookNode:
    """Run the master in a scratch copy of its folder, and drop its live widgets."""
    notebook = read(master)
    with tempfile.TemporaryDirectory(prefix="ddplab-") as scratch:
        folder = shutil.copytree(master.parent, Path(scratch, master.parent.name))
        client = NotebookClient(
            notebook,
            kernel_name="python3",
            config=config,
            timeout=Execute(config=config).timeout,
            record_timing=False,
            store_widget_state=False,
            resources={"metadata": {"path": str(folder)}},
        )
        try:
            client.execute()
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            detail = Text.from_ansi(str(error)).plain
            raise CourseError(f"{master.name} failed, and is unchanged.\n{detail}") from error

    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = join_neighbours(cell.outputs)
        for output in cell.get("outputs", []):
            # A view names a widget that died with the kernel; its fallback stays.
            output.get("data", {}).pop(WIDGET_VIEW, None)
            if output.get("name") == "stderr" or output.output_type == "error":
                raise CourseError(
                    f"{master.name} is unchanged: this cell wrote to stderr or showed an error, "
                    f"which nbgrader counts as a failure.\n\n{cell.source}\n\n"
                    f"{output.get('text') or output.get('evalue')}"
                )
    return notebook


def join_neighbours(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Join adjacent pieces of printed text. nbclient would join them across other outputs too."""
    joined: list[NotebookNode] = []
    for output in outputs:
        if joined and output.output_type == "stream" and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


if __name__ == "__main__":
    try:
        app()
    except CourseError as error:
        sys.exit(str(error))
