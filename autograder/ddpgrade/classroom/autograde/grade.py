"""Grade a lesson's submissions. Workers run notebooks; the caller's thread does all the writing."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import nbformat
from nbformat import NotebookNode
from nbgrader.api import Gradebook

from ddpgrade.classroom.autograde.autograder import Autograder, UnusableFiles
from ddpgrade.classroom.autograde.sandbox import MB, Sandbox
from ddpgrade.classroom.autograde.submission import printable, receipts, timestamp
from ddpgrade.classroom.course import Course, CourseError, NotGraded, unusable_id
from ddpgrade.classroom.feedback import write_feedback
from ddpgrade.classroom.gradebook import write_grades
from ddpgrade.classroom.gradebook.read_grades import Result, Scorer, submitters
from ddpgrade.classroom.release.generate import register
from ddplab.course.atomic import replace_file
from ddplab.launcher.capacity import capacity


@dataclass(frozen=True)
class Graded:
    """One student's saved result, and whether the last grading still held."""

    result: Result
    unchanged: bool
    unusable_files: bool = False  # they are why there is no score, and nothing was run


@dataclass(frozen=True)
class _Work:
    """What a worker hands back: a student's executed notebooks, or why there are none."""

    student: str
    notebooks: dict[str, NotebookNode]
    unchanged: bool = False
    failure: str = ""
    unusable_files: bool = False


def students_to_grade(course: Course, lesson: str, only: Sequence[str] = ()) -> list[str]:
    students = submitters(course, lesson)
    if not students:
        expected = course.folder("submitted", lesson, "STUDENT") / f"{lesson}.ipynb"
        raise CourseError(
            f"Nobody has submitted {lesson}. Run `ddpgrade collect {lesson}`, "
            f"or put each notebook at {expected}."
        )
    if unknown := sorted(set(only) - set(students)):
        raise CourseError(f"There is no {course.folder('submitted', lesson, unknown[0])}.")
    excluded = course.layout.student_id_exclude.split(",")
    return sorted(set(only)) or [student for student in students if student not in excluded]


def grade(
    course: Course,
    lesson: str,
    students: Sequence[str],
    *,
    jobs: int | None = None,
    force: bool = False,
    every_cell: bool = False,
) -> Generator[Graded, None, None]:
    """Yield each result once it is saved. A broken submission stops no other."""
    sandbox = Sandbox(config=course.config)
    sandbox.require()
    jobs = jobs or default_jobs(sandbox)
    with write_grades.sole_grader(course):
        # A fresh clone has no gradebook, and an older one may hold tests that were mended since.
        register(course, lesson)
        autograder = Autograder.of(course, lesson, every_cell=every_cell)
        queue = iter(students)
        with contextlib.closing(autograder.settings), ThreadPoolExecutor(jobs) as pool:
            running: set[Future[_Work]] = set()
            try:
                while True:
                    # Only one job waits, so that memory doesn't grow with the class.
                    for student in itertools.islice(queue, jobs + 1 - len(running)):
                        running.add(pool.submit(_work, autograder, student, force))
                    if not running:
                        break
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in done:
                        yield _save(course, lesson, future.result())
            finally:
                autograder.settings.stop.set()


def default_jobs(sandbox: Sandbox) -> int:
    cores, memory = capacity()
    return max(1, min(cores, memory // (sandbox.memory_mb * MB)))


def _work(autograder: Autograder, student: str, force: bool) -> _Work:
    try:
        if not force and (earlier := autograder.unchanged(student)):
            return _Work(student, earlier, unchanged=True)
        return _Work(student, {t.name: autograder.run(student, t) for t in autograder.references})
    except CourseError:
        raise  # no fault of this submission's, and it would fail the next too
    except NotGraded as reason:
        return _Work(
            student, {}, failure=str(reason), unusable_files=isinstance(reason, UnusableFiles)
        )
    except Exception as error:
        return _Work(student, {}, failure=f"grading failed with {type(error).__name__}: {error}")


def _save(course: Course, lesson: str, work: _Work) -> Graded:
    """Write scores and feedback, for unchanged work too: a due date or a comment may be new."""
    failure = work.failure
    with course.gradebook() as book:
        if not failure:
            try:
                _save_scores(course, book, lesson, work)
            except NotGraded as reason:
                failure = str(reason)
        if failure:
            if not unusable_id(work.student):
                write_grades.enter_failure(course, lesson, work.student, printable(failure))
            result = Scorer(course, book, lesson).result(work.student)
            return Graded(result, unchanged=False, unusable_files=work.unusable_files)
        result = write_feedback(Scorer(course, book, lesson), work.student)
        write_grades.enter_late_penalty(book, result)
        return Graded(result, work.unchanged)


def _save_scores(course: Course, book: Gradebook, lesson: str, work: _Work) -> None:
    student = work.student
    time, files = timestamp(course, lesson, student), receipts(course, lesson, student)
    if not work.unchanged:
        write_grades.withdraw(course, lesson, student, "autograded", "feedback")
    write_grades.enter_submission(course, book, lesson, student, time)
    for name, notebook in work.notebooks.items():
        write_grades.enter_scores(course, book, lesson, student, name, notebook)
    autograded = course.folder("autograded", lesson, student)
    for file, content in files.items():
        replace_file(autograded / file, content)
    # The notebooks go last: until they are there, a killed run has claimed nothing.
    if not work.unchanged:
        for name, notebook in work.notebooks.items():
            text = nbformat.v4.writes(notebook)
            replace_file(autograded / f"{name}.ipynb", text.encode(errors="replace"))
