"""Telling which lesson a submitted notebook belongs to, by its grade ids and its name."""

import json
from pathlib import PurePosixPath

from ddpgrade.classroom.autograde.submission import is_notebook
from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.archive import Files

ANOTHER_COURSE = "another course"


class Lessons:
    """The grade ids of every lesson, and the lesson that is being collected."""

    def __init__(self, course: Course, wanted: str) -> None:
        self.wanted = wanted
        self._ids = {
            lesson: {
                name
                for master in course.folder("source", lesson).glob("*.ipynb")
                for name in _grade_ids(master.read_bytes()) or ()
            }
            for lesson in course.lessons()
        }

    def of(self, path: PurePosixPath, content: bytes) -> str | None:
        """The notebook's lesson, or `ANOTHER_COURSE`. None if nothing tells."""
        fitting = list(self._ids)
        if ids := _grade_ids(content):
            shared = {lesson: len(ids & known) for lesson, known in self._ids.items()}
            if not (most := max(shared.values())):
                return ANOTHER_COURSE
            fitting = [lesson for lesson, count in shared.items() if count == most]
        if named := [lesson for lesson in fitting if lesson in path.name]:
            return max(named, key=len)
        if not ids:
            return None
        return self.wanted if self.wanted in fitting else fitting[0]

    def may_hold_work(self, path: PurePosixPath, content: bytes) -> bool:
        """Whether a file is the wanted lesson's notebook, or a notebook of no other lesson."""
        if not is_notebook(path):
            return False
        lesson = self.of(path, content)
        return lesson == self.wanted or (not lesson and _grade_ids(content) is not None)

    def mistaken_for(self, files: Files) -> str | None:
        """The other lesson that the files are for, if every notebook is plainly another's."""
        found = {self.of(path, content) for path, content in files.items() if is_notebook(path)}
        return None if found & {self.wanted, None} else min(filter(None, found), default=None)


def _grade_ids(content: bytes) -> set[str] | None:
    """None if this is no notebook."""
    try:
        marks = [c.get("metadata", {}).get("nbgrader", {}) for c in json.loads(content)["cells"]]
        return {mark["grade_id"] for mark in marks if mark.get("grade_id")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
