"""Writing uploads to submitted/STUDENT/LESSON/. What one replaces moves to STUDENT/.history/."""

import hashlib
import itertools
import json
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from pathlib import Path, PurePosixPath

from nbgrader.utils import parse_utc
from pydantic import BaseModel, ValidationError

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.lms.archive import Files, Refused, read_files, unzipped
from ddpgrade.classroom.lms.download import Download, Upload
from ddplab.course.atomic import replace_file, replace_folder

_TIMESTAMP = PurePosixPath("timestamp.txt")
_SECRET = PurePosixPath("submission_secret.txt")
_REFUSAL = "REFUSED.txt"
_LOG, _LOG_VERSION = "collected.json", 1
_JUST_LATE = timedelta(seconds=1)


class CollectOutcome(StrEnum):
    """What collecting did with one submission."""

    NEW = "new"
    REPLACED = "replaced"
    UNCHANGED = "unchanged"
    NEW_TIME = "new time"  # The same files, with another timestamp.
    OLDER = "older"  # Passed over, since a later one is there.
    REFUSED = "refused"


@dataclass(frozen=True)
class Collected:
    """One student's outcome, and the time of the submission that is now in their folder."""

    student: str
    outcome: CollectOutcome
    detail: str = ""
    time: datetime | None = None


class _Versioned(BaseModel):
    version: int


class _Log(_Versioned):
    """collected.json: a digest of each submission collected from one student, oldest first."""

    digests: list[str]


def store_uploads(
    course: Course, lesson: str, download: Download, due: datetime | None, max_mb: float
) -> list[Collected]:
    """Write each upload to its student's folder. A refused one stops no other."""
    collected = []
    for student, upload in sorted(download.uploads.items()):
        folder = course.folder("submitted", lesson, student)
        try:
            files = _read(upload, lesson, max_mb)
            stated = files.pop(_TIMESTAMP, b"")
            time = upload.time or (_time(stated) if upload.trust_timestamp_file else None)
        except Refused as error:
            collected.append(_refuse(student, folder, str(error)))
        else:
            collected.append(_store(upload, files, time, due, folder))
    return collected


def _read(upload: Upload, lesson: str, max_mb: float) -> Files:
    """The files to store for an upload, with the student's own zip unpacked."""
    if upload.fault:
        raise Refused(upload.fault)
    files = read_files(upload.entries, max_mb)
    zips = [path for path in files if path.suffix.lower() == ".zip"]
    if len(zips) == 1 and not any(path.suffix == ".ipynb" for path in files):
        inner = _lesson_folder(unzipped(files.pop(zips[0]), max_mb), lesson)
        inner.pop(_TIMESTAMP, None)
        taken = {path.parts[0] for path in inner}
        return {path: data for path, data in files.items() if path.parts[0] not in taken} | inner
    return _lesson_folder(files, lesson)


def _lesson_folder(files: Files, lesson: str) -> Files:
    """The files of the folder that holds the notebook. Some hand in their whole course."""
    notebooks = [path for path in files if path.suffix == ".ipynb"]
    homes = {path.parent for path in notebooks if path.name.startswith(lesson)}
    homes = homes or {path.parent for path in notebooks}
    if len(homes) != 1:
        return files
    (home,) = homes
    return {p.relative_to(home): data for p, data in files.items() if p.is_relative_to(home)}


def _time(stamp: bytes) -> datetime | None:
    try:
        return parse_utc(stamp.decode("utf-8-sig").strip() or None)
    except (ValueError, OverflowError) as error:
        raise Refused(f"its timestamp.txt holds no time: {stamp[:40]!r}") from error


def _refuse(student: str, folder: Path, cause: str) -> Collected:
    if folder.exists() and not (folder / _REFUSAL).exists():
        return Collected(student, CollectOutcome.REFUSED, f"{cause}. The earlier submission stays")
    # With no folder at all, the student would be exported as missing, with a 0.
    replace_file(folder / _REFUSAL, f"Not collected: {cause}.\n".encode(errors="replace"))
    return Collected(student, CollectOutcome.REFUSED, cause)


def _store(
    upload: Upload, files: Files, time: datetime | None, due: datetime | None, folder: Path
) -> Collected:
    """Write the files to `folder`, unless the same submission or a later one is there."""
    student, history = upload.student, folder.parent / ".history" / folder.name
    present = folder.exists() and not (folder / _REFUSAL).exists()
    try:
        before = _time((folder / _TIMESTAMP).read_bytes())
    except (FileNotFoundError, Refused):
        before = None
    # Compared with what arrived, not with the folder, so that the instructor's mending stays.
    digest, seen = _digest(files), _read_digests(history)
    same = present and seen[-1:] == [digest]
    if present and not same and not upload.even_if_older:
        # A time made up from Canvas's LATE says nothing about the order.
        made_up = due and before in (due, due + _JUST_LATE)
        older = time < before if time and before and not made_up else digest in seen
        if older:
            return Collected(student, CollectOutcome.OLDER, "the later submission stays", before)

    time = time or _time_by_flag(upload.late, due, before, same)
    if same:
        if time is None or time == before:
            return Collected(student, CollectOutcome.UNCHANGED, time=before)
        replace_file(folder / _TIMESTAMP, _stamp(time))
        return Collected(student, CollectOutcome.NEW_TIME, time=time)

    # Releasing feedback stops for the whole class at a submission without these two files.
    required = {_TIMESTAMP: _stamp(time) if time else b"", _SECRET: secrets.token_hex(64).encode()}
    kept = next(path for n in itertools.count(1) if not (path := history / str(n)).exists())
    replace_folder(folder, required | files, backup=kept)
    log = _Log(version=_LOG_VERSION, digests=[*seen, digest])
    replace_file(history / _LOG, log.model_dump_json().encode())
    if present:
        return Collected(student, CollectOutcome.REPLACED, f"the earlier one is in {kept}", time)
    return Collected(student, CollectOutcome.NEW, time=time)


def _time_by_flag(
    late: bool | None, due: datetime | None, before: datetime | None, same: bool
) -> datetime | None:
    """A timestamp that makes nbgrader agree with Canvas's LATE mark, which has no time."""
    if late is None or due is None:
        return None
    if same and before and (before > due) == late:
        return before
    if late:
        return due + _JUST_LATE
    # The gradebook keeps an earlier time until it is given another.
    return due if before else None


def _stamp(time: datetime) -> bytes:
    return f"{time:%Y-%m-%d %H:%M:%S.%f} UTC".encode()


def _digest(files: Files) -> str:
    listing = sorted((str(path), hashlib.sha256(data).hexdigest()) for path, data in files.items())
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _read_digests(history: Path) -> list[str]:
    """The digests of what was collected so far, oldest first."""
    try:
        content = (history / _LOG).read_bytes()
        if _Versioned.model_validate_json(content).version != _LOG_VERSION:
            raise CourseError(f"{history / _LOG} is from a newer ddpgrade. Upgrade it.")
        return _Log.model_validate_json(content).digests
    except (FileNotFoundError, ValidationError):
        return []  # At worst, a submission is then kept twice.
