"""The student's folder of lessons: finding it, and opening JupyterLab on it."""

import os
import sys
import sysconfig
from pathlib import Path

from ddplab.course.outline import lesson_names

PACKAGE = Path(__file__).resolve().parents[1]
DEFAULT_FOLDER = Path("ddp-course")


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
    places = [Path(), DEFAULT_FOLDER, Path("..")] if folder is None else [Path(folder)]
    for place in places:
        if lesson_names(place):
            return place
    raise StartError(
        f"There are no lessons in {' or '.join(str(place.resolve()) for place in places[:2])}. "
        "Name your course's folder, or make one with `ddplab start`."
    )


def was_opened(folder: Path) -> bool:
    """Whether JupyterLab has opened a notebook here, which leaves a checkpoint."""
    return any(any(folder.glob(f"{depth}.ipynb_checkpoints")) for depth in ("", "*/"))


def open_lab(folder: Path, notebook: Path | None, port: int | None, browser: bool) -> None:
    """Serve `folder` on loopback until Ctrl-C, showing `notebook` or else the last open tabs."""
    activate()
    os.chdir(folder)

    arguments = ["--ip=127.0.0.1", f"--ServerApp.root_dir={Path.cwd()}"]
    if notebook:
        arguments.append(f"--LabApp.default_url=/lab/tree/{notebook.as_posix()}")
    if port:
        arguments.append(f"--port={port}")
    if not browser:
        arguments.append("--no-browser")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        arguments.append("--allow-root")  # The only user in many containers.

    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(arguments)


def activate() -> None:
    """Have child processes find this environment's kernel and commands before any other's."""
    for variable, folder in {
        "JUPYTER_PATH": str(Path(sys.prefix, "share", "jupyter")),
        "PATH": sysconfig.get_path("scripts"),
    }.items():
        others = [old for old in os.environ.get(variable, "").split(os.pathsep) if old]
        os.environ[variable] = os.pathsep.join(dict.fromkeys([folder, *others]))
