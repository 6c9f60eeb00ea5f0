"""Writing automatic scores to the gradebook. Every step may be repeated."""

import contextlib
import warnings
from collections.abc import Iterator
from datetime import datetime

import filelock
from nbformat import NotebookNode
from nbgrader.api import Gradebook, MissingEntry
from nbgrader.utils import compute_checksum, determine_grade, is_grade, is_solution, rmtree

from ddpgrade.classroom.autograde.reference import exercise_of, grade_id, is_test
from ddpgrade.classroom.autograde.submission import digest, handed_in
from ddpgrade.classroom.course import Course, CourseError, NotGraded
from ddpgrade.classroom.gradebook import manual_grades
from ddpgrade.classroom.gradebook.grading_record import failure_file, record_in, write_failure
from ddpgrade.classroom.gradebook.read_grades import Result
from ddpgrade.classroom.lms.doubts import ungraded_file
from ddpgrade.classroom.term.times import for_gradebook


@contextlib.contextmanager
def sole_grader(course: Course) -> Iterator[None]:
    """Grade inside this block. It turns a second grader away, whether ours or nbgrader's."""
    folder = course.folder("autograded")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise CourseError(
            "Another `ddpgrade grade` or `nbgrader autograde` is running in this course."
        ) from None
    with lock:
        with course.gradebook() as book:
            manual_grades.adopt_earlier_grades(course, book)
        yield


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
        book.update_or_create_submission(lesson, student, timestamp=time and for_gradebook(time))


def enter_scores(
    course: Course, book: Gradebook, lesson: str, student: str, name: str, notebook: NotebookNode
) -> None:
    """Copy a graded notebook's scores to the gradebook. Manual grades follow their answers."""
    record = record_in(notebook)
    assert record is not None
    stored = book.find_submission_notebook(name, lesson, student)
    emptied = manual_grades.follow_answers(book, stored, notebook)
    cells = {grade_id(cell): cell for cell in notebook.cells}
    for grade in stored.grades:
        if is_grade(cell := cells[grade.name]):
            score = record.verdicts[grade.name].score if is_test(cell) else determine_grade(cell)[0]
            if score != grade.auto_score:
                grade.auto_score = score
                # As in nbgrader, a manual grade stands, and is flagged for another look.
                grade.needs_manual_grade = score is None or grade.manual_score is not None
        if exercise_of(grade.name) in emptied:
            grade.needs_manual_grade, stored.flagged = grade.auto_score is None, True
    # Formgrader shows an automatic comment in the empty box, and feedback never does.
    aside = {work.exercise: f"({work})" for work in manual_grades.set_aside(book, stored)}
    for comment in stored.comments:
        cell = cells[comment.name]
        untouched = is_solution(cell) and compute_checksum(cell) == cell.metadata.nbgrader.checksum
        comment.auto_comment = aside.get(comment.name, "No response." if untouched else None)
    book.db.commit()
    for note in (failure_file, ungraded_file):
        note(course, lesson, student).unlink(missing_ok=True)


def enter_late_penalty(book: Gradebook, result: Result) -> None:
    """Copy the penalty to the gradebook, for programs that use nbgrader's API. We never read it."""
    left = result.penalty
    for notebook in book.find_submission(result.lesson, result.student).notebooks:
        share = min(left, notebook.score)
        notebook.late_submission_penalty, left = share or None, left - share
    book.db.commit()


def withdraw(course: Course, lesson: str, student: str, *steps: str) -> None:
    """Delete the student's folders of these steps, which are out of date."""
    for step in steps:
        if (earlier := course.folder(step, lesson, student)).exists():
            rmtree(str(earlier))


def enter_failure(course: Course, lesson: str, student: str, reason: str) -> None:
    """Clear the submission's automatic scores, and store why it could not be graded."""
    withdraw(course, lesson, student, "autograded", "feedback")
    with course.gradebook() as book, contextlib.suppress(MissingEntry):
        for notebook in book.find_submission(lesson, student).notebooks:
            notebook.late_submission_penalty = None
            for grade in notebook.grades:
                grade.auto_score, grade.needs_manual_grade = None, True
        book.db.commit()
    write_failure(course, lesson, student, digest(handed_in(course, lesson, student)), reason)
