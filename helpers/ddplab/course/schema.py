"""The JSON files in a student's folder, as pydantic models.

Import this only inside functions: pydantic is slow to import, and every rank imports `ddplab`.
"""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    OnErrorOmit,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

VERSION = 1


class Damaged(Exception):
    """The file is not JSON, or doesn't have its format."""


class NewerVersion(Exception):
    """A later ddplab wrote the file, so it must be left as it is."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _VersionedFile(_Strict):
    version: Literal[1]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            # pydantic's own parser refuses half a surrogate pair, which a rank's output may hold.
            document = json.loads(content)
            match document:
                case {"version": int(version)} if version > VERSION:
                    raise NewerVersion
            return cls.model_validate(document)
        except (ValueError, RecursionError) as error:
            raise Damaged from error


class CopiedFile(_VersionedFile):
    """.ddplab-copied.json: the fingerprint of each file as it was copied, by its path."""

    files: dict[str, str]


class ProgressFile(_VersionedFile):
    """ddplab-progress.json: entries by section and id. An entry that is wrong spoils no other."""

    sections: dict[str, dict[str, Any]]


def _none_if_invalid(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


_T = TypeVar("_T")
_OrNone = Annotated[_T | None, WrapValidator(_none_if_invalid)]


class RunEntry(_Strict):
    """What one run of a practice question's code gave."""

    succeeded: bool
    output: str
    error: str


class QuestionEntry(_Strict):
    """A practice question's entry in the progress file. An answer is its options' texts.

    Only the first two fields must be valid. Any other part that isn't is left out.
    """

    solved: bool
    attempts: NonNegativeInt
    tried: _OrNone[list[OnErrorOmit[list[str]]]] = None
    answer: _OrNone[list[str]] = None
    outcome: _OrNone[RunEntry] = None
    demos: _OrNone[list[RunEntry]] = None
