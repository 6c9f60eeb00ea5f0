"""The lines that `ddpgrade` prints after it imports a roster, collects, or writes out grades."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from pathlib import Path

from ddpgrade.classroom.gradebook.read_grades import Result
from ddpgrade.classroom.lms.collect import Collection
from ddpgrade.classroom.lms.roster import Roster
from ddpgrade.classroom.lms.roster_import import RosterChanges
from ddpgrade.classroom.lms.submitted import CollectOutcome


def roster_rows(roster: Roster) -> list[str]:
    return ["\t".join(astuple(student)) for student in roster.students.values()]


def after_import(roster: Roster, changes: RosterChanges) -> Iterator[str]:
    yield (
        f"{len(changes.added)} added, {len(changes.updated)} updated, "
        f"{len(changes.unchanged)} unchanged. Their ids are from the column {roster.id_column!r}."
    )
    yield from roster.notes
    if changes.unlisted:
        yield f"Not in the file, and still in the course: {', '.join(changes.unlisted)}"


def after_collect(collection: Collection) -> Iterator[str]:
    due, collected, download = collection.due, collection.collected, collection.download
    for one in collected:
        late = "late" if due and one.time and one.time > due else ""
        yield f"{one.student}: " + ", ".join(filter(None, [one.outcome, late, one.detail]))
    yield from (f"Left out: {sender!r} {why}." for sender, why in download.unmatched.items())
    yield from download.notes

    uploads = download.uploads
    untimed = [
        c.student for c in collected if not c.time and c.outcome is not CollectOutcome.REFUSED
    ]
    if due and (unknown := [student for student in untimed if uploads[student].late is None]):
        yield f"With no time, these count as on time (see --times): {', '.join(unknown)}"
    marked_late = [upload for upload in uploads.values() if upload.late]
    if marked_late and not due:
        yield (
            f"Canvas marks some as late, but {collection.lesson} has no due date. "
            "Set it and collect again."
        )
    elif any(not upload.time for upload in marked_late):
        yield "Canvas doesn't say how late. Without --times, late means one second late."
    yield (
        _tally([*(one.outcome for one in collected), *["left out"] * len(download.unmatched)]) + "."
    )


def wrote(file: Path, results: Iterable[Result]) -> str:
    return f"Wrote {file}: {_tally(result.status for result in results)}"


def not_graded(results: Iterable[Result]) -> list[str]:
    return [f"  {r.student}, {r.lesson}: {r.reason}" for r in results if r.reason]


def _tally(words: Iterable[str]) -> str:
    """For example "3 graded, 1 missing"."""
    return ", ".join(f"{count} {word}" for word, count in sorted(Counter(words).items()))
