"""What a lesson holds, read from its notebook's headings and nbgrader metadata."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

TaskKind = Literal["exercise", "question", "practice question"]

# Each part of the course, with the numbers of its lessons.
_PARTS = {
    "Part 1: Train with DDP": range(1, 5),
    "Part 2: Run real jobs": range(5, 9),
    "Part 3: Under the hood": range(9, 12),
    "Part 4: Put it together": range(12, 13),
    "Part 5: Train a language model": range(13, 17),
}


class Cell(NamedTuple):
    """A notebook's cell. `marks` is its nbgrader metadata."""

    kind: str
    text: str
    marks: dict[str, Any]
    id: str


@dataclass(frozen=True)
class Task:
    """Something that a lesson asks. `cell` is the id of the cell at which it starts."""

    kind: TaskKind
    id: str
    cell: str = ""

    def __str__(self) -> str:
        return f"{self.kind} `{self.id}`"


@dataclass(frozen=True)
class Outline:
    """A lesson's title, its goals and what it asks, in the notebook's order."""

    name: str
    title: str
    summary: str = ""
    tasks: tuple[Task, ...] = ()

    @property
    def notebook(self) -> str:
        return f"{self.name}/{self.name}.ipynb"

    @property
    def part(self) -> str:
        prefix = re.match(r"\d+", self.name)
        parts = (part for part, numbers in _PARTS.items() if prefix and int(prefix[0]) in numbers)
        return next(parts, "More lessons")


def lesson_names(course: Path) -> list[str]:
    notebooks = course.glob("*/*.ipynb")
    return sorted(path.stem for path in notebooks if path.stem == path.parent.name)


def cells(content: bytes) -> list[Cell] | None:
    """A notebook's cells, or None if this is no notebook."""
    try:  # without nbformat, which takes a good part of a second to import and validate
        return [
            Cell(
                cell["cell_type"],
                "".join(cell["source"]),
                dict(cell["metadata"].get("nbgrader", {})),
                str(cell.get("id", "")),
            )
            for cell in json.loads(content)["cells"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def read_cells(notebook: Path) -> list[Cell] | None:
    """The cells of a saved notebook, or None if it is missing or unreadable."""
    try:
        return cells(notebook.read_bytes())
    except OSError:
        return None


def outline(folder: Path) -> Outline | None:
    """The outline of the lesson in `folder`, or None if its notebook is missing or unreadable."""
    found = read_cells(folder / f"{folder.name}.ipynb")
    if found is None:
        return None
    prose = "\n".join(cell.text for cell in found if cell.kind == "markdown")
    prose = re.sub(r"(?s)```.*?```", "", prose)
    title = next(iter(re.findall(r"(?m)^# +(.+)", prose)), folder.name)
    return Outline(folder.name, title, _summary(prose), _tasks(found))


def _tasks(found: list[Cell]) -> tuple[Task, ...]:
    names = {cell.marks.get("grade_id") for cell in found}
    tasks: dict[tuple[TaskKind, str], str] = {}
    statement = ""
    for cell in found:
        name = str(cell.marks.get("grade_id", ""))
        if cell.kind == "markdown":
            statement = cell.id
        # An exercise is known by its test, since one answer may have several, as in the capstone.
        elif name.endswith("_visible"):
            tasks.setdefault(("exercise", name.removesuffix("_visible")), statement)
        elif f"{name}_test" in names:
            tasks.setdefault(("question", name), statement)
        elif call := re.search(r"""(?m)^practice\(["']([\w-]+)""", cell.text):
            tasks.setdefault(("practice question", call[1]), cell.id)
    return tuple(Task(kind, name, cell) for (kind, name), cell in tasks.items())


def _summary(prose: str) -> str:
    """The first two goals, from the list that a lesson opens with."""
    opening = prose.partition("\n## ")[0]
    goals = re.findall(r"(?m)^- +(.+(?:\n +\S.*)*)", opening)[:2]
    text = "; ".join(" ".join(goal.split()).rstrip(";.") for goal in goals)
    return text[:1].upper() + text[1:] + "." * bool(goals)
