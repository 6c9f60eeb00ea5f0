"""Whose each file is: in Canvas's zip, Moodle's, or a folder by student."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import PurePosixPath

from ddpgrade.classroom.lms.bundle import Entry
from ddpgrade.classroom.lms.people import Directory, Person, unusable
from ddpgrade.classroom.lms.times import Times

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
    late: bool | None = None  # Only Canvas says.
    # Where students name the files, one called timestamp.txt proves nothing.
    trust_timestamp_file: bool = False
    fault: str | None = None
    chosen: bool = False  # Wanted even in place of a later one.


@dataclass
class Delivery:
    uploads: dict[str, Upload] = field(default_factory=dict)
    strays: dict[str, str] = field(default_factory=dict)  # What belongs to nobody, and why.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Claim:
    sender: str  # As the download names them.
    people: list[Person]
    path: PurePosixPath
    advice: str
    late: bool | None = None
    by_folder: bool = False


def sort_download(entries: list[Entry], lesson: str, people: Directory, times: Times) -> Delivery:
    delivery = Delivery()
    claims = [(entry, _claim(entry.path, lesson, people, times)) for entry in entries]
    # Unpacking a zip, or zipping a folder, adds a level that is nobody's.
    while _wrapped(claims, lesson, people):
        entries = [replace(e, path=PurePosixPath(*e.path.parts[1:])) for e, _ in claims]
        claims = [(entry, _claim(entry.path, lesson, people, times)) for entry in entries]

    senders: dict[str, set[str]] = {}
    for _, claim in claims:
        if len(claim.people) == 1:
            senders.setdefault(claim.people[0].id, set()).add(claim.sender)
    for entry, claim in claims:
        if len(claim.people) != 1:
            fits = " and ".join(person.id for person in claim.people) or "nobody on the roster"
            delivery.strays[claim.sender] = f"fits {fits}. {claim.advice}"
        elif len(senders[student := claim.people[0].id]) > 1:
            delivery.strays[claim.sender] = f"is one of several that fit {student}. {claim.advice}"
        else:
            new = Upload(student, [], times.by_student.get(student), claim.late, claim.by_folder)
            upload = delivery.uploads.setdefault(student, new)
            upload.entries.append(replace(entry, path=claim.path))
    return delivery


def _wrapped(claims: list[tuple[Entry, _Claim]], lesson: str, people: Directory) -> bool:
    paths = [entry.path.parts for entry, _ in claims]
    if len({parts[0] for parts in paths}) != 1 or not all(c.by_folder for _, c in claims):
        return False
    return not people.by_id(paths[0][0]) and not any(p[1].startswith(lesson) for p in paths)


def _claim(path: PurePosixPath, lesson: str, people: Directory, times: Times) -> _Claim:
    if (match := _MOODLE.fullmatch(str(path))) and not _escapes(match["file"]):
        listed = times.participants.get(match["participant"])
        return _Claim(
            f"{match['name']}_{match['participant']}",
            [listed] if listed else people.by_name(match["name"]),
            PurePosixPath(match["file"]),
            "Import the roster, and pass Moodle's grading worksheet with --times",
        )
    alone = len(path.parts) == 1
    if alone and not people.by_id(path.stem) and (match := _CANVAS.fullmatch(path.name)):
        # Canvas adds -1, -2, ... to the name of a file that is handed in again.
        name = re.sub(rf"^({re.escape(lesson)})-\d+(?=\.ipynb$)", r"\1", match["file"] or "")
        return _Claim(
            f"{match['name']}_{match['user']}",
            people.by_canvas_id(match["user"]),
            PurePosixPath(path.name if _escapes(name) else name),
            "Import Canvas's gradebook export with `ddpgrade roster`",
            late=bool(match["late"]),
        )
    sender = path.stem if alone else path.parts[0]
    found = people.by_id(sender) or people.by_email(sender)
    if not people.people and not unusable(sender) and (not alone or path.suffix == ".ipynb"):
        found = [Person(sender)]  # Without a roster, the names given are the class.
    inside = PurePosixPath(lesson + path.suffix) if alone else PurePosixPath(*path.parts[1:])
    advice = "Name it after a student's id, or add the student with `ddpgrade roster`"
    return _Claim(sender, found, inside, advice, by_folder=not alone)


def _escapes(name: str) -> bool:
    """A harmless name may stop being so once the LMS's prefix is off."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.parts or path.is_absolute() or ".." in path.parts or ":" in name[:2]
