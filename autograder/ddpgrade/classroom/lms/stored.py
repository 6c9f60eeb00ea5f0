"""Reading and writing the versioned JSON files in which collecting and exporting remember."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from ddpgrade.classroom.course import Course, CourseError
from ddplab.course.atomic import replace_file


class Stored(BaseModel):
    """A file's contents. Every field has a default, which is what an absent file means."""

    version: int = 1

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            content = file.read_bytes()
            if Stored.model_validate_json(content).version > cls().version:
                raise CourseError(f"{file} is from a newer ddpgrade. Upgrade it.")
            return cls.model_validate_json(content)
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            return cls.damaged(file, error)

    @classmethod
    def damaged(cls, file: Path, error: ValidationError) -> Self:
        raise CourseError(
            f"{file} is damaged. Delete it, then import the roster and collect again."
        ) from error

    def write(self, file: Path) -> None:
        replace_file(file, self.model_dump_json().encode())


def lms_folder(course: Course, lesson: str) -> Path:
    """Where a lesson's records are. It is outside submitted/, which may be archived."""
    return course.root / ".lms" / lesson
