"""What grading leaves in autograded/: each notebook's record, or the reason that there is none.

The gradebook keeps old scores when a regrade fails or is killed, and can't tell. A score counts
only while its record is there and matches.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ddpgrade.classroom.autograde.scoring import Verdict
from ddpgrade.classroom.course import Course
from ddplab.course.atomic import replace_file

KEY = "ddpgrade"  # in the notebook's metadata
VERSION = 1


@dataclass(frozen=True)
class GradingRecord:
    submission: str  # a digest of the student's files
    tests: str  # of the test cells and their points
    setting: str  # of all else that a score depends on
    notes: list[str]
    verdicts: dict[str, Verdict]

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def record_in(notebook: Any) -> GradingRecord | None:
    try:
        fields = dict(notebook["metadata"][KEY])
        if fields.pop("version") != VERSION:
            return None
        verdicts = {name: Verdict(**verdict) for name, verdict in fields.pop("verdicts").items()}
        return GradingRecord(**fields, verdicts=verdicts)
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None


def failure_file(course: Course, lesson: str, student: str) -> Path:
    # Beside the folder: if that existed, `nbgrader autograde` would take the work for done.
    folder = course.folder("autograded", lesson, student)
    return folder.with_name(f".{folder.name}.not-graded.json")


def write_failure(course: Course, lesson: str, student: str, submission: str, reason: str) -> None:
    fields = {"version": VERSION, "submission": submission, "reason": reason}
    replace_file(failure_file(course, lesson, student), json.dumps(fields).encode())


def read_failure(course: Course, lesson: str, student: str, submission: str | None) -> str | None:
    """Why this submission failed, or the last one if the folder has been archived."""
    fields = read_json(failure_file(course, lesson, student))
    if isinstance(fields, dict) and fields.get("version") == VERSION:
        return fields["reason"] if submission in (None, fields["submission"]) else None
    return None
