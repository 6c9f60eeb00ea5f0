"""Running a solution's tests on one mutant."""

import contextlib
import io
import traceback
from dataclasses import dataclass
from typing import Any, Literal

from ddpgrade import CheckFailed, check

from .solutions import CheckCall, Solution

# Seconds for one launch. The next is tried only if the machine is too busy for the one before.
_LIMITS = (4, 12, 36)
# A mutant hangs if it runs out of time twice, while the solution needs at most this share of it.
_SOLUTIONS_SHARE = 1 / 3


@dataclass(frozen=True)
class Outcome:
    """It is "undecided" if the check itself raised an error, or the machine was too busy."""

    state: Literal["failed", "survived", "undecided"]
    verdict: str = ""
    hidden: bool = False  # it passed the visible tests, and failed a hidden one


def outcome_of(solution: Solution, source: str) -> Outcome:
    """What the first test to fail says of `source`, in the place of the solution's cell."""
    for test in solution.tests:
        try:
            outcome = _tested(solution, source, test)
        except Exception:
            return Outcome("undecided", traceback.format_exc())
        if outcome.state != "survived":
            return outcome
    return Outcome("survived")


def _tested(solution: Solution, source: str, test: CheckCall) -> Outcome:
    for limit in _LIMITS:
        failure = _failure(solution, source, test, limit)
        if _timed_out(failure):
            if _failure(solution, solution.source, test, limit * _SOLUTIONS_SHARE):
                continue
            failure = _failure(solution, source, test, limit)
        if failure is None:
            return Outcome("survived")
        return Outcome("failed", str(failure), hidden=bool(test.options))
    return Outcome("undecided", "The solution runs out of time too. Is the machine busy?")


def _failure(solution: Solution, source: str, test: CheckCall, limit: float) -> CheckFailed | None:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            answer = eval(test.answer, solution.namespace(source))
            options: dict[str, Any] = {**test.options, "timeout": limit}
            check(test.exercise, answer, **options)
    except CheckFailed as failure:
        return failure
    return None


def _timed_out(failure: CheckFailed | None) -> bool:
    # A check may put a timeout in its own words, and then only the diagnosis tells.
    return failure is not None and (failure.diagnosis or failure).kind == "timeout"
