"""Writing scores to the gradebook. Every step may be repeated, and none touches a manual grade."""

import contextlib
import logging
import warnings
from datetime import datetime

from nbformat import NotebookNode
from nbgrader.api import Gradebook, MissingEntry
from nbgrader.preprocessors import AssignLatePenalties
from nbgrader.utils import compute_checksum, determine_grade, is_grade, is_solution, rmtree

from ddpgrade.classroom.autograde.reference import grade_id, is_test
from ddpgrade.classroom.autograde.submission import digest, handed_in
from ddpgrade.classroom.course import Course, NotGraded
from ddpgrade.classroom.gradebook.grading_record import failure_file, record_in, write_failure


def enter_submission(
    course: Course, book: Gradebook, lesson: str, student: str, time: datetime | None
) -> None:
    """Add the student and their submission to the gradebook, or update its timestamp."""
    try:
        book.find_student(student)
    except MissingEntry:
        if not course.config.Autograde.get("create_student", True):
            raise NotGraded("the student is not in the gradebook") from None
        book.add_student(student)
    with warnings.catch_warnings():
        # SQLAlchemy says this of nbgrader's own code for each new submission, harmlessly.
        warnings.filterwarnings("ignore", r"Object of type <\w+> not in session")
        book.update_or_create_submission(lesson, student, **({"timestamp": time} if time else {}))


def enter_scores(
    course: Course, book: Gradebook, lesson: str, student: str, name: str, notebook: NotebookNode
) -> None:
    """Copy the scores from a graded notebook's record to the gradebook."""
    record = record_in(notebook)
    assert record is not None
    stored = book.find_submission_notebook(name, lesson, student)
    cells = {grade_id(cell): cell for cell in notebook.cells}
    for grade in stored.grades:
        if is_grade(cell := cells[grade.name]):
            score = record.verdicts[grade.name].score if is_test(cell) else determine_grade(cell)[0]
            if score != grade.auto_score:
                grade.auto_score = score
                # As in nbgrader, a manual grade stands, and is flagged for another look.
                grade.needs_manual_grade = score is None or grade.manual_score is not None
    for comment in stored.comments:
        cell = cells[comment.name]
        untouched = is_solution(cell) and compute_checksum(cell) == cell.metadata.nbgrader.checksum
        comment.auto_comment = "No response." if untouched else None
    book.db.commit()
    failure_file(course, lesson, student).unlink(missing_ok=True)


def enter_late_penalty(course: Course, lesson: str, student: str, name: str) -> None:
    ids = {"assignment": lesson, "student": student, "notebook": name}
    quiet = logging.Logger("nbgrader", logging.ERROR)
    AssignLatePenalties(config=course.config, log=quiet).preprocess(
        NotebookNode(cells=[]), {"nbgrader": ids | {"db_url": course.layout.db_url}}
    )


def withdraw(course: Course, lesson: str, student: str) -> None:
    """Delete the student's autograded/ and feedback/ folders, which are out of date."""
    for step in ("autograded", "feedback"):
        if (earlier := course.folder(step, lesson, student)).exists():
            rmtree(str(earlier))


def enter_failure(course: Course, lesson: str, student: str, reason: str) -> None:
    """Clear the submission's automatic scores, and store why it could not be graded."""
    withdraw(course, lesson, student)
    with course.gradebook() as book, contextlib.suppress(MissingEntry):
        for notebook in book.find_submission(lesson, student).notebooks:
            notebook.late_submission_penalty = None
            for grade in notebook.grades:
                grade.auto_score, grade.needs_manual_grade = None, True
        book.db.commit()
    write_failure(course, lesson, student, digest(handed_in(course, lesson, student)), reason)
