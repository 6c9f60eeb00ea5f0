"""Copying lessons to a student, never over a file, and telling their edits from an upgrade's.

The folder's .ddplab-copied.json holds a fingerprint of each file as it was copied:

    {"version": 1, "files": {"01_process_groups/01_process_groups.ipynb": "<sha256>"}}
"""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddplab.course import COPIED_FILE, StartError, atomic, welcome
from ddplab.course.folders import is_instructors
from ddplab.course.lab import has_kernel
from ddplab.course.outline import cells, lesson_names


@dataclass(frozen=True)
class LessonDifference:
    """A lesson that differs from the installed one, by a student's edit or by an upgrade.

    Neither flag is set if there is no stored fingerprint to tell by.
    """

    lesson: str
    edited: bool
    outdated: bool


@dataclass(frozen=True)
class CopyResult:
    """The files that were added, and the lessons that were there already and differ."""

    added: list[str]
    differences: list[LessonDifference]


def copy_lessons(lessons: Path, target: Path) -> CopyResult:
    """Copy the files that `target` lacks, and compare those that it has."""
    _refuse_instructors(lessons, target)
    known = _read_fingerprints(target)
    added: list[str] = []
    differing: dict[str, list[tuple[bool, bool]]] = {}
    for name, content in _originals(lessons).items():
        with _explained(target / name):
            if _create(target / name, content):
                added.append(name)
            theirs, ours = _fingerprint((target / name).read_bytes()), _fingerprint(content)
        if theirs == ours:
            known[name] = ours
        else:
            then = known.get(name)
            flags = (then not in (None, theirs), then not in (None, ours))
            differing.setdefault(_lesson_of(name), []).append(flags)
    _write_fingerprints(target, known)
    differences = [
        LessonDifference(lesson, *map(any, zip(*flags, strict=True)))
        for lesson, flags in differing.items()
    ]
    return CopyResult(added, differences)


def fresh_copy(lessons: Path, target: Path, wanted: str) -> tuple[Path, Path | None]:
    """Put the installed lesson in `target`. Returns it, and where the old one is kept."""
    _refuse_instructors(lessons, target)
    lesson = _choose([*lesson_names(lessons), "welcome"], wanted)
    files = {name: data for name, data in _originals(lessons).items() if _lesson_of(name) == lesson}
    place = target / (welcome.NAME if lesson == "welcome" else lesson)
    if has_kernel(place):
        raise StartError(
            f"{place.name} is open, so nothing was changed: it may hold work that isn't saved. "
            "In JupyterLab, go to it, save it, and choose File > Close and Shut Down Notebook. "
            "Do the same for any notebook beside it. Then run this command again."
        )
    backups = (place.with_stem(f"{place.stem}-old-{n}") for n in itertools.count(1))
    kept = next(b for b in backups if not os.path.lexists(b)) if os.path.lexists(place) else None
    # The new copy is complete before the old one moves, so a full disk changes nothing.
    with _explained(place), atomic.replacing(place, backup=kept) as draft:
        for name, content in files.items():
            _create(draft.parent / name, content)
    fingerprints = {name: _fingerprint(content) for name, content in files.items()}
    _write_fingerprints(target, _read_fingerprints(target) | fingerprints)
    return place, kept


def _choose(names: list[str], wanted: str) -> str:
    """The lesson that `wanted` names, by its name or by its number."""
    for name in names:
        if wanted.rstrip("/") == name or name.startswith(f"{wanted:0>2}_"):
            return name
    raise StartError(f"There is no lesson {wanted!r}. Choose from: {', '.join(names)}.")


def _refuse_instructors(lessons: Path, target: Path) -> None:
    if target.resolve().is_relative_to(lessons.resolve()):
        raise StartError(f"{lessons} is regenerated, which would delete your work. Use another.")
    if is_instructors(target.resolve()):
        raise StartError(f"{target} holds the course's own files, not a student's. Use another.")


def _originals(lessons: Path) -> dict[str, bytes]:
    files = {welcome.NAME: welcome.TEMPLATE.read_bytes()}
    for file in sorted(lessons.rglob("*")):
        name = file.relative_to(lessons)
        if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            files[name.as_posix()] = file.read_bytes()
    return files


def _lesson_of(name: str) -> str:
    return "welcome" if name == welcome.NAME else name.partition("/")[0]


def _fingerprint(content: bytes) -> str:
    """A hash of a file. Of a notebook only the text counts, so running it is no edit."""
    if (found := cells(content)) is not None:
        content = json.dumps([(cell.kind, cell.text) for cell in found if cell.text]).encode()
    return hashlib.sha256(content).hexdigest()


def _read_fingerprints(target: Path) -> dict[str, str]:
    """The fingerprints that were stored, or none if they can't be read."""
    from ddplab.course.schema import CopiedFile, Damaged, NewerVersion

    try:
        return CopiedFile.parse((target / COPIED_FILE).read_bytes()).files
    except (OSError, Damaged, NewerVersion):
        return {}


def _write_fingerprints(target: Path, files: dict[str, str]) -> None:
    """Store the fingerprints, unless a later ddplab's are there."""
    from ddplab.course.schema import VERSION, CopiedFile, Damaged, NewerVersion

    try:
        with contextlib.suppress(OSError, Damaged):
            CopiedFile.parse((target / COPIED_FILE).read_bytes())
    except NewerVersion:
        return
    # Without the file only the wording of a later report suffers.
    with contextlib.suppress(OSError):
        document = json.dumps({"version": VERSION, "files": files}, indent=1, sort_keys=True)
        atomic.replace_file(target / COPIED_FILE, document.encode() + b"\n")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileExistsError, NotADirectoryError) as error:
        raise StartError(f"Can't make the folder {error.filename}: a file is there.") from error
    except OSError as error:
        raise StartError(f"Can't use {path}: {error.strerror}.") from error


def _create(path: Path, content: bytes) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        # Half a notebook would count as the student's own, and never be copied again.
        path.unlink()
        raise
    return True
