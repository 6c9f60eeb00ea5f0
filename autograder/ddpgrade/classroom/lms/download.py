"""Matching the files of a download to students: Canvas's zip, Moodle's, or a folder each."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import PurePosixPath

from ddpgrade.classroom.course import unusable_id
from ddpgrade.classroom.lms.archive import Entry
from ddpgrade.classroom.lms.students import Student, StudentIndex
from ddpgrade.classroom.lms.timestamps import Timestamps

# NAME[_LATE]_USER_ATTACHMENT_FILE. Canvas keeps _digits_ out of NAME for this very purpose.
_CANVAS = re.compile(
    r"(?P<name>.*?)(?P<late>_LATE|_late)?_(?P<user>\d+)_(?:\d+_(?P<file>.+)|(?:text|link)\.html)"
)
# FULL NAME_PARTICIPANT_assignsubmission_PLUGIN[_], then /FILE or FILE.
_MOODLE = re.compile(
    r"(?P<name>[^/]*?)_(?P<participant>\d+)_assignsubmission_[a-z]+_?/?(?P<file>.+)"
)


@dataclass
class Upload:
    """One student's latest submission, not yet read."""

    student: str
    entries: list[Entry] = field(default_factory=list)
    time: datetime | None = None
    late: bool | None = None  # Canvas's LATE mark. None from any other source.
    # False where students name the files, since they could upload a timestamp.txt.
    trust_timestamp_file: bool = False
    fault: str | None = None  # Why its files can't be read.
    even_if_older: bool = False  # Set by --before-due.


@dataclass
class Download:
    """The submissions in a zip, a folder or the exchange, by student's id."""

    uploads: dict[str, Upload] = field(default_factory=dict)
    unmatched: dict[str, str] = field(default_factory=dict)  # By sender, why they are left out.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Owner:
    """The students that a file's name fits, and the file's path within the submission."""

    sender: str  # As the download names them.
    students: list[Student]
    path: PurePosixPath
    advice: str
    late: bool | None = None
    by_folder: bool = False


def match_files(
    entries: list[Entry], lesson: str, students: StudentIndex, times: Timestamps
) -> Download:
    """Group the files by student. A sender who fits nobody, or several, is left unmatched."""
    download = Download(notes=list(times.notes))
    owners = [(entry, _owner(entry.path, lesson, students, times)) for entry in entries]
    # Unpacking a zip, or zipping a folder, adds a level that is nobody's.
    while _wrapped(owners, lesson, students):
        entries = [replace(e, path=PurePosixPath(*e.path.parts[1:])) for e, _ in owners]
        owners = [(entry, _owner(entry.path, lesson, students, times)) for entry in entries]

    senders: dict[str, set[str]] = {}
    for _, owner in owners:
        if len(owner.students) == 1:
            senders.setdefault(owner.students[0].id, set()).add(owner.sender)
    for entry, owner in owners:
        if len(owner.students) != 1:
            fits = " and ".join(student.id for student in owner.students) or "nobody on the roster"
            download.unmatched[owner.sender] = f"fits {fits}. {owner.advice}"
        elif len(senders[student := owner.students[0].id]) > 1:
            download.unmatched[owner.sender] = (
                f"is one of several that fit {student}. {owner.advice}"
            )
        else:
            new = Upload(student, [], times.by_student.get(student), owner.late, owner.by_folder)
            upload = download.uploads.setdefault(student, new)
            upload.entries.append(replace(entry, path=owner.path))
    return download


def _wrapped(owners: list[tuple[Entry, _Owner]], lesson: str, students: StudentIndex) -> bool:
    """Whether all the files are in one top folder that is not a student's."""
    paths = [entry.path.parts for entry, _ in owners]
    if len({parts[0] for parts in paths}) != 1 or not all(o.by_folder for _, o in owners):
        return False
    return not students.by_id(paths[0][0]) and not any(p[1].startswith(lesson) for p in paths)


def _owner(path: PurePosixPath, lesson: str, students: StudentIndex, times: Timestamps) -> _Owner:
    if (match := _MOODLE.fullmatch(str(path))) and not _escapes(match["file"]):
        listed = times.participants.get(match["participant"])
        return _Owner(
            f"{match['name']}_{match['participant']}",
            [listed] if listed else students.by_name(match["name"]),
            PurePosixPath(match["file"]),
            "Import the roster, and pass Moodle's grading worksheet with --times",
        )
    alone = len(path.parts) == 1
    if alone and not students.by_id(path.stem) and (match := _CANVAS.fullmatch(path.name)):
        # Canvas adds -1, -2, ... to the name of a file that is handed in again.
        name = re.sub(rf"^({re.escape(lesson)})-\d+(?=\.ipynb$)", r"\1", match["file"] or "")
        return _Owner(
            f"{match['name']}_{match['user']}",
            students.by_canvas_id(match["user"]),
            PurePosixPath(path.name if _escapes(name) else name),
            "Import Canvas's gradebook export with `ddpgrade roster`",
            late=bool(match["late"]),
        )
    sender = path.stem if alone else path.parts[0]
    found = students.by_id(sender) or students.by_email(sender)
    if not students.all and not unusable_id(sender) and (not alone or path.suffix == ".ipynb"):
        found = [Student(sender)]  # Without a roster, the names given are the class.
    inside = PurePosixPath(lesson + path.suffix) if alone else PurePosixPath(*path.parts[1:])
    advice = "Name it after a student's id, or add the student with `ddpgrade roster`"
    return _Owner(sender, found, inside, advice, by_folder=not alone)


def _escapes(name: str) -> bool:
    """Whether a name, with the LMS's prefix removed, leads out of the student's folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.parts or path.is_absolute() or ".." in path.parts or ":" in name[:2]
