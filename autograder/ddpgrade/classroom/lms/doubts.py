"""What collecting could not find out: a submission's true time, or whose a file is.

A score depends on both, through `late_mark` and `uncollected_work`.
"""

from datetime import datetime, timedelta
from pathlib import Path

from pydantic import BaseModel, Field

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.history import LOG, Log, history_of
from ddpgrade.classroom.lms.stored import Stored, lms_folder

TIMESTAMP = "timestamp.txt"
JUST_LATE = timedelta(seconds=1)


class Mark(BaseModel):
    """Canvas's word on whether a submission was late, and the timestamp.txt that stands for it."""

    late: bool
    stamp: str


class LeftOut(BaseModel):
    """Files that went to no student, or perhaps not to all whose work they are."""

    among: set[str] | None  # The students whose work they may be. None for any.
    not_from: set[str]  # Except these.
    digests: set[str] = Field(default_factory=set)  # By which they are known under another name.


class Participant(BaseModel):
    """A row of Moodle's grading worksheet, which says whose a number in its zip is."""

    student: str
    name: str


class Doubts(Stored):
    """doubts.json: what is uncertain about one lesson's submissions."""

    marks: dict[str, Mark] = Field(default_factory=dict)  # By student.
    left_out: dict[str, LeftOut] = Field(default_factory=dict)  # By sender.
    ignored: set[str] = Field(default_factory=set)  # Senders who are no students.
    interrupted: set[str] = Field(default_factory=set)  # Those a killed collect may have missed.
    participants: dict[str, Participant] = Field(default_factory=dict)  # By their number.

    def sender_for(self, student: str) -> str | None:
        """A sender whose files were left out, and may be this student's work."""
        for sender, files in self.left_out.items():
            if (files.among is None or student in files.among) and student not in files.not_from:
                return sender
        return None


def doubts_file(course: Course, lesson: str) -> Path:
    return lms_folder(course, lesson) / "doubts.json"


def ungraded_file(course: Course, lesson: str, student: str) -> Path:
    """It exists from a collect that changes the student's folder until that is graded.

    Otherwise, work that is archived too early would get the last score, or a 0.
    """
    return lms_folder(course, lesson) / "ungraded" / student


def late_mark(course: Course, lesson: str, student: str) -> bool | None:
    """True if a submission is known only to be LATE, and False if only to be on time.

    Its timestamp.txt is then empty or a stand-in, and no true time. The mark is by the LMS's due
    date, so it knows of no extension given here. With None, timestamp.txt is all that is known.
    """
    folder = course.folder("submitted", lesson, student)
    stamp = read_stamp(folder)
    if mark := Doubts.read(doubts_file(course, lesson)).marks.get(student):
        return mark.late if stamp in (None, mark.stamp) else None
    if stamp is None or Log.read(history_of(folder) / LOG).version != 1:
        return None
    # With version 1 of the log, only the stand-in itself tells, and no time meant on time.
    with course.gradebook() as book:
        due = next((known.duedate for known in book.assignments if known.name == lesson), None)
    stand_ins = {to_stamp(due): False, to_stamp(due + JUST_LATE): True} if due else {}
    return (stand_ins | {"": False}).get(stamp)


def uncollected_work(course: Course, lesson: str, student: str) -> str | None:
    """Why the student's work may be among files that were not collected, or None if it isn't.

    Such a student is `not graded` for this reason, and never gets a 0.
    """
    doubts = Doubts.read(doubts_file(course, lesson))
    if student in doubts.interrupted:
        return "`ddpgrade collect` was interrupted: run it again"
    if sender := doubts.sender_for(student):
        return (
            f"their work may be {sender!r}, which collect could not match: collect it, "
            "or pass that name to `ddpgrade collect --ignore`"
        )
    return None


def read_stamp(folder: Path) -> str | None:
    """The text of a submission's timestamp.txt, or None if there is no such file."""
    file = folder / TIMESTAMP
    if not file.is_file() or file.is_symlink():
        return None
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(200).strip()


def to_stamp(time: datetime | None) -> str:
    """A time in UTC, as nbgrader writes it to timestamp.txt."""
    return f"{time:%Y-%m-%d %H:%M:%S.%f} UTC" if time else ""
