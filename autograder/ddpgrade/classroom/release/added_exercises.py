"""The exercises that an instructor has added, in a `checks.py` beside a master."""

from ddpgrade.checking import CHECKS_FILE
from ddpgrade.classroom.course import Course, CourseError


def refuse_broken_checks(course: Course) -> None:
    """Raise `CourseError` if any lesson's `checks.py` can't be run, or uses an id that is taken."""
    files = [course.folder("source", lesson) / CHECKS_FILE for lesson in course.lessons()]
    if not (files := [file for file in files if file.is_file()]):
        return
    from ddpgrade.checking.registry import DuplicateExercise, added_by  # it imports torch
    from ddpgrade.kit.files import BrokenFile

    try:
        added_by(files)
    except (BrokenFile, DuplicateExercise) as error:
        raise CourseError(str(error)) from error
