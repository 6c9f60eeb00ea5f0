"""An nbgrader course on disk: its settings, its lessons and where their files go."""

import copy
import os
import sys
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from jupyter_core.paths import jupyter_config_path
from nbgrader.api import Gradebook
from nbgrader.coursedir import CourseDirectory
from traitlets.config import Config, PyFileConfigLoader

if TYPE_CHECKING:
    from ddpgrade.classroom.term.settings import Term

CONFIG_FILE = "nbgrader_config.py"
TERM_FILE = "term.toml"
_WILDCARDS = frozenset("*?[")
_NOT_IN_FILE_NAMES = '/\\:"<>|' if os.name == "nt" else "/"
_MAX_FILE_NAME_BYTES = 255


class CourseError(Exception):
    """An error that the instructor can fix. Commands print it without a traceback."""


class NotGraded(Exception):
    """One submission can't be given a score. The text is the reason."""


def unusable_id(student_id: str) -> str | None:
    """Why this can't be a student's id, as the rest of a sentence about it, or None if it can.

    An id names the student's folders, which nbgrader finds with glob patterns.
    """
    for character in student_id:
        if not character.isprintable():
            return "isn't printable UTF-8"
        if character in _WILDCARDS:
            return f"has {character!r}, and nbgrader reads * ? and [ as wildcards"
        if character in _NOT_IN_FILE_NAMES:
            return f"has {character!r}, which can't be in a folder's name"
    if student_id in ("", ".", ".."):
        return "can't be a folder's name"
    if len(student_id.encode()) > _MAX_FILE_NAME_BYTES:
        return "is too long for a folder's name"
    return None


def allow_imports_from(root: Path) -> None:
    """Let the settings name a module in the course's folder, such as a late rule."""
    if str(root) not in sys.path:
        sys.path.append(str(root))


@dataclass(frozen=True)
class Course:
    """A folder with an nbgrader_config.py, and the settings that apply to it."""

    root: Path
    config: Config

    @classmethod
    def open(cls, root: Path) -> "Course":
        root = root.resolve()
        if not (root / CONFIG_FILE).is_file():
            above = [folder for folder in root.parents if (folder / CONFIG_FILE).is_file()]
            where = above[0] if above else "the top folder of your clone"
            raise CourseError(f"{root} is not a course: it has no {CONFIG_FILE}. Go to {where}.")
        if _WILDCARDS & set(str(root)):
            raise CourseError(f"nbgrader reads * ? and [ in a path as wildcards. Move {root}.")

        allow_imports_from(root)

        # Read the files that `nbgrader` reads, so that both use one gradebook.
        config = Config()
        for folder in [*reversed(jupyter_config_path()), str(root)]:
            file = Path(folder, CONFIG_FILE)
            if file.is_file():
                try:
                    config.merge(PyFileConfigLoader(file.name, path=folder).load_config())
                except Exception as error:
                    raise CourseError(f"{file} fails: {type(error).__name__}: {error}") from error
        config.CourseDirectory.root = str(root)
        return cls(root, config)

    @classmethod
    def configured(cls, config: Config) -> "Course":
        """The course that one of nbgrader's programs is working on, given its settings."""
        return cls(Path(CourseDirectory(config=config).root), config)

    @cached_property
    def layout(self) -> CourseDirectory:
        """nbgrader's folder names and gradebook address. It is shared, so don't change it."""
        return self.directory()

    @property
    def term(self) -> "Term":
        """The settings in term.toml as it is now, or the defaults if there is no such file."""
        from ddpgrade.classroom.term.settings_file import BadSettings, read_term

        try:
            return read_term(self.root / TERM_FILE, self.all_lessons())
        except BadSettings as error:
            raise CourseError(f"{TERM_FILE}: {error}") from error

    @property
    def stamp_zone(self) -> tzinfo:
        """The zone to read a timestamp.txt with: the exchange's, or else the term's, or UTC."""
        from ddpgrade.classroom.term.times import BadTime, parse_zone

        name = self.config.ExchangeSubmit.get("timezone", self.config.Exchange.get("timezone"))
        try:
            zone = parse_zone(name or "UTC")
        except BadTime as error:
            raise CourseError(f"c.Exchange.timezone is {name!r}, which {error}") from None
        return (self.term.zone or UTC) if zone is UTC else zone

    def directory(self, **settings: str) -> CourseDirectory:
        """A fresh `CourseDirectory`, since nbgrader's converters change the one they are given."""
        return CourseDirectory(config=copy.deepcopy(self.config), **settings)

    def gradebook(self) -> Gradebook:
        return Gradebook(self.layout.db_url, self.layout.course_id)

    def folder(self, step: str, lesson: str = ".", student: str = ".") -> Path:
        """A folder of nbgrader's `step`: source, release, submitted, autograded or feedback."""
        name = getattr(self.layout, f"{step}_directory")
        return Path(self.layout.format_path(name, student, lesson))

    def master(self, lesson: str) -> Path:
        return self.folder("source", lesson) / f"{lesson}.ipynb"

    def lessons(self) -> list[str]:
        """The lessons that are taught this term."""
        return list(filter(self.term.taught, self.all_lessons()))

    def all_lessons(self) -> list[str]:
        """The lessons that have a master, taught or not."""
        source = self.folder("source")
        return sorted({notebook.parent.name for notebook in source.glob("[!.]*/*.ipynb")})

    def require(self, lesson: str) -> str:
        """The name of a lesson that must exist, given as `NAME` or as `source/NAME/`."""
        name, known = Path(lesson).name, self.lessons()
        if name not in known and name in self.all_lessons():
            raise CourseError(f"{name} isn't taught this term. Add it to `taught` in {TERM_FILE}.")
        if name not in known:
            raise CourseError(
                f"There is no lesson {lesson!r} in {self.folder('source')}. "
                f"The lessons are: {', '.join(known) or 'none yet'}."
            )
        return name

    def select(self, lessons: list[str]) -> list[str]:
        """The lessons named, or all of them if none is."""
        if not self.lessons():
            raise CourseError(f"There is no LESSON/LESSON.ipynb in {self.folder('source')}.")
        return [self.require(name) for name in lessons] or self.lessons()
