"""Telling a student's copy of a lesson from the instructor's folders."""

import os
from pathlib import Path

from ddplab.display import watched_shell

# A file left in one of these folders of an nbgrader course would be handed to students.
_INSTRUCTORS = ("source", "notebooks", "release", "submitted", "autograded", "feedback")


def students_folder() -> Path | None:
    """The lesson's folder, or None in a script, under a batch runner and in a master."""
    shell = watched_shell()
    if shell is None or "NBGRADER_EXECUTION" in os.environ:
        return None
    folder = Path(shell.starting_dir)  # the notebook's own, whatever `os.chdir` has done since
    is_lesson = os.path.isfile(folder / f"{folder.name}.ipynb")
    return folder if is_lesson and not is_instructors(folder) else None


def is_instructors(folder: Path) -> bool:
    """Whether `folder` lies in one of an nbgrader course's own folders, such as source/."""
    return any(
        step.name in _INSTRUCTORS and os.path.isfile(step.parent / "nbgrader_config.py")
        for step in (folder, *folder.parents)
    )
