"""The lines that `ddpgrade` prints after it imports a roster, collects, or writes out grades."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from pathlib import Path

from ddpgrade.classroom.gradebook.read_grades import Result
from ddpgrade.classroom.lms.collect import Collection
from ddpgrade.classroom.lms.roster import Roster
from ddpgrade.classroom.lms.roster_import import RosterChanges
from ddpgrade.classroom.lms.submitted import Collected, CollectOutcome
from ddpgrade.classroom.lms.undo import Undone
from ddpgrade.classroom.term.times import shown


def roster_rows(roster: Roster) -> list[str]:
    return ["\t".join(astuple(student)) for student in roster.students.values()]


def after_import(roster: Roster, changes: RosterChanges) -> Iterator[str]:
    yield (
        f"{len(changes.added)} added, {len(changes.updated)} updated, "
        f"{len(changes.unchanged)} unchanged. Their ids are from the column {roster.id_column!r}."
    )
    yield from roster.notes
    if changes.lessons:
        yield f"Exports will keep the grades typed in the LMS for: {', '.join(changes.lessons)}"
    if changes.unlisted:
        yield f"Not in the file, and still in the course: {', '.join(changes.unlisted)}"


def after_collect(collection: Collection) -> Iterator[str]:
    collected, download, times = collection.collected, collection.download, collection.times
    yield collection.due_line
    for one in collected:
        draft = "a draft, never submitted for grading" if one.student in times.drafts else ""
        parts = [one.outcome, _lateness(one, collection), draft, one.detail]
        yield f"{one.student}: " + ", ".join(filter(None, parts))
    yield from (f"Left out: {name!r} {files.why}." for name, files in download.unmatched.items())
    yield from (f"{name!r} {files.why}." for name, files in download.maybe_groups.items())
    if collection.in_doubt:
        yield (
            "These are not graded until that work is collected, or its name is passed to "
            f"--ignore: {', '.join(collection.in_doubt)}"
        )
    yield from download.notes

    for student in collection.granted:
        until = shown(collection.extensions[student], collection.zone)
        yield f"{student} has an extension until {until}, from Moodle's worksheet."
    marked_late = [one.student for one in collected if one.mark and one.mark.late]
    stored = [one for one in collected if one.outcome is not CollectOutcome.REFUSED]
    if collection.due:
        if untimed := [one.student for one in stored if not one.time and not one.mark]:
            yield f"A late penalty needs these students' times, from --times: {', '.join(untimed)}"
        if marked_late:
            yield (
                "Canvas doesn't say how late. A penalty by the day or an extension needs these "
                f"students' times, from --times: {', '.join(marked_late)}"
            )
    elif marked_late or times.extensions:
        yield (
            f"The LMS has late work or extensions, but {collection.lesson} has no due date. "
            "Set it with `ddpgrade due`, and collect again."
        )
    outcomes = [*(one.outcome for one in collected), *["left out"] * len(download.unmatched)]
    yield f"{_tally(outcomes) or 'Nothing was collected'}."


def _lateness(one: Collected, collection: Collection) -> str:
    date = collection.extensions.get(one.student, collection.due)
    if date and one.time:
        return "late" if one.time > date else ""
    if date and one.mark and one.mark.late:
        return "late" if date == collection.due else "LATE in Canvas but has an extension"
    return ""


def after_undo(undone: Undone) -> Iterator[str]:
    yield f"Undid the collect from {undone.source}."
    if undone.students:
        yield f"These are as before, and need grading again: {', '.join(undone.students)}"
    if undone.extensions:
        yield f"Its extensions were taken back: {', '.join(undone.extensions)}"
    if undone.moved_to.exists():
        yield f"What it had brought is in {undone.moved_to}."


def wrote(file: Path, results: Iterable[Result]) -> str:
    return f"Wrote {file}: {_tally(result.status for result in results) or 'no scores'}"


def not_graded(results: Iterable[Result]) -> list[str]:
    return [f"  {r.student}, {r.lesson}: {r.reason}" for r in results if r.reason]


def _tally(words: Iterable[str]) -> str:
    """For example "3 graded, 1 missing"."""
    return ", ".join(f"{count} {word}" for word, count in sorted(Counter(words).items()))
