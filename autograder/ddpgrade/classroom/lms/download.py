"""Matching the files of a download to students: Canvas's zip, Moodle's, or a folder each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import PurePosixPath

from ddpgrade.classroom.autograde.submission import is_notebook, is_zip
from ddpgrade.classroom.course import CourseError, unusable_id
from ddpgrade.classroom.lms.archive import Entry
from ddpgrade.classroom.lms.doubts import Participant
from ddpgrade.classroom.lms.students import Student, StudentIndex, letters, words
from ddpgrade.classroom.lms.timestamps import Timestamps

# NAME[_LATE]_USER_ATTACHMENT_FILE. Canvas keeps _digits_ out of NAME for this very purpose.
_CANVAS = re.compile(
    r"(?P<name>.*?)(?P<late>_LATE|_late)?_(?P<user>\d+)_"
    r"(?:(?P<attachment>\d+)_(?P<file>.+)|(?:text|link)\.html)"
)
# FULL NAME_PARTICIPANT_assignsubmission_PLUGIN[_], then /FILE or FILE.
_MOODLE = re.compile(
    r"(?P<name>[^/]*?)_(?P<participant>\d+)_assignsubmission_[a-z]+_?/?(?P<file>.+)"
)
_GROUP_WORDS = re.compile(r"group|grup|team|equip")
_FOR_GROUPS = "Groups aren't supported: collect a folder with a copy for each member"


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
    even_if_older: bool = False  # Set by --before-due and --replace.
    sender: str = ""  # As the download names them.
    attachment: int | None = None  # See `history.Seen` for these two.
    zipped_at: str | None = None
    time_from_table: bool = False  # Such a time may correct the one that was collected before.


@dataclass
class Unmatched:
    """A sender's files that went to no student, or perhaps not to all whose work they are."""

    why: str  # The rest of a sentence about the sender.
    among: set[str] | None  # The students whose work it may be. None for any who have none.
    not_from: set[str] = field(default_factory=set)
    entries: list[Entry] = field(default_factory=list)


@dataclass
class Download:
    """The submissions in a zip, a folder or the exchange."""

    uploads: dict[str, Upload] = field(default_factory=dict)  # By student.
    unmatched: dict[str, Unmatched] = field(default_factory=dict)  # By sender.
    maybe_groups: dict[str, Unmatched] = field(default_factory=dict)  # These are uploads too.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Owner:
    """The students that a file's name fits, and the file's path within the submission."""

    sender: str
    students: list[Student]
    path: PurePosixPath
    advice: str
    late: bool | None = None
    by_folder: bool = False
    attachment: int | None = None
    participant: str | None = None
    other_name: bool = False  # The LMS's number is a student's, and the name is not theirs.
    group: bool = False


def match_files(
    entries: list[Entry],
    lesson: str,
    students: StudentIndex,
    times: Timestamps,
    participants: Mapping[str, Participant],
) -> Download:
    """Sort the files by student. A sender who fits nobody, or several, is left unmatched."""
    owners = [(entry, _owner(entry.path, lesson, students, participants)) for entry in entries]
    # Unpacking a zip, or zipping a folder, adds a level that is nobody's.
    while _wrapped(owners, lesson, students):
        entries = [replace(e, path=PurePosixPath(*e.path.parts[1:])) for e, _ in owners]
        owners = [(entry, _owner(entry.path, lesson, students, participants)) for entry in entries]
    numbers = {owner.participant for _, owner in owners if owner.participant and owner.students}
    if times.participants and numbers and not numbers & times.participants.keys():
        raise CourseError(
            "Nothing was collected: the worksheet has none of the download's participant "
            "numbers, so they are from different assignments."
        )

    senders: dict[str, set[str]] = {}
    for _, owner in owners:
        if len(owner.students) == 1 and not owner.group:
            senders.setdefault(owner.students[0].id, set()).add(owner.sender)
    download = Download(notes=list(times.notes))
    for entry, owner in owners:
        if owner.group or len(owner.students) != 1 or len(senders[owner.students[0].id]) > 1:
            if owner.sender not in download.unmatched:
                download.unmatched[owner.sender] = _unmatched(owner, students)
            download.unmatched[owner.sender].entries.append(entry)
            continue
        student = owner.students[0].id
        new = Upload(student, [], times.by_student.get(student), owner.late, owner.by_folder)
        upload = download.uploads.setdefault(student, new)
        upload.entries.append(replace(entry, path=owner.path))
        upload.sender, upload.time_from_table = owner.sender, upload.time is not None
        if owner.attachment is not None and owner.attachment > (upload.attachment or -1):
            upload.attachment, upload.late = owner.attachment, owner.late
        if owner.participant and entry.zipped_at:
            upload.zipped_at = max(upload.zipped_at or "", entry.zipped_at)
        if owner.other_name:
            why = f"went to {student}, but that is not their name: it may be a group's"
            download.maybe_groups[owner.sender] = Unmatched(f"{why}. {_FOR_GROUPS}", None)

    for files in download.unmatched.values():
        # A file such as index.html is nobody's work.
        if not any(is_notebook(e.path) or is_zip(e.path) for e in files.entries):
            files.among = set()
    return download


def _unmatched(owner: _Owner, students: StudentIndex) -> Unmatched:
    if owner.group:
        return Unmatched(f"is a group's submission. {_FOR_GROUPS}", None)
    fitting = [student.id for student in owner.students]
    if len(fitting) == 1:
        return Unmatched(f"is one of several that fit {fitting[0]}. {owner.advice}", set(fitting))
    why = f"fits {' and '.join(fitting) or 'nobody on the roster'}. {owner.advice}"
    # A file with an unknown Canvas ID is from nobody whose ID is known.
    known = {s.id for s in students.all if s.lms_user_id and owner.late is not None}
    return Unmatched(why, set(fitting) or None, known - set(fitting))


def _wrapped(owners: list[tuple[Entry, _Owner]], lesson: str, students: StudentIndex) -> bool:
    """Whether all the files are in one top folder that is not a student's."""
    paths = [entry.path.parts for entry, _ in owners]
    if len({parts[0] for parts in paths}) != 1 or not all(o.by_folder for _, o in owners):
        return False
    return not students.by_id(paths[0][0]) and not any(p[1].startswith(lesson) for p in paths)


def _owner(
    path: PurePosixPath,
    lesson: str,
    students: StudentIndex,
    participants: Mapping[str, Participant],
) -> _Owner:
    if (match := _MOODLE.fullmatch(str(path))) and not _escapes(match["file"]):
        return _moodle_owner(match, students, participants.get(match["participant"]))
    alone = len(path.parts) == 1
    if alone and not students.by_id(path.stem) and (match := _CANVAS.fullmatch(path.name)):
        return _canvas_owner(match, lesson, students)
    sender = path.stem if alone else path.parts[0]
    found = students.by_id(sender) or students.by_email(sender)
    if not students.all and not unusable_id(sender) and (not alone or path.suffix == ".ipynb"):
        found = [Student(sender)]  # Without a roster, the names given are the class.
    inside = PurePosixPath(lesson + path.suffix) if alone else PurePosixPath(*path.parts[1:])
    advice = "Name it after a student's id, or add the student with `ddpgrade roster`"
    return _Owner(sender, found, inside, advice, by_folder=not alone)


def _moodle_owner(
    match: re.Match[str], students: StudentIndex, listed: Participant | None
) -> _Owner:
    found, name = students.by_name(match["name"]), words(match["name"])
    group = False
    if listed:
        # A group's folder has the group's number, which may well be some participant's too.
        found = students.by_id(listed.student)
        known = [words(text) for text in (listed.name, *(s.name for s in found)) if text]
        group = bool(known) and not any(set(each) <= set(name) for each in known)
    return _Owner(
        f"{match['name']}_{match['participant']}",
        found,
        PurePosixPath(match["file"]),
        "Import the roster, and pass Moodle's grading worksheet with --times"
        + ("" if found else f". {_FOR_GROUPS}"),
        participant=match["participant"],
        group=group,
    )


def _canvas_owner(match: re.Match[str], lesson: str, students: StudentIndex) -> _Owner:
    # Canvas adds -1, -2, ... to the name of a file that is handed in again.
    file = re.sub(rf"^({re.escape(lesson)})-\d+(?=\.ipynb$)", r"\1", match["file"] or "")
    found, name = students.by_canvas_id(match["user"]), letters(match["name"])
    # A group's file has the group's name, and the ID of the member who handed it in.
    theirs = any(
        name == letters(s.id) or (s.name and all(letters(w) in name for w in words(s.name)))
        for s in found
    )
    return _Owner(
        f"{match['name']}_{match['user']}",
        found,
        PurePosixPath(match[0] if _escapes(file) else file),
        "Import Canvas's gradebook export with `ddpgrade roster`",
        late=bool(match["late"]),
        attachment=int(match["attachment"]) if match["attachment"] else None,
        other_name=not theirs and len(name) > 1 and any(s.name for s in found),
        group=not theirs and bool(_GROUP_WORDS.search(name)),
    )


def _escapes(name: str) -> bool:
    """Whether a name, with the LMS's prefix removed, leads out of the student's folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.parts or path.is_absolute() or ".." in path.parts or ":" in name[:2]
