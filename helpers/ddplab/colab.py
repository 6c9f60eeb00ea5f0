"""`set_up`: gets a lesson running on Colab, after `pip install --no-deps` of ddplab."""

import contextlib
import os
from pathlib import Path

from ddplab import colab_packages, torch_versions
from ddplab.analysis.words import listed
from ddplab.course import StartError, lessons_folder
from ddplab.course.outline import lesson_names
from ddplab.display import shell, show_note


def set_up(lesson: int | str) -> None:
    """Install the packages that are missing, and go to a folder with the lesson's own files.

    `lesson` is its number or its name. No package is replaced, and no file is overwritten.
    """
    if "NBGRADER_EXECUTION" in os.environ:  # grading brings its own packages and files
        return
    lessons = lessons_folder()
    names = lesson_names(lessons)
    name = _choose(names, str(lesson))
    if reason := torch_versions.refusal(torch_versions.installed()):
        raise StartError(reason)
    added = colab_packages.install(colab_packages.missing())

    # A folder for each lesson, since each has a questions.toml. The cell may be run again.
    here = Path.cwd()
    folder = (here.parent if here.name in names else here) / name
    _copy_missing_files(lessons / name, folder)
    os.chdir(folder)
    if shell():
        shell().starting_dir = str(folder)  # where an instructor's checks.py is looked for
    installed = f" Installed {listed(added)}." if added else ""
    show_note(f"{name} is ready, and its files are in {folder}.{installed}", "pass")


def _choose(names: list[str], wanted: str) -> str:
    for name in names:
        if name == wanted or name.startswith(f"{wanted:0>2}_"):
            return name
    raise StartError(f"There is no lesson {wanted!r}. Choose from: {', '.join(names)}.")


def _copy_missing_files(lesson: Path, folder: Path) -> None:
    """All but the notebook. Colab keeps the student's, and a check would take this one for it."""
    folder.mkdir(exist_ok=True)
    for file in lesson.rglob("*"):
        name = file.relative_to(lesson)
        if file.is_file() and file.suffix not in (".ipynb", ".pyc"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError), (folder / name).open("xb") as copy:
                copy.write(file.read_bytes())
