"""What each cell of a graded notebook earns, by today's points and manual grades."""

from dataclasses import dataclass
from typing import Any

from nbgrader.api import Grade, SubmittedNotebook

from ddpgrade.classroom.autograde.reference import tests_digest
from ddpgrade.classroom.autograde.scoring import Verdict
from ddpgrade.classroom.course import Course, NotGraded
from ddpgrade.classroom.gradebook.grading_record import GradingRecord, read_json, record_in
from ddpgrade.classroom.release.points import points_in_force


@dataclass(frozen=True)
class CellScore:
    """One test, or one answer that is graded by hand."""

    name: str
    earned: float | None  # from 0 to `max_score`, or None while it waits for a manual grade
    extra_credit: float
    max_score: float
    by_hand: bool
    verdict: Verdict | None

    @property
    def score(self) -> float:
        return max(0.0, (self.earned or 0) + self.extra_credit)

    @property
    def passed(self) -> bool:
        if self.max_score:
            return self.earned == self.max_score
        return self.verdict is None or self.verdict.kind == "passed"


@dataclass(frozen=True)
class ScoredNotebook:
    """A notebook in autograded/ that belongs to the present submission and tests."""

    name: str
    content: dict[str, Any]  # its JSON
    record: GradingRecord
    cells: list[CellScore]  # in the notebook's order


def scored_notebook(course: Course, stored: SubmittedNotebook, files: str | None) -> ScoredNotebook:
    """Raises `NotGraded` if the notebook is out of date.

    `files` is the submission's digest, or None if it is archived. Archived work can't be run
    again, so there a test keeps its share of the points when they change.
    """
    lesson = stored.assignment.name
    content = read_json(
        course.folder("autograded", lesson, stored.student.id) / f"{stored.name}.ipynb"
    )
    record = record_in(content)
    if record is None:
        raise NotGraded("grading did not finish")
    if files not in (None, record.submission):
        raise NotGraded("the submission has changed since it was graded")

    settings = (cell["metadata"].get("nbgrader", {}) for cell in content["cells"])
    then = {each["grade_id"]: each["points"] for each in settings if "points" in each}
    in_book = [*stored.notebook.grade_cells, *stored.notebook.task_cells]
    changed = points_in_force(course, lesson, stored.name)
    now = {cell.name: changed.get(cell.name, cell.max_score) for cell in in_book}
    same_tests = record.tests == tests_digest(stored.notebook, then)
    if not same_tests or (files and any(then[name] != now[name] for name in record.verdicts)):
        advice = "" if files else ": put the submission back in submitted/, and grade again"
        raise NotGraded(f"the tests have changed since it was graded{advice}")

    grades = {grade.name: grade for grade in stored.grades}
    cells = [
        _cell_score(grades[name], record.verdicts.get(name), then.get(name, 0), now[name])
        for name in dict.fromkeys([*then, *grades])
        if name in grades
    ]
    return ScoredNotebook(stored.name, content, record, cells)


def _cell_score(grade: Grade, verdict: Verdict | None, then: float, now: float) -> CellScore:
    """`then` and `now` are the cell's points when it was run, and today."""
    earned, by_hand = grade.auto_score, grade.manual_score is not None
    if by_hand:
        earned = grade.manual_score
    elif verdict and then != now:
        earned = now if verdict.kind == "passed" else then and now * verdict.score / then
    if earned is not None:
        earned = min(max(earned, 0.0), now)
    return CellScore(grade.name, earned, grade.extra_credit or 0.0, now, by_hand, verdict)
