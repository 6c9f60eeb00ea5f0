"""Reading each student's result from the gradebook and the folders. No stale score is given."""

from dataclasses import dataclass, replace
from typing import Literal

import nbformat
from nbgrader.api import Gradebook, MissingEntry, SubmittedNotebook
from nbgrader.utils import is_grade, is_task

from ddpgrade.classroom.autograde.reference import exercise_of, tests_digest
from ddpgrade.classroom.autograde.scoring import Kind
from ddpgrade.classroom.autograde.submission import digest, handed_in, printable
from ddpgrade.classroom.course import Course, CourseError, NotGraded, unusable_id
from ddpgrade.classroom.gradebook.grading_record import (
    GradingRecord,
    read_failure,
    read_json,
    record_in,
)


@dataclass(frozen=True)
class ExerciseResult:
    """An exercise or a question, with its visible and hidden tests added up."""

    id: str
    score: float
    max_score: float
    diagnosis: str = ""  # the headline of its first failed test
    kind: Kind = "passed"  # of that test's verdict


@dataclass(frozen=True)
class Result:
    """One student's status and score in one lesson."""

    student: str
    lesson: str
    status: Literal["graded", "missing", "not graded"]
    score: float | None
    max_score: float
    reason: str = ""  # why it is not graded
    notes: tuple[str, ...] = ()  # what was recovered
    exercises: tuple[ExerciseResult, ...] = ()  # in the notebook's order; empty unless graded


def submitters(course: Course, lesson: str) -> list[str]:
    students = sorted(path.name for path in course.folder("submitted").glob("[!.]*"))
    return [name for name in students if course.folder("submitted", lesson, name).is_dir()]


def select_results(course: Course, lessons: list[str], *, skip_unsubmitted: bool) -> list[Result]:
    """The results of the lessons named, by student and lesson. Raises if there are none.

    With no lesson named it takes all, or with `skip_unsubmitted` those that someone has submitted.
    """
    if lessons:
        names = sorted(set(course.select(lessons)))
        results = [result for name in names for result in lesson_results(course, name)]
    else:
        results = class_results(course)
    if not results:
        raise CourseError(
            "There are no students yet, or no lesson is released. "
            "Run `ddpgrade roster FILE` and `ddpgrade release`, or grade a lesson."
        )
    if skip_unsubmitted and not lessons:
        submitted = {result.lesson for result in results if result.status != "missing"}
        if not submitted:
            raise CourseError("Nobody has submitted anything yet. Run `ddpgrade collect LESSON`.")
        results = [result for result in results if result.lesson in submitted]
    return sorted(results, key=lambda result: (result.student, result.lesson))


def class_results(course: Course) -> list[Result]:
    """Every known student, in every lesson that was released or that someone submitted."""
    submitted = {lesson: submitters(course, lesson) for lesson in course.lessons()}
    with course.gradebook() as book:
        students = {student.id for student in book.students}.union(*submitted.values())
        lessons = {assignment.name for assignment in book.assignments}
        lessons |= {lesson for lesson, names in submitted.items() if names}
        return [
            result(course, book, lesson, student)
            for student in sorted(students)
            for lesson in sorted(lessons)
        ]


def lesson_results(course: Course, lesson: str) -> list[Result]:
    """Every known student, in one lesson."""
    with course.gradebook() as book:
        students = {student.id for student in book.students}.union(submitters(course, lesson))
        return [result(course, book, lesson, student) for student in sorted(students)]


def result(course: Course, book: Gradebook, lesson: str, student: str) -> Result:
    max_score = _max_score(course, book, lesson)
    if problem := unusable_id(student):
        reason = f"the id {problem}: rename the student's folder"
        return Result(printable(student), lesson, "not graded", None, max_score, reason)
    submitted = course.folder("submitted", lesson, student).is_dir()
    # Submissions may be archived once they are graded.
    files = digest(handed_in(course, lesson, student)) if submitted else None
    failure = read_failure(course, lesson, student, files)
    try:
        submission = book.find_submission(lesson, student)
    except MissingEntry:
        if submitted or failure:
            reason = failure or "grading has not run"
            return Result(student, lesson, "not graded", None, max_score, reason)
        return Result(student, lesson, "missing", 0.0, max_score)

    notes: list[str] = []
    exercises: list[ExerciseResult] = []
    for notebook in sorted(submission.notebooks, key=lambda notebook: notebook.name):
        try:
            record, order = _current(course, notebook, files)
        except NotGraded as doubt:
            return Result(student, lesson, "not graded", None, max_score, failure or str(doubt))
        notes += record.notes
        exercises += _exercises(notebook, record, order)
    if penalty := submission.late_submission_penalty:
        notes.append(f"late, with a penalty of {penalty:g}")
    score = max(0.0, submission.score - penalty)
    return Result(student, lesson, "graded", score, max_score, "", tuple(notes), tuple(exercises))


def _max_score(course: Course, book: Gradebook, lesson: str) -> float:
    try:
        return book.find_assignment(lesson).max_score
    except MissingEntry:
        masters = course.folder("source", lesson).glob("*.ipynb")
        cells = [cell for master in masters for cell in nbformat.read(master, 4).cells]
        return sum(c.metadata.nbgrader.points for c in cells if is_grade(c) or is_task(c))


def _current(
    course: Course, notebook: SubmittedNotebook, files: str | None
) -> tuple[GradingRecord, list[str]]:
    """A notebook's grading record and its cells' ids. Raises `NotGraded` if it is out of date."""
    folder = course.folder("autograded", notebook.assignment.name, notebook.student.id)
    graded = read_json(folder / f"{notebook.name}.ipynb")
    record = record_in(graded)
    if record is None:
        raise NotGraded("grading did not finish")
    if files not in (None, record.submission):
        raise NotGraded("the submission has changed since it was graded")
    if files and record.tests != tests_digest(notebook.notebook):
        raise NotGraded("the tests have changed since it was graded")
    waiting = [g.name for g in notebook.grades if g.manual_score is None and g.auto_score is None]
    if waiting:
        raise NotGraded(f"these cells need a manual grade: {', '.join(sorted(waiting))}")
    return record, [
        cell["metadata"].get("nbgrader", {}).get("grade_id") for cell in graded["cells"]
    ]


def _exercises(
    notebook: SubmittedNotebook, record: GradingRecord, order: list[str]
) -> list[ExerciseResult]:
    grades = {grade.name: grade for grade in notebook.grades}
    found: dict[str, ExerciseResult] = {}
    for cell in dict.fromkeys([*order, *grades]):
        if grade := grades.get(cell):
            name, verdict = exercise_of(cell), record.verdicts.get(cell)
            total = found.get(name, ExerciseResult(name, 0, 0))
            if verdict and grade.score < grade.max_score and total.kind == "passed":
                total = replace(total, diagnosis=verdict.headline, kind=verdict.kind)
            score, most = total.score + grade.score, total.max_score + grade.max_score
            found[name] = replace(total, score=score, max_score=most)
    return list(found.values())
