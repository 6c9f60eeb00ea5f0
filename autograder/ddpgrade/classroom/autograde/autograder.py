"""Grade one student's files into executed notebooks. Nothing here writes to the course."""

import hashlib
import importlib.metadata
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbgrader.preprocessors import Execute

from ddpgrade.checking import CHECKS_FILE
from ddpgrade.classroom.autograde.execute import RunSettings, execute
from ddpgrade.classroom.autograde.find_notebook import choose, unpack
from ddpgrade.classroom.autograde.judge.client import Judges
from ddpgrade.classroom.autograde.reference import ReferenceNotebook, load_references
from ddpgrade.classroom.autograde.sandbox import PACKAGES, Sandbox
from ddpgrade.classroom.autograde.submission import digest, files_in, handed_in, printable
from ddpgrade.classroom.course import Course, NotGraded, unusable_id
from ddpgrade.classroom.gradebook.grading_record import KEY, GradingRecord, read_json, record_in
from ddpgrade.classroom.release.points import show_points

# Ends the digest of a grading that left out no cell, which also holds for one that may.
_EVERY_CELL = "+every-cell"


class UnusableFiles(NotGraded):
    """What was handed in holds no notebook to run, so only other files can earn a score."""


@dataclass(frozen=True)
class Autograder:
    """All that is needed to grade one lesson's submissions. Threads may share it."""

    course: Course
    lesson: str
    references: list[ReferenceNotebook]
    settings: RunSettings
    supplied: dict[Path, Path]  # the master's files, which replace the student's
    environment: str  # a digest, see `_environment`

    @classmethod
    def of(cls, course: Course, lesson: str, *, every_cell: bool) -> "Autograder":
        settings = run_settings(course, lesson, every_cell=every_cell)
        with course.gradebook() as book:
            notebooks = load_references(course, book, lesson)
        for each in notebooks:
            show_points(each.notebook)
        listed = course.config.Autograde.get("exclude_overwriting", {}).get(lesson, [])
        editable = set(listed) - {CHECKS_FILE}  # a student's copy must never decide a grade
        supplied = {
            name: path
            for name, path in files_in(course, course.folder("source", lesson)).items()
            if name.suffix != ".ipynb" and str(name) not in editable
        }
        environment = _environment(notebooks, supplied, settings)
        return cls(course, lesson, notebooks, settings, supplied, environment)

    def unchanged(self, student: str) -> dict[str, NotebookNode] | None:
        """The last grading's notebooks, if nothing that they depend on has changed."""
        submission = digest(handed_in(self.course, self.lesson, student))
        folder, notebooks = self.course.folder("autograded", self.lesson, student), {}
        for reference in self.references:
            stored = read_json(folder / f"{reference.name}.ipynb")
            record = record_in(stored)
            if not record or (record.submission, record.tests) != (submission, reference.digest):
                return None
            if record.setting not in (self.environment, self.environment + _EVERY_CELL):
                return None
            notebooks[reference.name] = nbformat.v4.to_notebook_json(stored)
        return notebooks

    def run(self, student: str, reference: ReferenceNotebook) -> NotebookNode:
        """The executed notebook, with its record. Raises `NotGraded`."""
        if problem := unusable_id(student):
            raise NotGraded(f"the id {problem}: rename the student's folder")
        files = handed_in(self.course, self.lesson, student)
        taken = [f"{other.name}.ipynb" for other in self.references if other is not reference]
        with tempfile.TemporaryDirectory(prefix="ddpgrade-") as folder:
            limit, ignore = self.settings.sandbox.disk_mb, self.course.layout.ignore
            try:
                unpacked = unpack(files, Path(folder), limit, ignore)
                submission = digest(files)
                chosen, recovered = choose(unpacked, reference, taken)
            except NotGraded as reason:
                raise UnusableFiles(str(reason)) from None
            beside = unpacked.beside(chosen) | self.supplied
            verdicts, notes = execute(recovered.code_cells, beside, self.settings)
        notes = [printable(note) for note in recovered.notes + notes]
        record = GradingRecord(submission, reference.digest, self.environment, notes, verdicts)
        recovered.notebook.metadata[KEY] = record.stored()
        return recovered.notebook


def run_settings(course: Course, lesson: str, *, every_cell: bool) -> RunSettings:
    sandbox = Sandbox(config=course.config)
    sandbox.require()
    if sandbox.uses_separate_user:
        # Made later, they would be open to the submissions that are running then.
        for step in ("autograded", "feedback"):
            course.folder(step).mkdir(mode=0o700, parents=True, exist_ok=True)
    seconds = Execute(config=course.config).timeout
    limit = seconds if seconds and seconds > 0 else None
    judges = Judges(course.folder("source", lesson), sandbox)
    return RunSettings(sandbox, limit, _private(course), judges, every_cell)


def _private(course: Course) -> list[Path]:
    """The paths to hide, even where they lie in a folder that the kernel sees, like /usr."""
    steps = ("source", "submitted", "autograded", "feedback")
    exchange = course.config.Exchange.get("root", "/usr/local/share/nbgrader/exchange")
    database = course.layout.db_url.removeprefix("sqlite:///")
    others = [Path(exchange), Path(database)]
    return [course.root, *map(course.folder, steps), *others]


def _environment(
    notebooks: list[ReferenceNotebook], supplied: dict[Path, Path], settings: RunSettings
) -> str:
    """A digest of the checks' code, the lesson's code and files, the limits and PyTorch."""
    code = {
        path.relative_to(home.parent): path
        for home in PACKAGES
        for path in sorted(home.rglob("*.py"))
    }
    cells = [
        (cell.source, cell.metadata)
        for reference in notebooks
        for cell in reference.notebook.cells
        if cell.cell_type == "code" or cell.metadata
    ]
    limits = {name: getattr(settings.sandbox, name) for name in Sandbox.class_traits(config=True)}
    versions = [sys.version, importlib.metadata.version("torch")]
    parts = [digest(code), digest(supplied), cells, limits, settings.cell_seconds, versions]
    total = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    return total + _EVERY_CELL * settings.every_cell
