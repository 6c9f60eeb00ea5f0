"""`ddpgrade`: the instructor's commands."""

# nbgrader takes a second to import, so each command imports what it needs and --help stays quick.

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddpgrade.commands import records
from ddpgrade.commands.opening import working_course

if TYPE_CHECKING:
    from ddpgrade.classroom.course import Course

NoSandbox = Annotated[
    bool, typer.Option("--no-sandbox", help="Run students' code with all your rights.")
]

app = typer.Typer(
    help="Release, grade and export the course. Run it in the folder of nbgrader_config.py.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(records.app)


@app.command()
def release(
    lesson: Annotated[str | None, typer.Argument(help="All lessons if left out.")] = None,
) -> None:
    """Generate the student versions in notebooks/, and put the tests in the gradebook."""
    from ddpgrade.classroom.release.generate import release, student_files

    with working_course() as course:
        names = course.select([lesson] if lesson else [])
        for name in names[1:]:  # so that a refused master stops the release before any change
            student_files(course, name)
        for name in names:
            print(f"Released {name} to {release(course, name)}")


@app.command()
def grade(
    lesson: Annotated[str, typer.Argument(help="A folder's name in source/.")],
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
) -> None:
    """Grade submitted/STUDENT/LESSON/ and write feedback. Exits 1 if anyone needs attention."""
    from ddpgrade.classroom.autograde.grade import grade, students_to_grade
    from ddpgrade.classroom.autograde.progress import follow

    with working_course() as course:
        name = course.require(lesson)
        students = students_to_grade(course, name, student or ())
        _choose_isolation(course, no_sandbox)
        outcomes = grade(course, name, students, jobs=jobs, force=force, every_cell=every_cell)
        with closing(outcomes):
            all_graded = follow(outcomes, len(students), course.folder("feedback"))
    if not all_graded:
        raise typer.Exit(1)


@app.command()
def validate(
    notebook: Annotated[Path, typer.Argument(help="A master, or a student's notebook.")],
    no_sandbox: NoSandbox = False,
) -> None:
    """Run a notebook's own tests as grading would, saving nothing. Exits 1 unless all pass."""
    from ddpgrade.classroom.autograde.validate import validate

    with working_course() as course:
        _choose_isolation(course, no_sandbox)
        failures, count = validate(course, notebook)
    print(*failures, f"{count - len(failures)} of {count} tests passed.", sep="\n")
    if failures:
        raise typer.Exit(1)


def _choose_isolation(course: "Course", no_sandbox: bool) -> None:
    if no_sandbox:
        course.config.Sandbox.enabled = False
    if not course.config.Sandbox.get("enabled", True):
        typer.echo("Not isolated: students' code can read and change all that you can.", err=True)
