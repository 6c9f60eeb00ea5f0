"""`ddpgrade release`: write a lesson's student version, and put its tests in the gradebook."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nbgrader.converters import GenerateAssignment

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.release.added_exercises import refuse_broken_checks
from ddpgrade.classroom.release.convert import convert
from ddplab.course.atomic import remove_drafts, replace_folder

_SET_POINTS = "ddpgrade.classroom.preprocessors.SetPoints"


def student_files(course: Course, lesson: str) -> dict[Path, bytes]:
    """The files of the lesson's student version, by relative path. Nothing is changed."""
    refuse_broken_checks(course)
    return _generate(course, lesson, gradebook=False)


def register(course: Course, lesson: str) -> None:
    """Put the master's cells, points and hidden tests in the gradebook."""
    # nbgrader saves the cells before it has checked them all, so a dry run goes first.
    student_files(course, lesson)
    _generate(course, lesson, gradebook=True)


def release(course: Course, lesson: str, *, gradebook: bool = True) -> Path:
    """Regenerate one lesson's student folder, which a failure leaves as it was."""
    files = student_files(course, lesson)
    if gradebook:
        _generate(course, lesson, gradebook=True)

    folder = course.folder("release", lesson)
    remove_drafts(folder)
    replace_folder(folder, files)
    return folder


def release_lessons(course: Course, lessons: list[str]) -> Iterator[tuple[str, Path]]:
    """Release each lesson and yield it with its folder. If a master is refused, none changes."""
    for lesson in lessons[1:]:  # `release` checks the first before it writes.
        student_files(course, lesson)
    for lesson in lessons:
        yield lesson, release(course, lesson)


def _generate(course: Course, lesson: str, *, gradebook: bool) -> dict[Path, bytes]:
    # nbgrader deletes its destination before it starts, so it never gets the real one.
    with tempfile.TemporaryDirectory(prefix="ddpgrade-") as staging:
        config = copy.deepcopy(course.config)
        config.GenerateAssignment.no_database = not gradebook
        config.SaveCells.enabled = gradebook
        # An instructor's own list of steps may lack this one, and term.toml holds all the same.
        steps = config.GenerateAssignment.get("preprocessors")
        if isinstance(steps, list) and _SET_POINTS not in steps:
            steps.insert(0, _SET_POINTS)
        directory = course.directory(assignment_id=lesson, release_directory=staging)
        try:
            convert(GenerateAssignment(coursedir=directory, config=config))
        except CourseError as error:
            raise CourseError(f"nbgrader refuses the master of {lesson}. {error}") from error
        folder = Path(staging, lesson)
        return {
            path.relative_to(folder): path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        }
