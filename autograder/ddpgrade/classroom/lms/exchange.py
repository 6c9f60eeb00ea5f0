"""Finding each student's submission in nbgrader's exchange."""

from datetime import datetime
from pathlib import Path

from nbgrader.exchange import ExchangeFactory, default
from nbgrader.utils import parse_utc

from ddpgrade.classroom.course import Course, CourseError, unusable_id
from ddpgrade.classroom.lms.archive import Refused, folder_entries
from ddpgrade.classroom.lms.download import Download, Upload
from ddpgrade.classroom.lms.students import StudentIndex


def read_exchange(
    course: Course, lesson: str, students: StudentIndex, prefer_by: datetime | None = None
) -> Download:
    """Each student's latest submission, or their last one by `prefer_by` if they have one.

    nbgrader's own `collect` follows links and has no limits, so this reads the folders itself.
    """
    if ExchangeFactory(config=course.config).collect is not default.ExchangeCollect:
        raise CourseError(f"This course has its own exchange. Run `nbgrader collect {lesson}`.")
    directory = course.directory()
    root = default.Exchange(coursedir=directory, config=course.config).root
    inbound = Path(root, directory.course_id, "inbound")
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
        try:
            time = parse_utc(rest.partition("+")[0])
        except (ValueError, OverflowError):
            time = None
        hidden = folder.name.startswith(".")
        if not time or unusable_id(sender) or hidden or folder.is_symlink():
            download.unmatched[folder.name] = "was not made by `nbgrader submit`"
            continue
        student = next((known.id for known in students.by_id(sender)), sender)
        attempts.setdefault(student, []).append((time, sender, folder))

    for student, made in attempts.items():
        on_time = [attempt for attempt in made if prefer_by and attempt[0] <= prefer_by]
        time, sender, folder = max(on_time or made)
        upload = download.uploads[student] = Upload(student, time=time, even_if_older=bool(on_time))
        try:
            upload.entries = [e for e in folder_entries(folder) if e.path.parts[0] != "feedback"]
        except Refused as error:
            upload.fault = str(error)
        if (owner := _owner(folder)) != sender:
            download.notes.append(f"{student}'s submission was made by the account {owner}.")
    return download


def _owner(folder: Path) -> str:
    try:
        return folder.owner()
    except KeyError:
        return str(folder.stat().st_uid)
