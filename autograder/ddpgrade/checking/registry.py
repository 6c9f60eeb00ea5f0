"""Finding an exercise by id: among the course's own, or in a `checks.py` beside the notebook."""

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddpgrade import exercises
from ddpgrade.checking import CHECKS_FILE
from ddpgrade.kit.exercises import Exercise, defined_in
from ddpgrade.kit.files import import_file
from ddplab.display import shell

_PREFIX = "lesson"  # of a folder in `exercises`, since a package's name can't start with a digit


class DuplicateExercise(ValueError):
    """Two exercises have one id, so a grade could come from the wrong check."""


def find(id: str) -> Exercise:
    """The course's own are searched first, so no file of a student's can replace or break one."""
    known = []
    for exercise in _candidates():
        if exercise.id == id:
            return exercise
        known.append(exercise.id)
    close = difflib.get_close_matches(str(id), known, n=1)
    suggestion = f" Did you mean {close[0]!r}?" if close else ""
    raise LookupError(f"There is no exercise {id!r}.{suggestion}")


def _candidates() -> Iterator[Exercise]:
    for lesson in built_in_lessons():
        yield from built_in(lesson)
    # A notebook's own folder, whatever `os.chdir` has done since it started.
    file = (Path(shell().starting_dir) if shell() else Path.cwd()) / CHECKS_FILE
    if file.is_file():
        yield from added_by([file])


@functools.cache
def built_in_lessons() -> tuple[str, ...]:
    names = sorted(folder.name for folder in pkgutil.iter_modules(exercises.__path__))
    return tuple(name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX))


@functools.cache
def built_in(lesson: str) -> tuple[Exercise, ...]:
    """The exercises that the package holds for a lesson; none for an instructor's own lesson."""
    if lesson not in built_in_lessons():
        return ()
    package = importlib.import_module(f"{exercises.__name__}.{_PREFIX}{lesson}")
    names = (module.name for module in pkgutil.iter_modules(package.__path__))
    modules = (importlib.import_module(f"{package.__name__}.{name}") for name in names)
    return tuple(exercise for module in modules for exercise in defined_in(module))


def added_by(files: Iterable[Path]) -> list[Exercise]:
    """The exercises in these files of an instructor's. Raises `DuplicateExercise`."""
    owners = {
        exercise.id: f"lesson {lesson}"
        for lesson in built_in_lessons()
        for exercise in built_in(lesson)
    }
    added = []
    for file in files:
        name = f"{file.parent.name}/{file.name}"
        for exercise in defined_in(import_file(file)):
            if owner := owners.get(exercise.id):
                raise DuplicateExercise(
                    f"{name} defines the exercise {exercise.id!r}, and {owner} has one with that "
                    "id already. Give the new one another id."
                )
            owners[exercise.id] = name
            added.append(exercise)
    return added
