"""Writing uploads to submitted/STUDENT/LESSON/. What one replaces moves to STUDENT/.history/."""

import hashlib
import json
import secrets
from dataclasses import dataclass
from datetime import datetime, tzinfo
from enum import StrEnum
from pathlib import Path

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.archive import Files, Refused, read_files
from ddpgrade.classroom.lms.doubts import JUST_LATE, Mark, late_mark, read_stamp, to_stamp
from ddpgrade.classroom.lms.download import Upload
from ddpgrade.classroom.lms.history import LOG, Log, Seen, history_of
from ddpgrade.classroom.lms.notebooks import Lessons
from ddpgrade.classroom.lms.undo import Journal
from ddpgrade.classroom.lms.unpack import SECRET, TIMESTAMP, unpack
from ddpgrade.classroom.term.times import BadTime, parse_time
from ddplab.course.atomic import replace_file, replace_folder

_REFUSAL = "REFUSED.txt"


class CollectOutcome(StrEnum):
    """What collecting did with one submission."""

    NEW = "new"
    REPLACED = "replaced"
    UNCHANGED = "unchanged"
    NEW_TIME = "new time"  # The same files, with another time or mark.
    OLDER = "older"  # Passed over, since a later one is there.
    REFUSED = "refused"


@dataclass(frozen=True)
class Collected:
    """One student's outcome, and when the submission that is now in their folder came."""

    student: str
    outcome: CollectOutcome
    detail: str = ""
    time: datetime | None = None  # The true time, in UTC.
    mark: Mark | None = None  # Where there is none.


@dataclass(frozen=True)
class Store:
    """The folders in submitted/ of one lesson, during one collect."""

    course: Course
    lessons: Lessons
    journal: Journal
    due: datetime | None
    max_mb: float
    zone: tzinfo | None  # Of a timestamp.txt that names none.

    def add(self, upload: Upload) -> Collected:
        """Write the upload to its student's folder, unless it is refused or a later is there."""
        folder = self.course.folder("submitted", self.lessons.wanted, upload.student)
        try:
            files = read_upload(upload, self.lessons, self.max_mb)
            if other := self.lessons.mistaken_for(files):
                raise Refused(f"its notebook is from {other}")
            stated = files.pop(TIMESTAMP, b"")[:200].decode("utf-8-sig", "replace").strip()
            time = upload.time or (self._time(stated) if upload.trust_timestamp_file else None)
        except Refused as error:
            return self._refuse(upload.student, folder, str(error))
        return self._store(upload, files, time, folder)

    def _time(self, stamp: str | None) -> datetime | None:
        try:
            return parse_time(stamp, self.zone or self.course.stamp_zone) if stamp else None
        except BadTime as error:
            raise Refused(f"its timestamp.txt holds {stamp!r}, which {error}") from error

    def _refuse(self, student: str, folder: Path, cause: str) -> Collected:
        if is_present(folder):
            cause += ". The earlier submission stays"
            return Collected(student, CollectOutcome.REFUSED, cause)
        # With no folder at all, the student would be exported as missing, with a 0.
        text = f"Not collected: {cause}.\n".encode(errors="replace")
        if folder.exists():
            replace_file(folder / _REFUSAL, text)
        else:
            with self.journal.changing(student):
                replace_folder(folder, {Path(_REFUSAL): text})
        return Collected(student, CollectOutcome.REFUSED, cause)

    def _present_time(self, student: str, folder: Path) -> tuple[datetime | None, Mark | None]:
        stamp, late = read_stamp(folder), late_mark(self.course, self.lessons.wanted, student)
        if late is not None:
            return None, Mark(late=late, stamp=stamp or "")
        try:
            return self._time(stamp), None
        except Refused:
            return None, None

    def _store(
        self, upload: Upload, files: Files, time: datetime | None, folder: Path
    ) -> Collected:
        student, log_file = upload.student, history_of(folder) / LOG
        present, seen = is_present(folder), Log.read(log_file).submissions
        before, old_mark = self._present_time(student, folder) if present else (None, None)
        # Compared with what arrived, not with the folder, so that the instructor's mending stays.
        new = Seen(digest=_digest(files), attachment=upload.attachment, zipped_at=upload.zipped_at)
        same = present and bool(seen) and seen[-1].digest == new.digest

        if present and not upload.even_if_older:
            corrected = same and upload.time_from_table
            if _is_older(new, None if corrected else time, seen, before):
                detail = "the later submission stays"
                return Collected(student, CollectOutcome.OLDER, detail, before, old_mark)

        if same and (new.attachment or 0) <= (seen[-1].attachment or new.attachment or 0):
            time = time or before  # It wasn't handed in again, so what is known of it stands.
        mark = None if time else self._mark(upload.late, folder) or (old_mark if same else None)
        stamp = mark.stamp if mark else to_stamp(time)
        if same:
            new.attachment = new.attachment or seen[-1].attachment
            new.zipped_at = seen[-1].zipped_at or new.zipped_at
            log = Log(submissions=[*seen[:-1], new])
            if (time, mark) == (before, old_mark):
                if new != seen[-1]:
                    log.write(log_file)
                return Collected(student, CollectOutcome.UNCHANGED, "", time, mark)
            with self.journal.changing(student):
                replace_file(folder / TIMESTAMP, stamp.encode())
                log.write(log_file)
            return Collected(student, CollectOutcome.NEW_TIME, "", time, mark)

        # Releasing feedback stops for the whole class at a submission without these two files.
        required = {TIMESTAMP: stamp.encode(), SECRET: secrets.token_hex(64).encode()}
        with self.journal.changing(student) as kept:
            replace_folder(folder, required | files, backup=kept)
            Log(submissions=[*seen, new]).write(log_file)
        if present:
            detail = f"the earlier one is in {kept}"
            return Collected(student, CollectOutcome.REPLACED, detail, time, mark)
        return Collected(student, CollectOutcome.NEW, "", time, mark)

    def _mark(self, late: bool | None, folder: Path) -> Mark | None:
        """Canvas's mark, with a timestamp that makes nbgrader's own pages agree with it."""
        if late is None:
            return None
        if late:
            return Mark(late=True, stamp=to_stamp(self.due and self.due + JUST_LATE))
        # The gradebook keeps an earlier time until it is given another.
        return Mark(late=False, stamp=to_stamp(self.due if read_stamp(folder) else None))


def read_upload(upload: Upload, lessons: Lessons, max_mb: float) -> Files:
    """The files to store for an upload. Raises `Refused`."""
    if upload.fault:
        raise Refused(upload.fault)
    return unpack(read_files(upload.entries, max_mb), lessons, max_mb)


def is_present(folder: Path) -> bool:
    """Whether a folder in submitted/ holds a submission."""
    return folder.exists() and not (folder / _REFUSAL).exists()


def _is_older(new: Seen, time: datetime | None, seen: list[Seen], before: datetime | None) -> bool:
    """Whether a submission came before the present one, by the best evidence that both have."""
    present = seen[-1] if seen else Seen(digest="")
    if new.attachment and present.attachment and new.attachment != present.attachment:
        return new.attachment < present.attachment
    if time and before and time < before:
        return True
    if new.digest == present.digest:
        return False
    if new.zipped_at and present.zipped_at and new.zipped_at < present.zipped_at:
        return True
    later = time and before and time > before
    return not later and any(new.digest == one.digest for one in seen)


def _digest(files: Files) -> str:
    listing = sorted((str(path), hashlib.sha256(data).hexdigest()) for path, data in files.items())
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
