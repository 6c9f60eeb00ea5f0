"""The keys and types of questions.toml, as pydantic models, and their errors as sentences.

Import this only inside functions: pydantic is slow to import, and every rank of a question's run
imports `ddplab.quiz`.
"""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

from ddplab.quiz.model import QuestionError

_Text = Annotated[str, AfterValidator(lambda text: text.strip("\n").rstrip())]
_Filled = Annotated[_Text, Field(min_length=1)]
_Item = Annotated[str, AfterValidator(str.strip), Field(min_length=1)]

# A key that takes two forms is validated as the one that was written, and so gets one error.
_ONE, _MANY = "(one)", "(many)"
_Right = Annotated[
    Annotated[bool, Tag(_ONE)] | Annotated[list[_Item], Tag(_MANY)],
    Discriminator(lambda value: _MANY if isinstance(value, list) else _ONE),
]
_BySlot = Annotated[
    Annotated[_Filled, Tag(_ONE)] | Annotated[dict[str, _Filled], Tag(_MANY)],
    Discriminator(lambda value: _MANY if isinstance(value, dict) else _ONE),
]

# For each of pydantic's error types, what to say after the key's name.
_COMPLAINTS = {
    "missing": "is missing",
    "too_short": "is empty",
    "string_too_short": "is empty",
    "string_type": "must be text, not {input!r}",
    "int_type": "must be a whole number, not {input!r}",
    "bool_type": "must be true or false, not {input!r}",
    "list_type": "must be a list, not {input!r}",
    "model_type": "must be a table, not {input!r}",
    "literal_error": "must be easy, medium or hard, not {input!r}",
}


def unknown_key(keys: Iterable[str], known: list[str]) -> str | None:
    """A sentence on the first of `keys` that isn't known, with the likeliest correction."""
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            advice = f"Did you mean `{close[0]}`?" if close else f"Use {', '.join(known)}."
            return f"there is no key `{key}` here. {advice}"
    return None


class _Table(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        # Before the fields, or a misspelt key would be reported as a missing one.
        if isinstance(values, dict) and (complaint := unknown_key(values, list(cls.model_fields))):
            raise ValueError(complaint)
        return values


class RunTable(_Table):
    """A `run` or a `demo`: the fields of an `Experiment` that it changes."""

    code: _Text | None = None
    setup: _Text | None = None
    report: _Text | None = None
    expect: _Text | None = None
    raises: _Text | None = None
    caption: _Text | None = None
    world_size: int | None = None
    nodes: int | None = None
    simulated_gpus: int | None = None
    init: bool | None = None


class OptionTable(_Table):
    """A `[[question.option]]`."""

    text: _Filled
    right: _Right = []
    why: _BySlot = {}
    shows: _BySlot = {}
    claims: _Text = ""
    run: RunTable | None = None


class QuestionTable(_Table):
    """A `[[question]]`."""

    id: _Filled
    difficulty: Literal["easy", "medium", "hard"]
    prompt: _Filled
    code: _Text = ""
    hint: _Filled
    mistakes: Annotated[list[_Item], Field(min_length=1)]
    solution: _Filled
    option: list[OptionTable]
    run: RunTable = RunTable()
    demo: list[RunTable] = []


class _File(_Table):
    version: int
    question: list[QuestionTable] = []


def question_tables(document: dict[str, Any], file_name: str) -> list[QuestionTable]:
    """The questions of a parsed TOML file. Raises `QuestionError` for its first mistake."""
    try:
        return _File.model_validate(document).question
    except ValidationError as invalid:
        error = invalid.errors()[0]
    path = [step for step in error["loc"] if step not in (_ONE, _MANY)]
    if error["type"] == "value_error":
        complaint = str(error["ctx"]["error"])
    else:
        subject = f"`{path.pop()}`" if isinstance(path[-1], str) else "this"
        words = _COMPLAINTS.get(error["type"], "is wrong: {msg}")
        complaint = f"{subject} {words.format_map(error)}."
    raise QuestionError(f"{file_name}{_place(path, document)}: {complaint}")


def _place(path: list[int | str], document: Any) -> str:
    """For example ", question 'total', option 2, run"."""
    words = ""
    for step in path:
        document = document[step]
        if isinstance(step, str):
            words += f", {step}"
        else:
            label = document.get("id", step + 1) if isinstance(document, dict) else step + 1
            words += f" {label!r}"
    return words
