"""`ddpgrade gradescope`: write a lesson's autograder zip."""

import shlex
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import tomlkit
from nbgrader.preprocessors import Execute
from packaging.requirements import InvalidRequirement, Requirement

from ddpgrade.classroom.autograde.sandbox import Sandbox
from ddpgrade.classroom.autograde.submission import files_in
from ddpgrade.classroom.course import CONFIG_FILE, TERM_FILE, Course, CourseError
from ddpgrade.classroom.gradescope import packages
from ddpgrade.classroom.gradescope.results import Cause, encode, not_graded
from ddpgrade.classroom.own_records import OWN_RECORDS
from ddpgrade.classroom.release.generate import student_files
from ddplab.course.atomic import replace_file

_UNFINISHED = (
    "run_autograder did not finish. If its output ends in Killed, choose a larger container. "
    "If it timed out, set the Autograder Timeout to the zip's {minutes} minutes."
)


def write_zip(
    course: Course, lesson: str, file: Path, *, minutes: int = 10, require: Sequence[str] = ()
) -> None:
    """`minutes` is the assignment's timeout, and `require` names more packages for pip."""
    _refuse_published_place(course, file)
    requirements = "".join(f"{_requirement(text)}\n" for text in require)
    student_files(course, lesson)  # it refuses a master or a checks.py that can't be graded

    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    scripts = {
        "setup.sh": _script("setup.sh", PYTHON=python, TORCH=packages.pin("torch")),
        "run_autograder": _script("run_autograder", LESSON=lesson, MINUTES=str(minutes)),
    }
    wheel_name, wheel = packages.own_wheel()
    unfinished = not_graded(Cause.AUTOGRADER, for_instructor=_UNFINISHED.format(minutes=minutes))
    content = {
        **scripts,
        wheel_name: wheel,
        "requirements.txt": requirements.encode(),
        "constraints.txt": packages.constraints().encode(),
        "unfinished.json": encode(unfinished),
        **{f"course/{name}": data for name, data in _course_files(course, lesson).items()},
    }
    replace_file(file, packages.zipped(content, executable=scripts))


def _refuse_published_place(course: Course, file: Path) -> None:
    if file.suffix.lower() != ".zip":
        raise CourseError(f"Gradescope takes a .zip file, and {file} isn't named as one.")
    for step in ("source", "release"):
        if file.resolve().is_relative_to(folder := course.folder(step).resolve()):
            raise CourseError(f"The zip holds the solutions, and students get what is in {folder}.")


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise CourseError(f"{text!r} is no requirement of pip's, such as pandas>=2.") from None


def _script(name: str, **values: str) -> bytes:
    text = (files(__package__) / name).read_text("utf-8")  # with Unix's line ends, on Windows too
    for key, value in values.items():
        text = text.replace(f"@{key}@", shlex.quote(value))
    return text.encode()


def _course_files(course: Course, lesson: str) -> dict[str, bytes]:
    """A course with this one lesson, and with nothing about any student."""
    master = files_in(course, course.folder("source", lesson))
    return {
        **{module.name: module.read_bytes() for module in sorted(course.root.glob("*.py"))},
        CONFIG_FILE: _settings(course).encode(),
        TERM_FILE: _term(course, lesson).encode(),
        **{f"source/{lesson}/{n.as_posix()}": path.read_bytes() for n, path in master.items()},
    }


def _settings(course: Course) -> str:
    """The course's file, and the limits in force, which may come from another file."""
    sandbox = Sandbox(config=course.config)
    limits = sorted(Sandbox.class_trait_names(config=True))
    lines = [
        (course.root / CONFIG_FILE).read_text(encoding="utf-8"),
        OWN_RECORDS,
        f"c.Execute.timeout = {Execute(config=course.config).timeout!r}",
        *(f"c.Sandbox.{name} = {getattr(sandbox, name)!r}" for name in limits),
    ]
    return "\n".join(lines) + "\n"


def _term(course: Course, lesson: str) -> str:
    """The lesson's points. It has no due date, since dates and extensions are Gradescope's."""
    term = course.term
    settings = {"points": term.points(lesson), "out_of": term.out_of(lesson)}
    chosen = {name: value for name, value in settings.items() if value}
    return tomlkit.dumps({"version": term.version, "lessons": {lesson: chosen}})
