"""What is known of the LMS's own gradebook: each lesson's maximum, and the grades typed there.

It is learnt from Canvas's and Moodle's gradebook exports, and from Moodle's grading worksheet.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.csv_table import title_key
from ddpgrade.classroom.lms.stored import Stored, lms_folder

EXCUSED = "EX"
_ROUNDING = 0.0051  # Both systems show two decimals.


@dataclass(frozen=True)
class GradeColumn:
    """An assignment's column in a file from an LMS."""

    lms: str  # canvas or moodle
    name: str
    title: str  # Under which the LMS takes grades for it. Empty if any will do.
    maximum: float | None
    grades: Mapping[str, str]  # By student, as the LMS writes them.


class LmsGrades(Stored):
    """canvas.json or moodle.json: one lesson as that system last showed it."""

    title: str = ""
    maximum: float | None = None
    read_at: datetime | None = None
    grades: dict[str, str] = Field(default_factory=dict)  # By student.


class Exported(Stored):
    """canvas-exported.json or moodle-exported.json: each student's scores in all our exports."""

    scores: dict[str, set[float]] = Field(default_factory=dict)


def grades_file(course: Course, lesson: str, lms: str) -> Path:
    return lms_folder(course, lesson) / f"{lms}.json"


def exported_file(course: Course, lesson: str, lms: str) -> Path:
    return lms_folder(course, lesson) / f"{lms}-exported.json"


def remember(course: Course, lesson: str, column: GradeColumn) -> bool:
    """Store what the column shows of the lesson. Returns whether any of that is new."""
    file = grades_file(course, lesson, column.lms)
    known = LmsGrades.read(file)
    now = LmsGrades(
        title=column.title,
        maximum=column.maximum or known.maximum,
        read_at=datetime.now(UTC).replace(second=0, microsecond=0),
        grades={s: g for s, g in {**known.grades, **column.grades}.items() if g not in ("", "-")},
    )
    now.write(file)
    return (now.maximum, now.grades) != (known.maximum, known.grades)


def column_of(lesson: str, columns: list[GradeColumn]) -> GradeColumn | None:
    """The column that has the lesson's name, or else the only one whose name contains it."""
    named = [column for column in columns if title_key(column.name) == title_key(lesson)]
    named = named or [column for column in columns if title_key(lesson) in title_key(column.name)]
    return named[0] if len(named) == 1 else None


def is_among(grade: str, scores: Iterable[float]) -> bool:
    """Whether a grade, as the LMS writes it, is one of these scores."""
    points = number(grade)
    return points is not None and any(abs(points - score) <= _ROUNDING for score in scores)


def number(text: str) -> float | None:
    """A number of points, with a decimal point or comma. None if the text is anything else."""
    text = re.sub(r"(?<=\d)[,. ](?=\d{3}[,.])", "", text)  # 1,000.00 and 1.000,00
    is_number = re.fullmatch(r"-?\d*[.,]?\d+([eE][-+]?\d\d?)?", text)
    return float(text.replace(",", ".")) if is_number else None
