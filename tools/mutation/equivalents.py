"""The mutants that are still right by the exercise's statement, each listed with the reason."""

import tomllib
from collections.abc import Collection
from pathlib import Path


class ListError(ValueError):
    """A list of equivalent mutants can't be read, or doesn't fit the lesson's solutions."""


def equivalents_in(file: Path, mutants: Collection[str]) -> dict[str, str]:
    """The file's lines of `"name" = "reason"`. Each name must be one of `mutants`."""
    try:
        listed = tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise ListError(f"{file.name}: {error}") from None
    for name, reason in listed.items():
        if name not in mutants:
            raise ListError(f"{file.name} lists a mutant that the solutions don't have: {name}")
        if not isinstance(reason, str) or not reason.strip():
            raise ListError(f"{file.name} gives no reason for: {name}")
    return listed
