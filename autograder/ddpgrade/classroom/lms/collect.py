"""`ddpgrade collect`: from an LMS's download, a folder or nbgrader's exchange into submitted/."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from nbgrader.api import MissingEntry

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.lms.archive import open_archive
from ddpgrade.classroom.lms.download import Download, match_files
from ddpgrade.classroom.lms.exchange import read_exchange
from ddpgrade.classroom.lms.students import StudentIndex, enrolled
from ddpgrade.classroom.lms.submitted import Collected, CollectOutcome, store_uploads
from ddpgrade.classroom.lms.timestamps import Timestamps, read_timestamps


@dataclass(frozen=True)
class Collection:
    """What one `ddpgrade collect` found, and what it did with each submission."""

    lesson: str
    due: datetime | None
    download: Download
    collected: list[Collected]

    @property
    def complete(self) -> bool:
        """Whether every file found its student, and no submission was refused."""
        refused = any(one.outcome is CollectOutcome.REFUSED for one in self.collected)
        return not refused and not self.download.unmatched


def collect(
    course: Course,
    lesson: str,
    source: Path | None,
    *,
    times_file: Path | None,
    timezone: str | None,
    encoding: str | None,
    before_due: bool,
    max_mb: float,
) -> Collection:
    """Collect from `source`, a zip or a folder, or from the exchange if it is None."""
    students, due = StudentIndex(enrolled(course)), _due_date(course, lesson)
    if times_file and not source:
        raise CourseError("--times is for a zip or a folder. The exchange has its own times.")
    if before_due and (source or not due):
        raise CourseError("--before-due is for the exchange, and a lesson with a due date.")
    if source:
        times = Timestamps()
        if times_file:
            times = read_timestamps(times_file, students, timezone, encoding)
        with open_archive(source) as entries:
            download = match_files(entries, lesson, students, times)
            collected = store_uploads(course, lesson, download, due, max_mb)
    else:
        download = read_exchange(course, lesson, students, due if before_due else None)
        collected = store_uploads(course, lesson, download, due, max_mb)
    if not collected and not download.unmatched:
        raise CourseError(f"There is no submission of {lesson} in {source or 'the exchange'}.")
    return Collection(lesson, due, download, collected)


def _due_date(course: Course, lesson: str) -> datetime | None:
    with course.gradebook() as book:
        try:
            return book.find_assignment(lesson).duedate
        except MissingEntry:
            return None
