"""Makes the totals in Formgrader's lists follow `Result`, with the late penalty taken off.

Formgrader adds up the gradebook's cells and has no setting for this, so the public methods of
`NbGraderAPI` that fill its lists are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

from nbgrader.apps import NbGraderAPI

from ddpgrade.classroom.course import Course, CourseError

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
                for row in found if isinstance(found, list) else filter(None, [found]):
                    correct(row, book, functools.partial(_excess, course, book))
        except CourseError as error:
            api.log.error("Scores are shown without late penalties. %s", error)
        return found

    return wrapper


def _excess(course: Course, book: Any, submission: Any) -> float:
    """How far the gradebook's sum for a submission is above its score, in the lesson's points."""
    from ddpgrade.classroom.gradebook.read_grades import Scorer

    if submission.name not in course.lessons():
        return 0.0
    result = Scorer(course, book, submission.name).result(submission.student_id)
    return submission.score - (result.points - result.penalty) if result.status == "graded" else 0


def _submission(row: Row, book: Any, excess: Callable[[Any], float]) -> None:
    if row["id"]:
        row["score"] -= excess(book.find_submission(row["name"], row["student"]))


def _notebook(row: Row, book: Any, excess: Callable[[Any], float]) -> None:
    if row["id"] and row["score"]:
        submission = book.find_submission_notebook_by_id(row["id"]).assignment
        row["score"] -= excess(submission) * row["score"] / (submission.score or 1)


def _student(row: Row, book: Any, excess: Callable[[Any], float]) -> None:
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
