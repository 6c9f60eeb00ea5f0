"""submitted/STUDENT/.history/LESSON/: the replaced submissions, and collected.json."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from ddpgrade.classroom.lms.stored import Stored

LOG = "collected.json"


class Seen(BaseModel):
    """A submission that was collected, with what tells its place among the student's others."""

    digest: str
    attachment: int | None = None  # Canvas's number for its last file. Later files have higher.
    zipped_at: str | None = None  # Its files' date in Moodle's zip, in ISO form.


class Log(Stored):
    """collected.json: the submissions of one student, in the order of collecting."""

    version: int = 2
    submissions: list[Seen] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("digests"), list):
            return {**data, "submissions": [{"digest": digest} for digest in data["digests"]]}
        return data

    @classmethod
    def damaged(cls, file: Path, error: ValidationError) -> Self:
        return cls()  # At worst, a submission is then kept twice.


def history_of(folder: Path) -> Path:
    """The history that belongs to submitted/STUDENT/LESSON/."""
    return folder.parent / ".history" / folder.name
