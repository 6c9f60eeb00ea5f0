"""`ddpgrade collect`: from an LMS's download, a folder or nbgrader's exchange into submitted/."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Collection as Names
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.lms.archive import Entry, Refused, open_archive, read_files
from ddpgrade.classroom.lms.doubts import Doubts, LeftOut, doubts_file
from ddpgrade.classroom.lms.download import Download, match_files
from ddpgrade.classroom.lms.exchange import read_exchange
from ddpgrade.classroom.lms.lms_grades import grades_file, remember
from ddpgrade.classroom.lms.notebooks import Lessons
from ddpgrade.classroom.lms.students import StudentIndex, enrolled, words
from ddpgrade.classroom.lms.submitted import Collected, CollectOutcome, Store, read_upload
from ddpgrade.classroom.lms.timestamps import Timestamps, read_timestamps
from ddpgrade.classroom.lms.undo import Journal, collecting
from ddpgrade.classroom.term.due import deadline, due_line, extensions, set_due
from ddpgrade.classroom.term.times import BadTime, parse_zone

MAX_MB = 50


@dataclass(frozen=True)
class Collection:
    """What one `ddpgrade collect` found, and what it did with each submission."""

    lesson: str
    download: Download
    times: Timestamps
    collected: list[Collected]
    due: datetime | None
    extensions: dict[str, datetime]  # All that are in force, by student.
    granted: list[str]  # The students who got theirs from Moodle's worksheet just now.
    due_line: str
    zone: tzinfo | None
    in_doubt: list[str]  # Whose work may have been left out.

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
    times_file: Path | None = None,
    timezone: str | None = None,
    encoding: str | None = None,
    before_due: bool = False,
    max_mb: float = MAX_MB,
    replace: bool = False,
    ignore: Names[str] = (),
) -> Collection:
    """Collect from `source`, a zip or a folder, or from the exchange if it is None.

    With `ignore` and no source, this only notes that those senders are no students.
    """
    if times_file and not source:
        raise CourseError("--times is for a zip or a folder. The exchange has its own times.")
    if before_due and source:
        raise CourseError("--before-due is for the exchange, and a lesson with a due date.")
    try:
        zone = parse_zone(timezone) if timezone else None
    except BadTime as error:
        raise CourseError(f"{timezone!r} {error}") from error

    with collecting(course, lesson), contextlib.ExitStack() as stack:
        students, times = StudentIndex(enrolled(course)), Timestamps()
        if times_file:
            times = read_timestamps(times_file, students, zone or course.term.zone, encoding)
        if source:
            entries = stack.enter_context(open_archive(source))
            known = Doubts.read(doubts_file(course, lesson)).participants
            download = match_files(entries, lesson, students, times, known | times.participants)
            _require_lesson(download, Lessons(course, lesson), source, max_mb)
        elif ignore:
            return store(course, lesson, Download(), "--ignore", max_mb, times, ignore=ignore)
        else:
            download = read_exchange(course, lesson, students, before_due=before_due)
        where = str(source or "the exchange")
        if not download.uploads and not download.unmatched:
            raise CourseError(f"There is no submission of {lesson} in {where}.")
        for upload in download.uploads.values():
            upload.even_if_older |= replace
        return store(course, lesson, download, where, max_mb, times, zone, ignore)


def store(
    course: Course,
    lesson: str,
    download: Download,
    source: str,
    max_mb: float,
    times: Timestamps,
    zone: tzinfo | None = None,
    ignore: Names[str] = (),
) -> Collection:
    """Write a download to submitted/, as one step that can be undone. Call it in `collecting`."""
    file = doubts_file(course, lesson)
    found, doubts = Doubts.read(file), Doubts.read(file)
    senders = {*doubts.left_out, *doubts.ignored, *download.unmatched, *download.maybe_groups}
    if unknown := sorted(set(ignore) - senders):
        raise CourseError(f"--ignore is for a name that was left out, and {unknown[0]!r} wasn't.")
    with course.gradebook() as book:
        due = deadline(course, book, lesson)
        dates = {name: deadline(course, book, lesson, name) for name in times.extensions}
    extended = {
        name: date for name, date in dates.items() if date and date < times.extensions[name]
    }

    journal = Journal(course, lesson, source)
    worksheet = [grades_file(course, lesson, "moodle")] if times.grades else []
    journal.note_records([file, *worksheet], extended)
    doubts.ignored.update(ignore)
    doubts.participants |= times.participants
    _note_left_out(course, lesson, doubts, download, max_mb)
    doubts.interrupted.update(download.uploads)
    doubts.write(file)

    for student in extended:
        set_due(course, lesson, times.extensions[student], student)
    if times.grades:
        journal.changed |= remember(course, lesson, times.grades)
    folders = Store(course, Lessons(course, lesson), journal, due, max_mb, zone)
    collected = [folders.add(upload) for _, upload in sorted(download.uploads.items())]
    for one in collected:
        if one.mark:
            doubts.marks[one.student] = one.mark
        elif one.outcome is not CollectOutcome.REFUSED:
            doubts.marks.pop(one.student, None)
    doubts.interrupted.difference_update(download.uploads)
    doubts.write(file)
    journal.changed |= bool(extended) or doubts != found
    journal.close()

    in_doubt = [student.id for student in enrolled(course) if doubts.sender_for(student.id)]
    with course.gradebook() as book:
        in_force, line = extensions(course, book, lesson), due_line(course, book, lesson)
    return Collection(
        lesson=lesson,
        download=download,
        times=times,
        collected=collected,
        due=due,
        extensions=in_force,
        granted=sorted(extended),
        due_line=line,
        zone=course.term.zone,
        in_doubt=in_doubt,
    )


def _require_lesson(download: Download, lessons: Lessons, source: Path, max_mb: float) -> None:
    """Refuse a download in which most submissions are for another lesson."""
    others: Counter[str] = Counter()
    for upload in download.uploads.values():
        with contextlib.suppress(Refused):
            if other := lessons.mistaken_for(read_upload(upload, lessons, max_mb)):
                others[other] += 1
    if others.total() > len(download.uploads) / 2:
        raise CourseError(
            f"Nothing was collected from {source}: its notebooks are from "
            f"{others.most_common(1)[0][0]}, not {lessons.wanted}."
        )


def _note_left_out(
    course: Course, lesson: str, doubts: Doubts, download: Download, max_mb: float
) -> None:
    """Settle the earlier doubts that this download answers, and add its own."""
    uploads = download.uploads.values()
    matched = {upload.sender for upload in uploads} | doubts.ignored
    if doubts.left_out:
        arrived = {digest for upload in uploads for digest in _digests(upload.entries, max_mb)}
        for sender, files in list(doubts.left_out.items()):
            files.not_from.update(download.uploads)
            if sender in matched or (files.digests and files.digests <= arrived):
                del doubts.left_out[sender]

    ids = [student.id for student in enrolled(course)]
    have_work = {s for s in ids if course.folder("submitted", lesson, s).is_dir()}
    have_work.update(download.uploads)
    for senders in (download.unmatched, download.maybe_groups):
        for sender, found in list(senders.items()):
            if sender in doubts.ignored:
                del senders[sender]
                continue
            # "Copy of ann" may be ann's real work, even though she has handed in another file.
            named = {s for s in have_work if words(s) and set(words(s)) < set(words(sender))}
            others = have_work - (named if senders is download.unmatched else set())
            doubts.left_out[sender] = LeftOut(
                among=found.among,
                not_from=found.not_from | (others if found.among is None else set()),
                digests=_digests(found.entries, max_mb),
            )


def _digests(entries: list[Entry], max_mb: float) -> set[str]:
    try:
        return {hashlib.sha256(data).hexdigest() for data in read_files(entries, max_mb).values()}
    except Refused:
        return set()
