"""Reading term.toml, and changing a due date in it while keeping the rest as it was written."""

import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from pydantic import ValidationError

from ddpgrade.classroom.term.settings import VERSION, LessonSettings, Penalty, Term
from ddplab.course.atomic import replace_file

_EMPTY = f"version = {VERSION}\n".encode()
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class BadSettings(ValueError):
    """What is wrong with the file, in sentences that follow its name."""


def read_term(file: Path, lessons: Collection[str]) -> Term:
    """The settings of a course that has masters for these lessons."""
    term = _parse(_content(file))
    for name in (*(term.taught_lessons or ()), *term.lessons):
        if name not in lessons:
            raise BadSettings(
                f"It names the lesson {name!r}, which has no master. "
                "Correct the name, or take it out of the file. " + advice(name, lessons, "lessons")
            )
    return term


def write_due(file: Path, lesson: str, due: str | None) -> None:
    """Set the lesson's due date in the file, or take it out."""
    import tomlkit

    document: Any = tomlkit.parse(_text(_content(file)))
    if due is not None:
        lessons = document.setdefault("lessons", tomlkit.table(is_super_table=True))
        lessons.setdefault(lesson, {})["due"] = due
    elif "due" in document.get("lessons", {}).get(lesson, {}):
        del document["lessons"][lesson]["due"]
    else:
        return
    content = tomlkit.dumps(document).encode()
    _parse(content)
    replace_file(file.resolve(), content)


def advice(name: str, known: Collection[str], kind: str) -> str:
    """A sentence that gives the known name closest to a wrong one, or else all of them."""
    if close := get_close_matches(name, known, n=1, cutoff=0.75):
        return f"Did you mean {close[0]}?"
    return f"The {kind} are: {', '.join(known) or 'none'}."


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.exists() or file.is_symlink() else _EMPTY


def _text(content: bytes) -> str:
    text = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None:
        raise BadSettings("It is not a text file. Save it as UTF-8.")
    # An example that is pasted from a web page may have no-break spaces.
    return "\n".join(str(text).replace("\N{NO-BREAK SPACE}", " ").splitlines()) + "\n"


@lru_cache(maxsize=4)
def _parse(content: bytes) -> Term:
    try:
        data = tomllib.loads(_text(content))
    except tomllib.TOMLDecodeError as error:
        raise BadSettings(f"It is not valid TOML: {error}.") from error
    if type(data.get("version")) is int and data["version"] != VERSION:
        raise BadSettings(f"It has version {data['version']!r}, and this ddpgrade reads {VERSION}.")
    try:
        return Term.model_validate(data)
    except ValidationError as error:
        problems = map(_problem, error.errors())
        raise BadSettings("\n".join(p if p[-1] in ".?" else f"{p}." for p in problems)) from error


def _problem(error: Any) -> str:
    """One of pydantic's errors, as a sentence about the file."""
    *tables, key = error["loc"] or [""]
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "value_error":
        return f"{where} {error['ctx']['error']}".strip()
    if error["type"] == "extra_forbidden":
        model = Term if not tables else Penalty if tables == ["late"] else LessonSettings
        if tables and key in _keys(Term):
            return f"{where} is no setting. Move {key} above the first line in [brackets]"
        return f"{where} is no setting. {advice(key, _keys(model), 'settings there')}"
    expected = "Input should be a table" if error["type"] == "model_type" else error["msg"]
    return f"{where} is {error['input']!r}. {expected}"


def _keys(model: Any) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]
