"""Graded questions, whose answer is a literal in a cell and whose key is in a hidden test."""

import math
from collections.abc import Collection
from typing import Any

from ddpgrade.checking.cards import failing_with_card, show_pass
from ddpgrade.checking.masters import key_of, worked_solution
from ddpgrade.checking.progress import remembered
from ddpgrade.checking.stale import refuse_old_value
from ddpgrade.checking.verdict import CheckFailed

_KINDS = {int: "a whole number", float: "a number", list: "a list", str: "a string"}


def check_answer(
    question_id: str, answer: Any, *, among: Collection[Any] | type | None = None, key: Any = None
) -> None:
    """Check an answer's form against `among` (its choices, or a type), or its value against `key`.

    The form is checked in the visible test. A student who has the masters is also told whether
    the answer is right, and why. For anyone else, no message ever contains the key.
    """
    why = ""
    with failing_with_card(), remembered(question_id, "answered", visible=key is None):
        refuse_old_value(question_id)
        passed = judge_answer(question_id, answer, among=among, key=key)
        if key is None and (key := key_of(question_id)) is not None:
            worked = worked_solution(question_id)
            why = f"\n{worked.explanation}" if worked else ""
            if not _same(answer, key):
                raise CheckFailed(question_id, f"{answer!r} is not the right answer.", why.strip())
            passed = f"{answer!r} is right."
    # No tick without a key: the answer has the right form, and may still be wrong.
    show_pass(question_id, passed + why, "info" if key is None else "pass")


def judge_answer(
    question_id: str, answer: Any, *, among: Collection[Any] | type | None = None, key: Any = None
) -> str:
    """The words for a pass, or `CheckFailed`."""
    if among is None and key is None:
        raise TypeError("check_answer needs `among` or `key`, or nothing would be checked.")
    _check_form(question_id, answer, among)
    if key is None:
        return f"your answer is {answer!r}. It is marked at grading."
    if not _same(answer, key):
        raise CheckFailed(question_id, f"{answer!r} is not the right answer.")
    return "right."


def _check_form(question_id: str, answer: Any, among: Collection[Any] | type | None) -> None:
    if answer is None:
        raise CheckFailed(
            question_id,
            "not answered yet.",
            f"Replace `raise NotImplementedError()` with `{question_id} = ...`, and run that cell.",
            kind="unwritten",
        )
    if isinstance(among, type):
        if isinstance(answer, bool) or not isinstance(_as_written(answer, among), among):
            kind = _KINDS.get(among, among.__name__)
            raise CheckFailed(question_id, f"the answer must be {kind}, not {answer!r}.")
    elif among is not None and not any(_same(answer, choice) for choice in among):
        choices = ", ".join(map(repr, among))
        raise CheckFailed(question_id, f"the answer must be one of {choices}, not {answer!r}.")


def _as_written(answer: Any, kind: type) -> Any:
    """`answer` as a `kind`, where it is just another way to write one: 4.0, 4 or (1, 2)."""
    if kind is int and isinstance(answer, float) and answer.is_integer():
        return int(answer)
    if (kind, type(answer)) in ((float, int), (list, tuple)):
        return kind(answer)
    return answer


def _same(answer: Any, key: Any) -> bool:
    """Compares literals only, so that an object that equals everything earns nothing."""
    if type(answer) is str and isinstance(key, str):
        return answer.strip().lower() == key.lower()
    if isinstance(answer, bool) or isinstance(key, bool):
        return answer is key
    if type(answer) in (int, float) and isinstance(key, int | float):
        return math.isclose(answer, key, rel_tol=1e-6)
    if type(answer) in (list, tuple) and isinstance(key, list | tuple):
        return len(answer) == len(key) and all(map(_same, answer, key))
    return False
