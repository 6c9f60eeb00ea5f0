"""Our table in the gradebook, for the dates that nbgrader's tables have no place for."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from nbgrader.api import Gradebook
from sqlalchemy import Column, DateTime, Integer, Interval, MetaData, String, Table, inspect

from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.term.times import for_gradebook, in_utc

_VERSION = 1
_DATES = Table(
    "ddpgrade_due_date",
    MetaData(),
    Column("lesson", String(128), primary_key=True),
    Column("student", String(255), primary_key=True),  # empty in the lesson's own row
    Column("version", Integer, nullable=False),
    Column("due", DateTime, nullable=False),
    Column("extension", Interval),
)


@dataclass(frozen=True)
class StoredDate:
    """A student's own due date, or a lesson's as term.toml had it when it was last read.

    `extension` is what we last wrote to the student's submission, so that a change to it shows.
    """

    due: datetime
    extension: timedelta | None = None


def load(book: Gradebook, lesson: str, student: str | None = None) -> StoredDate | None:
    if not _exists(book):
        return None
    row = book.db.execute(_DATES.select().where(_row(lesson, student))).first()
    if row and row.version != _VERSION:
        raise CourseError("A newer ddpgrade stored the gradebook's due dates. Upgrade this one.")
    return StoredDate(in_utc(row.due), row.extension) if row else None


def students(book: Gradebook, lesson: str) -> list[str]:
    """Those who have a date of their own for the lesson."""
    if not _exists(book):
        return []
    rows = book.db.execute(_DATES.select().where(_DATES.c.lesson == lesson))
    return [row.student for row in rows if row.student]


def save(book: Gradebook, lesson: str, student: str | None, date: StoredDate | None) -> None:
    """Replace or remove a row, and commit it along with the book's other changes."""
    _DATES.create(book.db.connection(), checkfirst=True)
    book.db.execute(_DATES.delete().where(_row(lesson, student)))
    if date:
        values = {"due": for_gradebook(date.due), "extension": date.extension, "version": _VERSION}
        book.db.execute(_DATES.insert().values(lesson=lesson, student=student or "", **values))
    book.db.commit()


def _exists(book: Gradebook) -> bool:
    return inspect(book.db.connection()).has_table(_DATES.name)


def _row(lesson: str, student: str | None) -> Any:
    return (_DATES.c.lesson == lesson) & (_DATES.c.student == (student or ""))
