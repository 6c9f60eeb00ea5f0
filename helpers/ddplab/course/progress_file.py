"""What a student has done in one lesson, kept in a small file in that lesson's folder.

    {"version": 1, "sections": {"exercises": {"init_group": {"passed": true}}, "questions": {}}}

It is a convenience: it never counts toward a grade, and trouble with it never raises.
"""

import itertools
import json
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddplab.course import atomic
from ddplab.course.folders import is_instructors

FILE_NAME = "ddplab-progress.json"

_LOCK_SECONDS = 10
_NEWER = (
    f"{FILE_NAME} was written by a newer ddplab. It is left as it is, "
    "and progress isn't saved until you upgrade."
)

Sections = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class StoredProgress:
    """The content of a progress file.

    `notice` is for the student: a damaged file was set aside, or the file can't be used.
    """

    sections: Sections = field(default_factory=dict)
    notice: str | None = None


def read(folder: str | os.PathLike[str]) -> StoredProgress:
    """A lesson's progress. A damaged file is set aside under another name, and never deleted."""
    from ddplab.course.schema import Damaged, NewerVersion

    path = Path(folder, FILE_NAME)
    try:
        try:
            return StoredProgress(_load(path))
        except Damaged:
            with _lock(path):  # and look again, since another kernel may have replaced it
                return _load_or_set_aside(path)
    except NewerVersion:
        return StoredProgress(notice=_NEWER)
    except OSError as error:
        return StoredProgress(notice=f"{FILE_NAME} is damaged or can't be read ({_cause(error)}).")


def write(folder: str | os.PathLike[str], section: str, key: str, value: Any) -> str | None:
    """Store one JSON value, or delete it if it is None. Returns a notice, if there is one."""
    from ddplab.course.schema import VERSION, NewerVersion

    if is_instructors(Path(folder).absolute()):
        return "Progress isn't saved in the course's own folders, whose files go to students."
    path = Path(folder, FILE_NAME)
    try:
        with _lock(path):
            stored = _load_or_set_aside(path)
            entries = stored.sections.setdefault(section, {})
            if value is None:
                entries.pop(key, None)
            else:
                entries[key] = value
            document = {"version": VERSION, "sections": stored.sections}
            atomic.replace_file(path, json.dumps(document, indent=1).encode() + b"\n")
            return stored.notice
    except NewerVersion:
        return _NEWER
    except OSError as error:
        return f"Your progress isn't saved: {FILE_NAME} can't be written ({_cause(error)})."


def _lock(path: Path) -> AbstractContextManager[object]:
    from filelock import FileLock  # late, as it brings asyncio into every rank and command

    path.parent.stat()  # FileLock would bring back a folder that the student has moved away
    return FileLock(path.with_name(f".{path.stem}.lock"), timeout=_LOCK_SECONDS)


def _load(path: Path) -> Sections:
    from ddplab.course.schema import ProgressFile

    try:
        return ProgressFile.parse(path.read_bytes()).sections
    except FileNotFoundError:
        return {}


def _load_or_set_aside(path: Path) -> StoredProgress:
    from ddplab.course.schema import Damaged

    try:
        return StoredProgress(_load(path))
    except Damaged:
        names = (path.with_name(f"{path.stem}.damaged-{n}.json") for n in itertools.count(1))
        aside = path.rename(next(name for name in names if not os.path.lexists(name)))
        return StoredProgress(
            notice=f"{FILE_NAME} was damaged, so this lesson's progress starts again. "
            f"The old file is kept as {aside.name}, and your notebook is untouched."
        )


def _cause(error: OSError) -> str:
    return (
        "another kernel holds it"
        if isinstance(error, TimeoutError)
        else error.strerror or str(error)
    )
