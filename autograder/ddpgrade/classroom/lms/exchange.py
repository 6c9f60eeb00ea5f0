"""Finding each student's submission in nbgrader's exchange."""

import re
from datetime import datetime
from pathlib import Path

from dateutil import tz
from nbgrader.exchange import ExchangeFactory, default

from ddpgrade.classroom.course import Course, CourseError, unusable_id
from ddpgrade.classroom.lms.archive import Refused, folder_entries
from ddpgrade.classroom.lms.download import Download, Unmatched, Upload
from ddpgrade.classroom.lms.students import StudentIndex
from ddpgrade.classroom.term.due import deadline, extensions
from ddpgrade.classroom.term.times import BadTime, parse_time

# `nbgrader submit` ends a name with + and random letters. The time may end in +03 or +0300.
_RANDOM_END = re.compile(r"\+(?!\d\d(\d\d)?$)[\w=-]+$")


def read_exchange(
    course: Course, lesson: str, students: StudentIndex, *, before_due: bool = False
) -> Download:
    """Each student's latest submission, or with `before_due` their last on time, if they have one.

    nbgrader's own `collect` follows links and has no limits, so this reads the folders itself.
    """
    with course.gradebook() as book:
        due, extended = deadline(course, book, lesson), extensions(course, book, lesson)
    if before_due and not due:
        raise CourseError("--before-due is for the exchange, and a lesson with a due date.")
    factory = ExchangeFactory(config=course.config)
    if not (
        issubclass(factory.collect, default.ExchangeCollect)
        and issubclass(factory.submit, default.ExchangeSubmit)
    ):
        raise CourseError(
            "This course has its own exchange. Set c.ExchangeFactory.collect to that exchange's "
            f"class in nbgrader_config.py, and run `nbgrader collect {lesson}`."
        )
    directory = course.directory()
    exchange = default.ExchangeSubmit(coursedir=directory, config=course.config)
    inbound = Path(exchange.root, directory.course_id, "inbound")
    if not inbound.is_dir():
        raise CourseError(
            f"There is no exchange at {inbound}. Name an LMS's zip or folder, or set "
            f"c.Exchange.root and run `nbgrader release_assignment {lesson}`."
        )

    download = Download()
    attempts: dict[str, list[tuple[datetime, str, Path]]] = {}
    for folder in sorted(inbound.iterdir()):
        sender, found, rest = folder.name.rpartition(f"+{lesson}+")
        if not found:
            continue
        student = next((known.id for known in students.by_id(sender)), sender)
        if unusable_id(sender) or folder.name.startswith(".") or folder.is_symlink():
            name = folder.name.encode(errors="replace").decode()
            download.unmatched[name] = Unmatched("was not made by `nbgrader submit`", set())
            continue
        try:
            time = _time(_RANDOM_END.sub("", rest), exchange.timezone, course)
        except BadTime as error:
            why = f"has a time that {error}. Set c.Exchange.timezone to the students' setting"
            name = folder.name.encode(errors="replace").decode()
            download.unmatched[name] = Unmatched(why, {student})
            continue
        attempts.setdefault(student, []).append((time, sender, folder))

    for student, made in attempts.items():
        date = extended.get(student, due) if before_due else None
        on_time = [attempt for attempt in made if date and attempt[0] <= date]
        time, sender, folder = max(on_time or made)
        upload = Upload(student, time=time, even_if_older=bool(on_time), sender=folder.name)
        download.uploads[student] = upload
        try:
            upload.entries = [e for e in folder_entries(folder) if e.path.parts[0] != "feedback"]
        except Refused as error:
            upload.fault = str(error)
        if (owner := _owner(folder)) != sender:
            download.notes.append(f"{student}'s submission was made by the account {owner}.")
    return download


def _time(stamp: str, timezone: str, course: Course) -> datetime:
    """The time that `nbgrader submit` stamped. An abbreviation may also be the term's zone's."""
    zone = tz.gettz(timezone)
    try:
        return parse_time(stamp, zone, earlier_if_repeated=True)
    except BadTime:
        return parse_time(stamp, course.term.zone or zone, earlier_if_repeated=True)


def _owner(folder: Path) -> str:
    try:
        return folder.owner()
    except KeyError:
        return str(folder.stat().st_uid)
