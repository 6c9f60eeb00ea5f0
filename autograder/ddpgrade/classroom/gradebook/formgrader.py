"""Makes the totals in Formgrader's lists follow `Result`, with the late penalty taken off.

Formgrader adds up the gradebook's cells and has no setting for this, so the public methods of
`NbGraderAPI` that fill its lists are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

from nbgrader.api import Grade, Gradebook, SubmittedAssignment, SubmittedNotebook
from nbgrader.apps import NbGraderAPI

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.term.due import deadline
from ddpgrade.classroom.term.times import in_utc

Row = dict[str, Any]


def show_penalties() -> None:
    """Called by nbgrader_config.py, which is read many times in one process."""
    for name, correct in _CORRECTIONS.items():
        method = getattr(NbGraderAPI, name)
        if not hasattr(method, "__wrapped__"):
            setattr(NbGraderAPI, name, _corrected(method, correct))


def _corrected(method: Callable[..., Any], correct: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(api: NbGraderAPI, *args: Any, **kwargs: Any) -> Any:
        # These methods call one another, and only the outermost may take the penalty off.
        if getattr(api, "in_ddpgrade", False):
            return method(api, *args, **kwargs)
        api.in_ddpgrade = True
        try:
            found = method(api, *args, **kwargs)
        finally:
            api.in_ddpgrade = False
        try:
            with (course := Course.configured(api.config)).gradebook() as book:
                excess = _Excess(course, book)
                for row in found if isinstance(found, list) else filter(None, [found]):
                    correct(row, book, excess)
        except CourseError as error:
            api.log.error("Scores are shown without late penalties. %s", error)
        return found

    return wrapper


class _Excess:
    """Tells how far the gradebook's sum for a submission is above its score, before scaling.

    One list can cover the whole term, so only the submissions that may differ are scored.
    """

    def __init__(self, course: Course, book: Gradebook) -> None:
        from ddpgrade.classroom.gradebook.read_grades import Scorer

        self.scorers = {lesson: Scorer(course, book, lesson) for lesson in course.lessons()}
        self.dates = {lesson: deadline(course, book, lesson) for lesson in self.scorers}
        too_high = SubmittedNotebook.grades.any(Grade.score > Grade.max_score)
        found = book.db.query(SubmittedNotebook.assignment_id).filter(too_high)
        self.above_maximum = {id for (id,) in found}

    def __call__(self, submission: SubmittedAssignment) -> float:
        due, came = self.dates.get(submission.name), submission.timestamp
        differs = (due and came and in_utc(came) > due) or submission.id in self.above_maximum
        if not differs or submission.name not in self.scorers:
            return 0.0
        result = self.scorers[submission.name].result(submission.student_id)
        return 0.0 if result.score is None else submission.score - result.points + result.penalty


def _submission(row: Row, book: Gradebook, excess: _Excess) -> None:
    if row["id"]:
        row["score"] -= excess(book.find_submission(row["name"], row["student"]))


def _notebook(row: Row, book: Gradebook, excess: _Excess) -> None:
    if row["id"] and row["score"]:
        submission = book.find_submission_notebook_by_id(row["id"]).assignment
        row["score"] -= excess(submission) * row["score"] / (submission.score or 1)


def _student(row: Row, book: Gradebook, excess: _Excess) -> None:
    if row["score"]:
        row["score"] -= sum(map(excess, book.student_submissions(row["id"])))


_CORRECTIONS = {
    "get_submission": _submission,
    "get_submissions": _submission,
    "get_student_submissions": _submission,
    "get_notebook_submissions": _notebook,
    "get_student_notebook_submissions": _notebook,
    "get_student": _student,
    "get_students": _student,
}
