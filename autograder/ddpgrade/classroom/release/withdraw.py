"""Taking a lesson out of the release folder when it is no longer taught, or has no master."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from ddpgrade.classroom.course import Course

WITHDRAWN = "withdrawn"


def withdraw_stale_lessons(course: Course) -> Iterator[tuple[str, Path]]:
    """Move each such lesson to withdrawn/, and yield its name and its new folder.

    Nothing is deleted, since someone may have worked in the released notebook.
    """
    taught = course.lessons()
    released = {notebook.parent for notebook in course.folder("release").glob("[!.]*/*.ipynb")}
    for folder in sorted(released):
        if folder.name not in taught:
            names = itertools.chain(
                [folder.name], (f"{folder.name}.{n}" for n in itertools.count(2))
            )
            places = (course.root / WITHDRAWN / name for name in names)
            kept = next(place for place in places if not place.exists())
            kept.parent.mkdir(exist_ok=True)
            shutil.move(folder, kept)
            yield folder.name, kept
