"""The commands that bring a class in and take its grades out."""

# nbgrader takes a second to import, so each command imports what it needs and --help stays quick.

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddpgrade.commands.opening import working_course

if TYPE_CHECKING:
    from ddpgrade.classroom.course import Course
    from ddpgrade.classroom.gradebook.results import Result

app = typer.Typer()

Encoding = Annotated[str | None, typer.Option(help="The CSV's, if not Unicode or Windows-1252.")]
Lessons = Annotated[list[str] | None, typer.Option("--lesson", help="Only this one. Repeatable.")]


class Layout(StrEnum):
    plain = "plain"
    canvas = "canvas"
    moodle = "moodle"


@app.command()
def roster(
    file: Annotated[Path, typer.Argument(help="A CSV from Canvas or Moodle, or your own.")],
    id_column: Annotated[str | None, typer.Option(help="The title of the students' ids.")] = None,
    encoding: Encoding = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what is read.")] = False,
) -> None:
    """Add or update the students in a class list: all of them, or none. Removes nobody."""
    from dataclasses import astuple

    from ddpgrade.classroom.lms.enrolment import import_roster
    from ddpgrade.classroom.lms.roster import read_roster

    with working_course() as course:
        listed = read_roster(file, id_column, encoding)
        if dry_run:
            _say("\t".join(astuple(person)) for person in listed.people.values())
            _say(listed.notes, err=True)
            return
        done = import_roster(course, listed)
    print(
        f"{len(done.added)} added, {len(done.updated)} updated, {len(done.unchanged)} unchanged. "
        f"Their ids are from the column {listed.id_column!r}."
    )
    _say(listed.notes)
    if done.unlisted:
        _say([f"Not in the file, and still in the course: {', '.join(done.unlisted)}"])


@app.command()
def collect(
    lesson: Annotated[str, typer.Argument(help="A folder's name in source/.")],
    source: Annotated[
        Path | None, typer.Argument(help="An LMS's zip, or a folder. The exchange if left out.")
    ] = None,
    times: Annotated[
        Path | None, typer.Option(help="A CSV of submission times, or Moodle's grading worksheet.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="Of those times: Europe/Berlin.")] = None,
    encoding: Encoding = None,
    before_due: Annotated[
        bool, typer.Option("--before-due", help="From the exchange, prefer what came on time.")
    ] = False,
    max_mb: Annotated[float, typer.Option(min=0.001, max=10_000, help="For a submission.")] = 50,
) -> None:
    """Bring submissions into submitted/, and keep those they replace. Exits 1 if any is left."""
    from ddpgrade.classroom.course import CourseError
    from ddpgrade.classroom.lms import bundle, exchange, uploads
    from ddpgrade.classroom.lms.collect import collect, due_date
    from ddpgrade.classroom.lms.people import Directory, enrolled
    from ddpgrade.classroom.lms.times import Times, read_times

    with working_course() as course:
        name, people = course.require(lesson), Directory(enrolled(course))
        due = due_date(course, name)
        if times and not source:
            raise CourseError("--times is for a zip or a folder. The exchange has its own times.")
        if before_due and (source or not due):
            raise CourseError("--before-due is for the exchange, and a lesson with a due date.")
        when = read_times(times, people, timezone, encoding) if times else Times()
        if source:
            with bundle.opened(source) as entries:
                delivery = uploads.sort_download(entries, name, people, when)
                done = list(collect(course, name, delivery, max_mb))
        else:
            delivery = exchange.sort_exchange(course, name, people, due if before_due else None)
            done = list(collect(course, name, delivery, max_mb))
        if not done and not delivery.strays:
            raise CourseError(f"There is no submission of {name} in {source or 'the exchange'}.")

    for one in done:
        late = "late" if due and one.time and one.time > due else ""
        _say([f"{one.student}: " + ", ".join(filter(None, [one.outcome, late, one.detail]))])
    _say(f"Left out: {sender!r} {why}." for sender, why in delivery.strays.items())
    _say([*when.notes, *delivery.notes])
    flags = {upload.student: upload.late for upload in delivery.uploads.values()}
    untimed = [c.student for c in done if not c.time and c.outcome != "refused"]
    if due and (unknown := [student for student in untimed if flags[student] is None]):
        _say([f"With no time, these count as on time (see --times): {', '.join(unknown)}"])
    if any(flags.values()) and not due:
        print(f"Canvas marks some as late, but {name} has no due date. Set it and collect again.")
    elif any(upload.late and not upload.time for upload in delivery.uploads.values()):
        print("Canvas doesn't say how late. Without --times, late means one second late.")
    print(_tally([one.outcome for one in done] + ["left out"] * len(delivery.strays)) + ".")
    if delivery.strays or any(one.outcome == "refused" for one in done):
        raise typer.Exit(1)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The CSV file to write.")],
    layout: Annotated[Layout, typer.Option("--format", case_sensitive=False)] = Layout.plain,
    lessons: Lessons = None,
) -> None:
    """Write each student's score and status by lesson, or a file for Canvas or Moodle."""
    from ddpgrade.classroom.atomic import replace_file
    from ddpgrade.classroom.lms.export import cautions, require_replaceable, to_csv
    from ddpgrade.classroom.lms.people import enrolled

    with working_course() as course:
        require_replaceable(file)
        # An LMS would show the whole class a 0 for each lesson that is still to come.
        results = _results(course, lessons, only_begun=layout != Layout.plain)
        people = enrolled(course)
        notes = cautions(results, layout, people)
        replace_file(file, to_csv(results, layout, people).encode(errors="replace"))
    print(f"Wrote {file}: {_tally(result.status for result in results)}")
    _say(f"  {r.student}, {r.lesson}: {r.reason}" for r in results if r.reason)
    _say(notes)


@app.command()
def report(
    file: Annotated[Path, typer.Argument(help="The HTML file to write.")] = Path("report.html"),
    lessons: Lessons = None,
) -> None:
    """Write one page of score distributions, pass rates and the most common diagnoses."""
    from ddpgrade.classroom.atomic import replace_file
    from ddpgrade.classroom.report.page import render, require_replaceable
    from ddpgrade.classroom.report.summary import summarize

    with working_course() as course:
        require_replaceable(file)
        results = _results(course, lessons, only_begun=True)
        names = sorted({result.lesson for result in results})
        summaries = [summarize([r for r in results if r.lesson == name]) for name in names]
        replace_file(file, render(summaries).encode(errors="replace"))
    print(f"Wrote {file}: {_tally(result.status for result in results)}")


@app.command()
def sample(
    folder: Annotated[Path, typer.Argument(help="A new folder, to hold a course of its own.")],
    lesson: Annotated[str | None, typer.Option(help="The first lesson if left out.")] = None,
    students: Annotated[int, typer.Option(min=1, max=10_000)] = 10,
    seed: int = 0,
) -> None:
    """Make up a class to try grading on: right, half-right, untouched and damaged notebooks."""
    import shlex

    from ddpgrade.classroom.sample.generate import sample_class

    with working_course() as course:
        name = course.select([lesson] if lesson else [])[0]
        for made in sample_class(course, name, folder, students=students, seed=seed):
            print(f"{made.student}: {made.kind}" + (f", {made.accident}" if made.accident else ""))
    print(f"Next: cd {shlex.quote(str(folder))} && ddpgrade grade {shlex.quote(name)}")


def _results(course: "Course", lessons: list[str] | None, *, only_begun: bool) -> list["Result"]:
    from ddpgrade.classroom.course import CourseError
    from ddpgrade.classroom.gradebook.results import class_results, lesson_results

    if lessons:
        names = sorted(set(course.select(lessons)))
        results = [result for name in names for result in lesson_results(course, name)]
    else:
        results = class_results(course)
    if not results:
        raise CourseError(
            "There are no students yet, or no lesson is released. "
            "Run `ddpgrade roster FILE` and `ddpgrade release`, or grade a lesson."
        )
    if only_begun and not lessons:
        begun = {result.lesson for result in results if result.status != "missing"}
        if not begun:
            raise CourseError("Nobody has submitted anything yet. Run `ddpgrade collect LESSON`.")
        results = [result for result in results if result.lesson in begun]
    return sorted(results, key=lambda result: (result.student, result.lesson))


def _tally(words: Iterable[str]) -> str:
    return ", ".join(f"{count} {word}" for word, count in sorted(Counter(words).items()))


def _say(lines: Iterable[str], *, err: bool = False) -> None:
    """Names come from students, and an escape sequence in one must not reach the terminal."""
    for line in lines:
        shown = (c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)
        typer.echo("".join(shown), err=err)
