"""Proving a lesson's checks on its master, on its starters and on its listed answers."""

import contextlib
import copy
import io
import shutil
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbgrader.preprocessors import ClearSolutions
from nbgrader.utils import is_grade

from ddpgrade import CheckFailed, check
from ddpgrade.classroom.autograde.scoring import Verdict
from ddpgrade.classroom.autograde.submission import printable
from ddpgrade.classroom.autograde.validate import run_tests
from ddpgrade.classroom.course import Course, CourseError, NotGraded
from ddpgrade.classroom.release.generate import student_files
from ddpgrade.kit.answers import ListedAnswer, listed_in
from ddpgrade.kit.files import BrokenFile

ANSWERS_FOLDER = "answers"  # beside source/, since a file beside a master would go to students


@dataclass(frozen=True)
class Proof:
    """One claim about a lesson: how many things it was tried on, and those that contradict it."""

    claim: str
    tried: int
    problems: list[str]

    def __str__(self) -> str:
        count = f"{self.tried - len(self.problems)} of {self.tried} {self.claim}"
        return "\n".join([count, *(textwrap.indent(problem, "  ") for problem in self.problems)])


def verify(course: Course, lesson: str) -> Iterator[Proof]:
    """Each proof as soon as it is made. Nothing in the course is changed."""
    student_files(course, lesson)  # refuses what a release would
    answers = _listed_answers(course, lesson)
    master = nbformat.read(course.master(lesson), 4)
    points = {c.metadata.nbgrader.grade_id: c.metadata.nbgrader.points for c in _tests(master)}
    if not points:
        raise CourseError(f"The master of {lesson} has no test cells.")

    verdicts = _graded(course, lesson, copy.deepcopy(master), "master")
    failed = [
        f"{name}: {verdict.headline}\n{textwrap.indent(verdict.details, '  ')}".rstrip()
        for name, verdict in verdicts.items()
        if verdict.kind != "passed"
    ]
    yield Proof("tests pass on the master.", len(verdicts), failed)

    starters, _ = ClearSolutions(config=course.config).preprocess(master, {})
    verdicts = _graded(course, lesson, starters, "starters")
    passed = [
        f"{name}: an untouched notebook earns {verdict.score:g} of its {points[name]:g} points."
        for name, verdict in verdicts.items()
        if verdict.kind == "passed" or verdict.score
    ]
    yield Proof("tests fail on the starters.", len(verdicts), passed)

    with _in_a_copy_of(course.folder("source", lesson)):
        misjudged = [problem for answer in answers if (problem := _misjudged(answer))]
    claim = f"answers in {ANSWERS_FOLDER}/{lesson}.py are judged rightly."
    yield Proof(claim, len(answers), misjudged)


def _tests(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and is_grade(cell)]


def _graded(course: Course, lesson: str, notebook: NotebookNode, name: str) -> dict[str, Verdict]:
    try:
        return run_tests(course, lesson, notebook, course.folder("source", lesson))
    except NotGraded as reason:
        cause = printable(str(reason))
        raise CourseError(f"The {name} of {lesson} can't be run: {cause}") from None


def _listed_answers(course: Course, lesson: str) -> list[ListedAnswer]:
    file = course.root / ANSWERS_FOLDER / f"{lesson}.py"
    try:
        return listed_in(file) if file.is_file() else []
    except BrokenFile as error:
        raise CourseError(str(error)) from error


@contextlib.contextmanager
def _in_a_copy_of(folder: Path) -> Iterator[None]:
    """A check finds the lesson's files in the working folder, and must leave none in source/."""
    with (
        tempfile.TemporaryDirectory(prefix="ddpgrade-") as scratch,
        contextlib.chdir(shutil.copytree(folder, Path(scratch, folder.name))),
    ):
        yield


def _misjudged(answer: ListedAnswer) -> str | None:
    name = f"{getattr(answer.code, '__name__', answer.code)}, an answer to {answer.exercise},"
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            check(answer.exercise, answer.code)
    except CheckFailed as failure:
        verdict = textwrap.indent(str(failure), "  ")
        if answer.verdict is None:
            return f"{name} is listed as right, and fails:\n{verdict}"
        if answer.verdict not in str(failure):
            return f"{name} fails, but not with the words {answer.verdict!r}:\n{verdict}"
    except Exception as error:
        return f"{name} can't be judged: {type(error).__name__}: {error}"
    else:
        if answer.verdict is not None:
            return f"{name} is listed as wrong, and passes."
    return None
