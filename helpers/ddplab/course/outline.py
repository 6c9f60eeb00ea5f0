"""What a lesson holds, read from its notebook's headings and nbgrader metadata."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Outline:
    """A lesson's title, its goals and what it asks.

    `tasks` are the ids of its exercises and graded `questions`, in the notebook's order.
    """

    name: str
    title: str
    summary: str = ""
    tasks: tuple[str, ...] = ()
    questions: frozenset[str] = frozenset()

    @property
    def notebook(self) -> str:
        return f"{self.name}/{self.name}.ipynb"


def lesson_names(course: Path) -> list[str]:
    notebooks = course.glob("*/*.ipynb")
    return sorted(path.stem for path in notebooks if path.stem == path.parent.name)


def cells(content: bytes) -> list[tuple[str, str, dict[str, Any]]] | None:
    """Each cell's type, text and nbgrader metadata, or None if this is no notebook."""
    try:  # without nbformat, which takes a good part of a second to import and validate
        return [
            (cell["cell_type"], "".join(cell["source"]), dict(cell["metadata"].get("nbgrader", {})))
            for cell in json.loads(content)["cells"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def outline(folder: Path) -> Outline | None:
    """The outline of the lesson in `folder`, or None if its notebook is missing or unreadable."""
    try:
        found = cells((folder / f"{folder.name}.ipynb").read_bytes())
    except OSError:
        return None
    if found is None:
        return None
    ids = dict.fromkeys(str(marks["grade_id"]) for _, _, marks in found if "grade_id" in marks)
    questions = frozenset(name for name in ids if f"{name}_test" in ids)
    # An exercise is known by its test, since one answer may have several, as the capstone's has.
    tasks = tuple(
        n.removesuffix("_visible") for n in ids if n in questions or n.endswith("_visible")
    )
    prose = "\n".join(text for kind, text, _ in found if kind == "markdown")
    prose = re.sub(r"(?s)```.*?```", "", prose)
    title = next(iter(re.findall(r"(?m)^# +(.+)", prose)), folder.name)
    return Outline(folder.name, title, _summary(prose), tasks, questions)


def _summary(prose: str) -> str:
    """The first two goals, from the list that a lesson opens with."""
    opening = prose.partition("\n## ")[0]
    goals = re.findall(r"(?m)^- +(.+(?:\n +\S.*)*)", opening)[:2]
    return "; ".join(" ".join(goal.split()).rstrip(";.") for goal in goals) + "." * bool(goals)
