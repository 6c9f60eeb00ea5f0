"""The student's folder of lessons: finding it, and the lessons that are installed."""

import os
import sys
import sysconfig
from pathlib import Path

from ddplab.course.outline import lesson_names

PACKAGE = Path(__file__).resolve().parents[1]
DEFAULT_FOLDER = Path("ddp-course")
COPIED_FILE = ".ddplab-copied.json"


class StartError(Exception):
    """The lessons can't be found or copied. The text names the cause."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def lessons_folder() -> Path:
    """The installed student notebooks: in the wheel, or in an editable install's checkout."""
    for folder in (PACKAGE / "lessons", PACKAGE.parent.parent / "notebooks"):
        if any(folder.glob("*/*.ipynb")):
            return folder
    raise StartError("This installation has no lessons. In a clone, run `ddpgrade release`.")


def find_course(folder: str | os.PathLike[str] | None) -> Path:
    """The student's copy: `folder`, or else the one that they are in or beside."""
    place = default_course() if folder is None else Path(folder)
    if lesson_names(place):
        return place
    raise StartError(
        f"There are no lessons in {place.resolve()}. "
        "Name your course's folder, or make one with `ddplab start`."
    )


def default_course() -> Path:
    """The course that the working folder is in, or else the default folder, which may be new."""
    here = Path.cwd()
    copies = (place for place in (here, *here.parents) if os.path.isfile(place / COPIED_FILE))
    # Lessons that came from an exchange or a download have no such file.
    others = (place for place in (DEFAULT_FOLDER, here) if lesson_names(place))
    above = here.parent if here.name in lesson_names(here.parent) else DEFAULT_FOLDER
    return next(copies, None) or next(others, above)


def activate() -> None:
    """Have child processes find this environment's kernel and commands before any other's."""
    for variable, folder in {
        "JUPYTER_PATH": str(Path(sys.prefix, "share", "jupyter")),
        "PATH": sysconfig.get_path("scripts"),
    }.items():
        others = [old for old in os.environ.get(variable, "").split(os.pathsep) if old]
        os.environ[variable] = os.pathsep.join(dict.fromkeys([folder, *others]))
