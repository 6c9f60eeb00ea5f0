"""Noting what a collect changes before it does, and putting it back. No work is ever deleted."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import FileLock
from nbgrader.api import MissingEntry
from pydantic import Field

from ddpgrade.classroom.autograde.submission import digest, files_in
from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.grading_record import failure_file
from ddpgrade.classroom.lms.doubts import TIMESTAMP, read_stamp, ungraded_file
from ddpgrade.classroom.lms.history import LOG, history_of
from ddpgrade.classroom.lms.stored import Stored, lms_folder
from ddpgrade.classroom.term.due import deadline, set_due
from ddplab.course.atomic import remove_drafts, replace_file

_START, _PENDING = "start.json", "pending.json"


class _LessonBefore(Stored):
    """start.json: the lesson's records and extensions, as a collect found them."""

    source: str = ""
    files: dict[str, str | None] = Field(default_factory=dict)  # None if it wasn't there.
    deadlines: dict[str, datetime] = Field(default_factory=dict)  # By student.


class _StudentBefore(Stored):
    """One student's folder, as a collect found it."""

    student: str = ""
    existed: bool = False
    kept_as: str = ""  # The name in the history that the folder moves to, if it is replaced.
    log: str | None = None
    stamp: str | None = None
    grading: str | None = None  # A digest of autograded/, where an archived one may have a score.


@dataclass(frozen=True)
class Undone:
    """What `ddpgrade collect --undo` did."""

    source: str
    students: list[str]
    extensions: list[str]  # The students whose extension was taken back.
    moved_to: Path


class Journal:
    """A numbered folder in .lms/LESSON/undo/, with all that it takes to undo one collect."""

    def __init__(self, course: Course, lesson: str, source: str) -> None:
        self._course, self._lesson = course, lesson
        self._folder = _next_free(lms_folder(course, lesson) / "undo")
        self._before = _LessonBefore(source=source)
        self.changed = False

    def note_records(self, files: list[Path], deadlines: dict[str, datetime]) -> None:
        """Call this first, with the lesson's records and the students' dates that may change."""
        self._before.files = {file.name: _text(file) for file in files}
        self._before.deadlines = deadlines
        self._before.write(self._folder / _START)

    @contextlib.contextmanager
    def changing(self, student: str) -> Iterator[Path]:
        """Change the student's folder in this block. Yields where to keep it, if it's replaced."""
        folder = self._course.folder("submitted", self._lesson, student)
        kept = _next_free(history_of(folder))
        _StudentBefore(
            student=student,
            existed=folder.exists(),
            kept_as=kept.name,
            log=_text(history_of(folder) / LOG),
            stamp=read_stamp(folder),
            grading=_grading(self._course, self._lesson, student),
        ).write(self._folder / _PENDING)
        self.changed = True
        Stored().write(ungraded_file(self._course, self._lesson, student))
        yield kept
        (self._folder / _PENDING).rename(_next_free(self._folder))

    def close(self) -> None:
        """Forget a collect that changed nothing, so that --undo reaches the one before."""
        if not self.changed:
            shutil.rmtree(self._folder)


@contextlib.contextmanager
def collecting(course: Course, lesson: str) -> Iterator[None]:
    """Wait for any other collect of the lesson, and clear up after one that was killed."""
    home = lms_folder(course, lesson)
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "collect.lock"):
        for student in course.folder("submitted").glob("[!.]*"):
            remove_drafts(course.folder("submitted", lesson, student.name))
        for pending in home.glob(f"undo/*/{_PENDING}"):
            _put_back(course, lesson, _StudentBefore.read(pending), _next_free(home / "undone"))
            pending.unlink()
        yield


def undo_collect(course: Course, lesson: str) -> Undone:
    """Undo the lesson's last collect that changed something. Repeat it for the one before."""
    home = lms_folder(course, lesson)
    with collecting(course, lesson):
        journals = [file.parent for file in home.glob(f"undo/*/{_START}")]
        if not journals:
            raise CourseError(f"There is no collect of {lesson} to undo.")
        journal = max(journals, key=lambda folder: int(folder.name))
        start, aside = _LessonBefore.read(journal / _START), _next_free(home / "undone")
        students = []
        for file in journal.glob("[0-9]*"):
            before = _StudentBefore.read(file)
            _put_back(course, lesson, before, aside)
            archived = before.grading and before.grading == _grading(course, lesson, before.student)
            if not before.existed and not archived:
                _take_out_of_gradebook(course, lesson, before.student, aside / before.student)
            students.append(before.student)
            file.unlink()
        for name, text in start.files.items():
            _restore(home / Path(name).name, text)
        for student, date in start.deadlines.items():
            _restore_deadline(course, lesson, student, date)
        shutil.rmtree(journal)
    return Undone(start.source, sorted(students), sorted(start.deadlines), aside)


def _put_back(course: Course, lesson: str, before: _StudentBefore, aside: Path) -> None:
    folder = course.folder("submitted", lesson, before.student)
    history = history_of(folder)
    kept = history / before.kept_as
    if folder.exists() and (kept.exists() or not before.existed):
        _move(folder, aside / before.student / "submitted")
    if kept.exists():
        kept.rename(folder)
    elif folder.exists() and read_stamp(folder) != before.stamp:
        _restore(folder / TIMESTAMP, before.stamp)
    if history.is_dir() or folder.is_dir():
        _restore(history / LOG, before.log)
    for draft in (*history.glob(f".{LOG}.*.tmp"), *folder.glob(f".{TIMESTAMP}.*.tmp")):
        draft.unlink()
    ungraded_file(course, lesson, before.student).unlink(missing_ok=True)
    if folder.exists():
        Stored().write(ungraded_file(course, lesson, before.student))
    # An empty folder in submitted/ would count as a student.
    for empty in (history, history.parent, folder.parent):
        with contextlib.suppress(OSError):
            empty.rmdir()


def _grading(course: Course, lesson: str, student: str) -> str | None:
    files = files_in(course, course.folder("autograded", lesson, student))
    return digest(files) if files else None


def _take_out_of_gradebook(course: Course, lesson: str, student: str, aside: Path) -> None:
    """Remove the grading of a submission that is gone, which would pass for an archived one."""
    for step in ("autograded", "feedback"):
        if (folder := course.folder(step, lesson, student)).exists():
            _move(folder, aside / step)
    failure_file(course, lesson, student).unlink(missing_ok=True)
    with course.gradebook() as book:
        try:
            notebooks = book.find_submission(lesson, student).notebooks
        except MissingEntry:
            return
        entries = [one.to_dict() for n in notebooks for one in (*n.grades, *n.comments)]
        replace_file(aside / "grades.json", json.dumps(entries, indent=1).encode())
        date = deadline(course, book, lesson, student)
        book.remove_submission(lesson, student)
    if date:  # nbgrader keeps an extension with the submission.
        _restore_deadline(course, lesson, student, date)


def _restore_deadline(course: Course, lesson: str, student: str, date: datetime) -> None:
    with course.gradebook() as book:
        due = deadline(course, book, lesson)
    set_due(course, lesson, date if due and date > due else None, student)


def _next_free(folder: Path) -> Path:
    return next(path for n in itertools.count(1) if not os.path.lexists(path := folder / str(n)))


def _move(folder: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(folder, to)


def _text(file: Path) -> str | None:
    return file.read_text("utf-8", errors="replace") if file.is_file() else None


def _restore(file: Path, text: str | None) -> None:
    if text is None:
        file.unlink(missing_ok=True)
    else:
        replace_file(file, text.encode())
