"""`ddplab`: the student's commands. Nothing here imports torch, which takes seconds."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ddplab import torch_versions
from ddplab.commands.explain import explain
from ddplab.commands.run import RunCommand, run
from ddplab.course import StartError, default_course, find_course, lessons_folder, welcome
from ddplab.course.copying import LessonDifference, copy_lessons, fresh_copy
from ddplab.course.lab import open_lab, was_opened
from ddplab.course.progress_views import progress as show_progress

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Course = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DIR]",
        help="Where you work; by default the course that you are in, or ddp-course.",
    ),
]


@app.callback()
def main(context: typer.Context) -> None:
    """Learn PyTorch DistributedDataParallel in JupyterLab, on real processes, without a GPU."""
    # Into a pipe or a file, Windows writes in a code page, which lacks most characters.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    if context.invoked_subcommand == "run" and (
        note := torch_versions.note(torch_versions.installed())
    ):
        typer.echo(f"ddplab: {note}", err=True)


@app.command()
def start(
    folder: Course = None,
    lab: Annotated[bool, typer.Option(help="Open JupyterLab after copying.")] = True,
    browser: Annotated[bool, typer.Option(help="Open a browser on JupyterLab.")] = True,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="JupyterLab's port.")] = None,
) -> None:
    """Copy the lessons to DIR, never over your work, and open JupyterLab."""
    folder = folder or default_course()
    with _reported():
        copied = copy_lessons(lessons_folder(), folder)
    welcome.update_map(folder)

    for name in copied.added:
        print(f"Added {name}")
    for difference in copied.differences:
        print(f"Kept {difference.lesson}: {_explain(difference)}")
    if any(found.outdated or not found.edited for found in copied.differences):
        print("`ddplab fresh LESSON [DIR]` gets the installed version, and keeps yours beside it.")
    print(f"Your lessons are in {folder.resolve()}", flush=True)
    if lab:
        open_lab(folder, None if was_opened(folder) else Path(welcome.NAME), port, browser)


def _explain(difference: LessonDifference) -> str:
    return {
        (True, False): "it has your edits.",
        (False, True): "a new version is installed. You haven't edited yours.",
        (True, True): "a new version is installed, and yours has your edits.",
        (False, False): "it differs from the installed version, by your edits or by an upgrade.",
    }[difference.edited, difference.outdated]


@app.command()
def fresh(
    lesson: Annotated[str, typer.Argument(help="Its number or its name, or `welcome`.")],
    folder: Course = None,
) -> None:
    """Get a new copy of one lesson. Your old one is kept beside it."""
    with _reported():
        place, kept = fresh_copy(lessons_folder(), find_course(folder), lesson)
    welcome.update_map(place.parent)
    print(f"A fresh copy is in {place.resolve()}")
    if kept:
        print(f"Your old one is kept as {kept.resolve()}")
        print("If a tab still shows it with unsaved work, use File > Save Notebook As there.")


@app.command()
def progress(folder: Course = None) -> None:
    """Show the exercises passed, the questions answered, and what is next."""
    with _reported():
        show_progress(folder)


@app.command()
def doctor(
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", min=1, help="Also test this many ranks with a GPU each."),
    ] = None,
) -> None:
    """Test this machine, and give the remedy for each problem. Exits with 1 if there is one."""
    from ddplab.checkup.examination import examine

    checkup = examine(ranks)
    print(checkup.text())
    if checkup.count("problem"):
        raise typer.Exit(1)


# Whatever follows the script belongs to the script, even if it looks like one of our options.
app.command(cls=RunCommand, context_settings={"allow_interspersed_args": False})(run)
app.command()(explain)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except StartError as error:
        typer.echo(f"ddplab: {error}", err=True)
        raise typer.Exit(1) from error
