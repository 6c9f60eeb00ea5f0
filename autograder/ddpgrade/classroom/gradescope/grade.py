"""Grade one Gradescope submission as `ddpgrade grade` does, in a course with that one student."""

import shutil
import sys
from pathlib import Path

from ddpgrade.classroom.autograde.grade import grade
from ddpgrade.classroom.autograde.reference import grade_id, load_references
from ddpgrade.classroom.autograde.sandbox import Sandbox
from ddpgrade.classroom.autograde.submission import RECEIPTS, files_in
from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.read_grades import Scorer
from ddpgrade.classroom.gradescope import container, results
from ddpgrade.classroom.gradescope.results import Cause, Results, TestResult
from ddplab.course.atomic import replace_file

STUDENT = "student"


def main() -> None:
    """The grading process. Its arguments: a lesson, a submission, a new folder and a file."""
    lesson, (submission, folder, output) = sys.argv[1], map(Path, sys.argv[2:])
    try:
        shutil.copytree(container.COURSE, folder)
        outcome = grade_submission(_isolated_course(folder), lesson, submission)
    except CourseError as error:
        outcome = results.not_graded(Cause.AUTOGRADER, for_instructor=str(error))
    replace_file(output, results.encode(outcome))


def grade_submission(course: Course, lesson: str, submission: Path) -> Results:
    _hand_in(course, lesson, submission)
    (outcome,) = grade(course, lesson, [STUDENT], jobs=1)
    with course.gradebook() as book:
        result, notebooks = Scorer(course, book, lesson).in_detail(STUDENT)
        hidden = {
            str(grade_id(cell))
            for reference in load_references(course, book, lesson)
            for cell in reference.notebook.cells
            if reference.secret(cell.source)
        }
    if outcome.unusable_files:
        return results.not_graded(Cause.FILES, result.reason)
    if not notebooks:
        return results.not_graded(Cause.UNDECIDED, for_instructor=result.reason)

    tests, by_hand = [], []
    for cell in (cell for notebook in notebooks for cell in notebook.cells):
        if cell.verdict is None:
            by_hand.append(cell.name)
            continue
        words = f"{cell.verdict.headline or 'passed.'}\n{cell.verdict.details}".strip()
        tests.append(
            TestResult(
                cell.name, cell.score, cell.max_score, cell.passed, words, cell.name in hidden
            )
        )
    return results.graded(tests, result.notes, by_hand, result.scale)


def _isolated_course(folder: Path) -> Course:
    """Whatever its settings say, it grades as a separate user who can't enter /autograder."""
    course = Course.open(folder)
    course.config.Sandbox.update(enabled=True, separate_user=True)
    course.config.Autograde.create_student = True
    sandbox = Sandbox(config=course.config)
    sandbox.require()
    with sandbox.user([container.ROOT]):
        if warning := sandbox.warning():
            print(warning, file=sys.stderr)
    return course


def _hand_in(course: Course, lesson: str, submission: Path) -> None:
    folder = course.folder("submitted", lesson, STUDENT)
    folder.mkdir(parents=True)
    for name, path in files_in(course, submission).items():
        if str(name) not in RECEIPTS:  # here they would be the student's own word
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
