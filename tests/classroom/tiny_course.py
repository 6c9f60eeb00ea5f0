"""A course without torch, so that the classroom's tests take seconds on real nbgrader."""

import contextlib
import csv
import functools
import shutil
import tempfile
from pathlib import Path

import nbformat
from nbgrader.api import Gradebook
from typer.testing import CliRunner

from ddpgrade.classroom.autograde.sandbox import unavailable
from ddpgrade.classroom.course import Course
from ddpgrade.classroom.release.generate import release
from ddpgrade.cli import app
from tools import lesson as lesson_tool

REPOSITORY = Path(__file__).resolve().parents[2]
LESSON = "01_sums"
HIDDEN_VALUE, KEY = "48611", "quince"
MASTER = f"""\
# %% [markdown]
# # Sums

# %%
print("two and two make", 2 + 2)


# %% solution="double"
def double(x):
    ### BEGIN SOLUTION
    return x + x
    ### END SOLUTION


# %% test="double_visible" points=2
assert double(2) == 4, "double(2) should be four"

# %% test="double_hidden" points=3
# The same, on other numbers.
### BEGIN HIDDEN TESTS
print("trying", {HIDDEN_VALUE})
assert double({HIDDEN_VALUE}) == 2 * {HIDDEN_VALUE}, {HIDDEN_VALUE}
### END HIDDEN TESTS

# %% solution="q_fruit"
q_fruit = None
### BEGIN SOLUTION
q_fruit = "{KEY}"
### END SOLUTION

# %% test="q_fruit_test" points=1.5
assert q_fruit is not None
### BEGIN HIDDEN TESTS
assert q_fruit == "{KEY}"
### END HIDDEN TESTS
"""
# The same, with the question marked by `check_answer`.
CHECKED = MASTER[: MASTER.index("assert q_fruit is not None")] + (
    'from ddpgrade import check_answer\n\ncheck_answer("q_fruit", q_fruit, among=str)\n'
    f'### BEGIN HIDDEN TESTS\ncheck_answer("q_fruit", q_fruit, key="{KEY}")\n### END HIDDEN TESTS\n'
)
RIGHT = {"double": "def double(x):\n    return 2 * x", "q_fruit": f"q_fruit = {KEY!r}"}


def empty_course(root: Path) -> Path:
    root.mkdir(parents=True)
    shutil.copy(REPOSITORY / "nbgrader_config.py", root)
    if unavailable():
        configure(root, "c.Sandbox.enabled = False")
    return root


def configure(root: Path, *lines: str) -> None:
    with (root / "nbgrader_config.py").open("a") as config:
        config.writelines(f"{line}\n" for line in lines)


def tiny_course(root: Path, master: str = MASTER) -> Path:
    """Like a fresh clone: a master and its student version, and no gradebook."""
    save(empty_course(root), master)
    release(Course.open(root), LESSON, gradebook=False)
    return root


def ready_course(root: Path, master: str = MASTER) -> Path:
    """The same with an empty gradebook, which is copied since nbgrader takes seconds to make it."""
    (tiny_course(root, master) / "gradebook.db").write_bytes(_empty_gradebook())
    return root


@functools.cache
def _empty_gradebook() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "gradebook.db")
        Gradebook(f"sqlite:///{file}", "ddplab").close()
        return file.read_bytes()


def save(root: Path, text: str, lesson: str = LESSON) -> None:
    file = root.parent / "lesson.py"
    file.write_text(text, encoding="utf-8")
    with contextlib.chdir(root):
        lesson_tool.save(lesson, file)


def refresh(root: Path, *lessons: str) -> None:
    with contextlib.chdir(root):
        lesson_tool.refresh(list(lessons))


def ddpgrade(root: Path, *arguments: str):
    with contextlib.chdir(root):
        return CliRunner().invoke(app, arguments, catch_exceptions=False)


def exported(root: Path) -> dict[tuple[str, str], tuple[str, str, str]]:
    """(student, lesson) -> (score, max_score, status), read back from `ddpgrade export`."""
    assert ddpgrade(root, "export", "grades.csv").exit_code == 0
    with open(root / "grades.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["student_id", "assignment", "score", "max_score", "status"]
    return {(student, lesson): tuple(rest) for student, lesson, *rest in rows}


def answer(path: Path, answers: dict[str, str]) -> None:
    """Type into a student notebook's answer cells."""
    notebook = nbformat.read(path, 4)
    cells = {cell.metadata.get("nbgrader", {}).get("grade_id"): cell for cell in notebook.cells}
    for name, source in answers.items():
        cells[name].source = source
    nbformat.write(notebook, path)


def hand_in(root: Path, student: str, answers: dict[str, str]) -> Path:
    """Put a notebook straight into submitted/, as an instructor without an exchange does."""
    folder = root / "submitted" / student / LESSON
    shutil.copytree(root / "notebooks" / LESSON, folder, dirs_exist_ok=True)
    answer(folder / f"{LESSON}.ipynb", answers)
    return folder / f"{LESSON}.ipynb"


def snapshot(folder: Path) -> dict[Path, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}
