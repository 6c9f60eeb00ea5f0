"""What grading stores in autograded/: a record in each notebook, or the reason that there is none.

The gradebook keeps its old scores when a regrade fails or is killed. So a score counts only while
its record exists and matches the submission.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from ddpgrade.classroom.autograde.scoring import Verdict
from ddpgrade.classroom.course import Course
from ddplab.course.atomic import replace_file

KEY = "ddpgrade"  # in the notebook's metadata
VERSION = 2


@dataclass(frozen=True)
class GradingRecord:
    """One notebook's verdicts, with digests of all that they depend on."""

    submission: str  # of the student's files
    tests: str  # of the test cells and their points
    setting: str  # of the checks, the lesson's code and files, the limits and PyTorch
    notes: list[str]
    verdicts: dict[str, Verdict]  # by grade id

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


class _Failure(BaseModel):
    """Why a submission has no score."""

    version: Literal[1]
    submission: str  # a digest of the student's files
    reason: str


_RECORD = TypeAdapter(GradingRecord)


def record_in(notebook: Any) -> GradingRecord | None:
    """The record in a notebook's JSON. None if it is missing, damaged or from a later release."""
    try:
        fields = notebook["metadata"][KEY]
        if fields["version"] == 1:
            fields = _from_version_1(fields)
        return _RECORD.validate_python(fields) if fields["version"] == VERSION else None
    except (KeyError, TypeError, AttributeError, ValidationError):
        return None


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its verdicts have no kind, so that release's headlines have to tell."""

    def kind(headline: str) -> str:
        if headline.startswith(("not written yet", "not answered yet")):
            return "unwritten"
        return {"": "passed", "it passes only in part.": "partial"}.get(headline, "wrong")

    verdicts = {
        name: {**verdict, "kind": kind(verdict["headline"])}
        for name, verdict in fields["verdicts"].items()
    }
    return {**fields, "version": 2, "verdicts": verdicts}


def read_json(file: Path) -> Any:
    """A file's JSON, or None if it is missing or damaged."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None


def failure_file(course: Course, lesson: str, student: str) -> Path:
    # Beside the folder: if that existed, `nbgrader autograde` would take the work for done.
    folder = course.folder("autograded", lesson, student)
    return folder.with_name(f".{folder.name}.not-graded.json")


def write_failure(course: Course, lesson: str, student: str, submission: str, reason: str) -> None:
    failure = _Failure(version=1, submission=submission, reason=reason)
    replace_file(failure_file(course, lesson, student), failure.model_dump_json().encode())


def read_failure(course: Course, lesson: str, student: str, submission: str | None) -> str | None:
    """Why this submission wasn't graded. With None, as for an archived folder, the last one."""
    try:
        failure = _Failure.model_validate(read_json(failure_file(course, lesson, student)))
    except ValidationError:
        return None
    return failure.reason if submission in (None, failure.submission) else None
