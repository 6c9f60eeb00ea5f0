"""Answers that prove a check. Each is listed as right, or as wrong with words from its verdict."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ddpgrade.kit.files import import_file

Code = TypeVar("Code")

# By the name of the module that listed them.
_listed: defaultdict[str, list["ListedAnswer"]] = defaultdict(list)


@dataclass(frozen=True)
class ListedAnswer:
    """A function or class that answers `exercise`. `verdict` is None if it is right."""

    exercise: str
    code: Any
    verdict: str | None


def right(exercise: str) -> Callable[[Code], Code]:
    """List a function or class as an answer that must pass."""
    return _listing(exercise, None)


def wrong(exercise: str, verdict: str) -> Callable[[Code], Code]:
    """List a function or class as an answer that must fail, with these words in its verdict."""
    return _listing(exercise, verdict)


def _listing(exercise: str, verdict: str | None) -> Callable[[Code], Code]:
    module = sys._getframe(2).f_globals["__name__"]

    def add(code: Code) -> Code:
        _listed[module].append(ListedAnswer(exercise, code, verdict))
        return code

    return add


def listed_in(file: Path) -> list[ListedAnswer]:
    """The answers that a file lists, in its order."""
    return _listed[import_file(file).__name__]
