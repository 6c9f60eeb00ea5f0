"""`ddpgrade`: the instructor's commands. Their work is done in `ddpgrade.classroom`."""

# nbgrader takes a second to import, so each command imports what it needs and --help stays quick.

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ddpgrade.classroom.course import Course

Lesson = Annotated[str, typer.Argument(help="A folder's name in source/.")]
Lessons = Annotated[list[str] | None, typer.Option("--lesson", help="Only this one. Repeatable.")]
Encoding = Annotated[str | None, typer.Option(help="The CSV's, if not Unicode or Windows-1252.")]
NoSandbox = Annotated[
    bool, typer.Option("--no-sandbox", help="Run students' code with all your rights.")
]
SeparateUser = Annotated[
    bool,
    typer.Option("--separate-user", help="As root: isolate by user id, without bubblewrap."),
]


class ExportFormat(StrEnum):
    plain = "plain"
    canvas = "canvas"
    moodle = "moodle"


app = typer.Typer(
    help="Release, grade and export the course. Run it in the folder of nbgrader_config.py.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def release(
    lesson: Annotated[str | None, typer.Argument(help="All lessons if left out.")] = None,
) -> None:
    """Generate the student versions in notebooks/, and put the tests in the gradebook."""
    from ddpgrade.classroom.release.generate import release_lessons
    from ddpgrade.classroom.release.withdraw import withdraw_stale_lessons
    from ddpgrade.classroom.term.due import due_line

    with _current_course() as course:
        for name, folder in release_lessons(course, course.select([lesson] if lesson else [])):
            print(f"Released {name} to {folder}")
            with course.gradebook() as book:
                print(f"  {due_line(course, book, name)}")
        for name, folder in withdraw_stale_lessons(course):
            print(f"Withdrew {name}, which isn't taught, to {folder}")


@app.command()
def due(
    lesson: Annotated[str | None, typer.Argument(help="Show all lessons if left out.")] = None,
    time: Annotated[
        str | None, typer.Argument(help='The new date: "2027-03-14 23:59 Europe/Berlin".')
    ] = None,
    student: Annotated[str | None, typer.Option(help="This student's own date.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the date away.")] = False,
) -> None:
    """Show or set a lesson's due date, or give one student an extension."""
    from ddpgrade.classroom.feedback import refresh_feedback
    from ddpgrade.classroom.term.command import due

    with _current_course() as course:
        _echo(due(course, lesson, time, student, remove))
        if lesson and (time or remove):
            refresh_feedback(course, [course.require(lesson)])


@app.command()
def grade(
    lesson: Lesson,
    student: Annotated[
        list[str] | None, typer.Option(help="Only this student. May be repeated.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Submissions at a time; one a core if left out.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Grade unchanged work again.")] = False,
    every_cell: Annotated[
        bool, typer.Option("--every-cell", help="Also run cells that no score depends on.")
    ] = False,
    no_sandbox: NoSandbox = False,
    separate_user: SeparateUser = False,
) -> None:
    """Grade submitted/STUDENT/LESSON/ and write feedback. Exits 1 if anyone needs attention."""
    from ddpgrade.classroom.autograde.grade import grade, students_to_grade
    from ddpgrade.classroom.autograde.progress import follow

    with _current_course() as course:
        name = course.require(lesson)
        students = students_to_grade(course, name, student or ())
        _choose_isolation(course, no_sandbox, separate_user)
        outcomes = grade(course, name, students, jobs=jobs, force=force, every_cell=every_cell)
        with closing(outcomes):
            all_graded = follow(outcomes, len(students), course, name)
    if not all_graded:
        raise typer.Exit(1)


@app.command()
def validate(
    notebook: Annotated[Path, typer.Argument(help="A master, or a student's notebook.")],
    no_sandbox: NoSandbox = False,
    separate_user: SeparateUser = False,
) -> None:
    """Run a notebook's own tests as grading would, saving nothing. Exits 1 unless all pass."""
    from ddpgrade.classroom.autograde.validate import validate

    with _current_course() as course:
        _choose_isolation(course, no_sandbox, separate_user)
        failures, count = validate(course, notebook)
    print(*failures, f"{count - len(failures)} of {count} tests passed.", sep="\n")
    if failures:
        raise typer.Exit(1)


@app.command()
def verify(
    lesson: Annotated[str | None, typer.Argument(help="All lessons if left out.")] = None,
    no_sandbox: NoSandbox = False,
    separate_user: SeparateUser = False,
) -> None:
    """Prove a lesson's checks on its master, its starters and its listed answers."""
    from ddpgrade.classroom.release.verify import verify

    proven = True
    with _current_course() as course:
        _choose_isolation(course, no_sandbox, separate_user)
        for name in course.select([lesson] if lesson else []):
            for proof in verify(course, name):
                print(f"{name}: {proof}", flush=True)
                proven &= not proof.problems
    if not proven:
        raise typer.Exit(1)


@app.command()
def roster(
    file: Annotated[Path, typer.Argument(help="A .csv or .xlsx: the LMS's, or your own.")],
    id_column: Annotated[str | None, typer.Option(help="The title of the students' ids.")] = None,
    encoding: Encoding = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what is read.")] = False,
) -> None:
    """Add or update the students in a class list: all of them, or none. Removes nobody."""
    from ddpgrade.classroom.lms import messages
    from ddpgrade.classroom.lms.roster import read_roster
    from ddpgrade.classroom.lms.roster_import import import_roster

    with _current_course() as course:
        listed = read_roster(file, id_column, encoding)
        if dry_run:
            _echo(messages.roster_rows(listed))
            _echo(listed.notes, err=True)
        else:
            _echo(messages.after_import(listed, import_roster(course, listed)))


@app.command()
def collect(
    lesson: Lesson,
    source: Annotated[
        Path | None, typer.Argument(help="An LMS's zip, or a folder. The exchange if left out.")
    ] = None,
    times: Annotated[
        Path | None,
        typer.Option(help="A table of submission times, or Moodle's grading worksheet."),
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="Of those times: Europe/Berlin.")] = None,
    encoding: Encoding = None,
    before_due: Annotated[
        bool, typer.Option("--before-due", help="From the exchange, prefer what came on time.")
    ] = False,
    max_mb: Annotated[float, typer.Option(min=0.001, max=10_000, help="For a submission.")] = 50,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take these even if later ones are there.")
    ] = False,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A name that was left out, and is no student's.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Undo the last collect.")] = False,
) -> None:
    """Bring submissions into submitted/, and keep those they replace. Exits 1 if any is left."""
    from ddpgrade.classroom.lms import messages
    from ddpgrade.classroom.lms.collect import collect
    from ddpgrade.classroom.lms.undo import undo_collect

    if undo and (source or times or before_due or replace or ignore):
        raise typer.BadParameter("--undo takes only the lesson.")
    with _current_course() as course:
        if undo:
            _echo(messages.after_undo(undo_collect(course, course.require(lesson))))
            return
        collection = collect(
            course,
            course.require(lesson),
            source,
            times_file=times,
            timezone=timezone,
            encoding=encoding,
            before_due=before_due,
            max_mb=max_mb,
            replace=replace,
            ignore=ignore or (),
        )
    _echo(messages.after_collect(collection))
    if not collection.complete:
        raise typer.Exit(1)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The CSV file to write.")],
    format: Annotated[ExportFormat, typer.Option(case_sensitive=False)] = ExportFormat.plain,
    lessons: Lessons = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace grades typed in the LMS, but for EX.")
    ] = False,
) -> None:
    """Write each student's score and status by lesson, or a file for Canvas or Moodle."""
    from ddpgrade.classroom.feedback import refresh_feedback
    from ddpgrade.classroom.lms import messages
    from ddpgrade.classroom.lms.export import export

    with _current_course() as course:
        results, cautions = export(course, file, format, lessons or [], overwrite=overwrite)
        refresh_feedback(course, {result.lesson for result in results})
    _echo([messages.wrote(file, results), *messages.not_graded(results), *cautions])


@app.command()
def report(
    file: Annotated[Path, typer.Argument(help="The HTML file to write.")] = Path("report.html"),
    lessons: Lessons = None,
) -> None:
    """Write one page of score distributions, pass rates and the most common diagnoses."""
    from ddpgrade.classroom.lms import messages
    from ddpgrade.classroom.report.page import write_report

    with _current_course() as course:
        results = write_report(course, file, lessons or [])
    _echo([messages.wrote(file, results)])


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

    with _current_course() as course:
        name = course.select([lesson] if lesson else [])[0]
        for made in sample_class(course, name, folder, students=students, seed=seed):
            print(f"{made.student}: {made.kind}" + (f", {made.accident}" if made.accident else ""))
    print(f"Next: cd {shlex.quote(str(folder))} && ddpgrade grade {shlex.quote(name)}")


@app.command()
def gradescope(
    lesson: Lesson,
    file: Annotated[
        Path | None, typer.Argument(help="The zip to write; LESSON-gradescope.zip if left out.")
    ] = None,
    minutes: Annotated[
        int, typer.Option(min=1, max=40, help="The assignment's Autograder Timeout.")
    ] = 10,
    require: Annotated[
        list[str] | None, typer.Option(help="Another package for pip to install. Repeatable.")
    ] = None,
) -> None:
    """Write a lesson's autograder zip for Gradescope, and say which settings it needs."""
    from ddpgrade.classroom.gradescope.archive import write_zip
    from ddpgrade.classroom.gradescope.instructions import instructions

    with _current_course() as course:
        name = course.require(lesson)
        file = file or Path(f"{name}-gradescope.zip")
        write_zip(course, name, file, minutes=minutes, require=require or ())
        _echo([f"Wrote {file}.", *instructions(course, name, minutes)])


@contextmanager
def _current_course() -> Iterator["Course"]:
    """The course in the working folder. An error that the instructor can fix has no traceback."""
    from sqlalchemy.exc import DatabaseError

    from ddpgrade.classroom.course import Course, CourseError
    from ddpgrade.classroom.release.points import refuse_unknown_tests

    try:
        course = Course.open(Path.cwd())
        refuse_unknown_tests(course)
        yield course
    except (CourseError, OSError) as error:
        typer.echo(f"ddpgrade: {error}", err=True)
        raise typer.Exit(1) from error
    except DatabaseError as error:
        typer.echo(f"ddpgrade: can't use the gradebook: {error.orig}", err=True)
        raise typer.Exit(1) from error


def _choose_isolation(course: "Course", no_sandbox: bool, separate_user: bool) -> None:
    """Apply the two options, and say what is left open if the isolation isn't bubblewrap's."""
    from ddpgrade.classroom.autograde.sandbox import Sandbox

    if sys.platform == "win32":
        raise OSError("Grading can't run on Windows. Use WSL, or a Linux machine.")
    if no_sandbox and separate_user:
        raise typer.BadParameter("Give only one of --no-sandbox and --separate-user.")
    if no_sandbox or separate_user:
        course.config.Sandbox.update(enabled=separate_user, separate_user=separate_user)
    if warning := Sandbox(config=course.config).warning():
        typer.echo(warning, err=True)


def _echo(lines: Iterable[str], *, err: bool = False) -> None:
    """Print lines with their control characters escaped, since students choose file names."""
    for line in lines:
        shown = (c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)
        typer.echo("".join(shown), err=err)
