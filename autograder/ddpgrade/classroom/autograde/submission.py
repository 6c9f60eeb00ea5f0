"""The files that a student handed in. None of them is trusted, and no link is followed."""

import fnmatch
import hashlib
import json
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from ddpgrade.classroom.course import Course, NotGraded
from ddpgrade.classroom.term.times import BadTime, parse_time

# nbgrader's exchange adds these, and needs them beside the feedback to return it.
RECEIPTS = ("timestamp.txt", "submission_secret.txt")
_LONGEST_RECEIPT = 4096
ABOVE = Path("..")  # submitted/STUDENT/, as seen from a lesson's folder in it


class DamagedNotebook(NotGraded):
    """A notebook's file isn't valid JSON, so it may hold work that can't be read."""


@dataclass(frozen=True)
class SubmittedCell:
    """A cell as it was handed in, with Jupyter's and nbgrader's ids if it still has them."""

    kind: str
    source: str
    id: str | None = None
    grade_id: str | None = None


def printable(text: str) -> str:
    """`text` with ? for each control character.

    Students choose file names and error texts, which end up on the instructor's terminal.
    """
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def files_in(course: Course, folder: Path) -> dict[Path, Path]:
    """The ordinary files, by relative path, without those that nbgrader ignores."""

    def wanted(path: Path) -> bool:
        ignored = any(fnmatch.fnmatch(path.name, pattern) for pattern in course.layout.ignore)
        return not ignored and not path.is_symlink()

    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if wanted(Path(parent, name))]
        for path in (Path(parent, name) for name in names):
            if wanted(path) and path.is_file():
                found[path.relative_to(folder)] = path
    return dict(sorted(found.items()))


def handed_in(course: Course, lesson: str, student: str) -> dict[Path, Path]:
    """A student's own files, by relative path. Notebooks and zips one folder up are among them."""
    files = files_in(course, course.folder("submitted", lesson, student))
    own = {name: path for name, path in files.items() if str(name) not in RECEIPTS}
    return own | {ABOVE / path.name: path for path in _misplaced(course, lesson, student)}


def has_submitted(course: Course, lesson: str, student: str) -> bool:
    """Whether the lesson has a folder of the student's, or a file of its name one folder up."""
    if course.folder("submitted", lesson, student).is_dir():
        return True
    return any(lesson in path.name for path in _misplaced(course, lesson, student))


def _misplaced(course: Course, lesson: str, student: str) -> list[Path]:
    """The notebooks and zips in submitted/STUDENT/, but for those named after another lesson."""
    above = course.folder("submitted", student=student)
    # In a layout of the instructor's own, the folder above may be the whole class's.
    if course.folder("submitted", lesson, student).parent != above or above.is_symlink():
        return []

    def may_be_this_lessons(name: str) -> bool:
        named = [each for each in course.lessons() if each in name]
        return not named or lesson in named

    return [
        path
        for path in sorted(above.glob("[!.]*"))
        if (is_notebook(path) or is_zip(path)) and path.is_file() and not path.is_symlink()
        if may_be_this_lessons(path.name)
    ]


def is_notebook(name: PurePath) -> bool:
    return ".ipynb" in name.name.lower() and not is_zip(name)  # it may be saved as NAME.ipynb.json


def is_zip(name: PurePath) -> bool:
    return name.suffix.lower() == ".zip"


def digest(files: dict[Path, Path]) -> str:
    total = hashlib.sha256()
    for name, path in files.items():
        total.update(os.fsencode(name) + b"\0")
        try:
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:
            total.update(b"unreadable")
    return total.hexdigest()


def receipts(course: Course, lesson: str, student: str) -> dict[Path, bytes]:
    """The contents of the files that nbgrader's exchange added to a submission."""
    paths = (course.folder("submitted", lesson, student) / name for name in RECEIPTS)
    found = {}
    for path in (path for path in paths if path.is_file() and not path.is_symlink()):
        try:
            with path.open("rb") as file:
                found[Path(path.name)] = file.read(_LONGEST_RECEIPT)
        except OSError as error:
            raise NotGraded(f"{path.name} can't be read: {error.strerror}") from None
    return found


def timestamp(course: Course, lesson: str, student: str) -> datetime | None:
    content = receipts(course, lesson, student).get(Path(RECEIPTS[0]), b"")
    text = content.decode("utf-8-sig", errors="replace").strip()
    try:
        return parse_time(text, course.stamp_zone) if text else None
    except BadTime as error:
        raise NotGraded(f"timestamp.txt holds {text[:60]!r}, which {error}") from None


def read_cells(file: Path) -> tuple[list[SubmittedCell], str | None]:
    """A notebook's cells and its kernel's name. Unlike nbformat, this insists on no schema."""
    try:
        notebook = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedNotebook(f"it is damaged, and not valid JSON ({error})") from None
    cells = _at(notebook, "cells")
    if not isinstance(cells, list):
        raise NotGraded("it is not a notebook, as it has no cells")
    written = [
        SubmittedCell(
            _text(cell, "cell_type") or "code",
            _source(_at(cell, "source")),
            _text(cell, "id") or _text(cell, "metadata", "id"),  # where Colab keeps it
            _text(cell, "metadata", "nbgrader", "grade_id"),
        )
        for cell in cells
    ]
    return written, _text(notebook, "metadata", "kernelspec", "name")


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any, *keys: str) -> str | None:
    found = _at(value, *keys)
    return found if isinstance(found, str) else None


def _source(source: Any) -> str:
    lines = source if isinstance(source, list) else [source]
    text = "".join(line for line in lines if isinstance(line, str))
    return text.replace("\r\n", "\n").encode(errors="replace").decode()
