"""Grade one student's files into executed notebooks. Nothing here writes to the course."""

import hashlib
import importlib.metadata
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbgrader.preprocessors import Execute

from ddpgrade.checking import CHECKS_FILE
from ddpgrade.classroom.autograde.execute import RunSettings, execute
from ddpgrade.classroom.autograde.recover import RecoveredNotebook, recover
from ddpgrade.classroom.autograde.reference import ReferenceNotebook, load_references
from ddpgrade.classroom.autograde.sandbox import MB, PACKAGES, Sandbox
from ddpgrade.classroom.autograde.submission import (
    DamagedNotebook,
    digest,
    files_in,
    handed_in,
    printable,
    read_cells,
)
from ddpgrade.classroom.course import Course, NotGraded, unusable_id
from ddpgrade.classroom.gradebook.grading_record import KEY, GradingRecord, read_json, record_in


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
        settings = run_settings(course, every_cell=every_cell)
        with course.gradebook() as book:
            notebooks = load_references(course, book, lesson)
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
            now = (submission, reference.digest, self.environment)
            if not record or (record.submission, record.tests, record.setting) != now:
                return None
            notebooks[reference.name] = nbformat.v4.to_notebook_json(stored)
        return notebooks

    def run(self, student: str, reference: ReferenceNotebook) -> NotebookNode:
        """The executed notebook, with its record. Raises `NotGraded`."""
        if problem := unusable_id(student):
            raise NotGraded(f"the id {problem}: rename the student's folder")
        files = handed_in(self.course, self.lesson, student)
        limit = self.settings.sandbox.disk_mb
        if sum(path.stat().st_size for path in files.values()) > limit * MB // 2:
            raise NotGraded(f"its files take more than half of {limit} MB (c.Sandbox.disk_mb)")
        submission = digest(files)
        chosen, recovered = self._choose(files, reference)
        beside = {
            name.relative_to(chosen.parent): path
            for name, path in files.items()
            if name.is_relative_to(chosen.parent) and not is_notebook(name)
        }
        verdicts, notes = execute(recovered.code_cells, beside | self.supplied, self.settings)
        notes = [printable(note) for note in recovered.notes + notes]
        record = GradingRecord(submission, reference.digest, self.environment, notes, verdicts)
        recovered.notebook.metadata[KEY] = record.stored()
        return recovered.notebook

    def _choose(
        self, files: dict[Path, Path], reference: ReferenceNotebook
    ) -> tuple[Path, RecoveredNotebook]:
        """The notebook of the right name, unless the work is plainly in another."""
        expected = Path(f"{reference.name}.ipynb")
        taken = {Path(f"{other.name}.ipynb") for other in self.references} - {expected}
        usable: dict[Path, RecoveredNotebook] = {}
        problems: dict[Path, str] = {}
        damaged = []
        for name in filter(is_notebook, files.keys() - taken):
            try:
                cells, kernel = read_cells(files[name])
            except NotGraded as problem:
                problems[name] = str(problem)
                if isinstance(problem, DamagedNotebook):
                    damaged.append(name)
                continue
            try:
                usable[name] = recover(reference, cells)
            except NotGraded as problem:
                problems[name] = f"{name}: {problem}"
                continue
            if kernel not in (None, reference.notebook.metadata.get("kernelspec", {}).get("name")):
                usable[name].notes.append(f"it asked for the kernel {kernel!r}, and ran in ours")
        if not usable:
            listing = ", ".join(map(str, list(files)[:10])) or "none"
            absent = f"there is no notebook among the files (links aren't followed): {listing}"
            raise NotGraded(problems[min(problems)] if problems else absent)

        worked = sorted(name for name in usable if usable[name].worked_on)
        if damaged and not worked:  # the work may well be in the file that can't be read
            raise NotGraded(problems[min(damaged)])
        candidates = worked or sorted(usable)
        chosen = expected if expected in candidates else candidates[0]
        rivals = [name for name in worked if usable[name].notebook != usable[chosen].notebook]
        notes, others = usable[chosen].notes, ", ".join(map(str, rivals))
        if rivals and chosen != expected:
            raise NotGraded(f"there are different answers in {chosen}, {others}: keep one")
        if rivals:
            notes.append(f"{expected} was graded, but there are other answers in {others}")
        if chosen != expected:
            notes.insert(0, f"{chosen} was graded in place of {expected}")
        return chosen, usable[chosen]


def run_settings(course: Course, *, every_cell: bool) -> RunSettings:
    sandbox = Sandbox(config=course.config)
    sandbox.require()
    seconds = Execute(config=course.config).timeout
    limit = seconds if seconds and seconds > 0 else None
    return RunSettings(sandbox, limit, _private(course), every_cell)


def is_notebook(name: Path) -> bool:
    return ".ipynb" in name.name.lower()  # a browser may save it as NAME.ipynb.json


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
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
