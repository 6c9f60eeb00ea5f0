"""Scoring a test cell: its checks on what the kernel handed in, and then its plain code."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pydantic import BaseModel, Json, TypeAdapter, ValidationError

from ddpgrade.checking.questions import judge_answer
from ddpgrade.checking.verdict import CheckFailed
from ddpgrade.classroom.autograde.check_calls import CheckCall, split
from ddpgrade.classroom.autograde.stalls import Doubt
from ddplab.analysis import diagnosis

# The kinds of `CheckFailed`. A test without a check that fails is "wrong" or "exception".
FailureKind = Literal["wrong", "unwritten", "unusable", diagnosis.Kind]
# "stopped" is a test that the grader had to end, as it hung, crashed or passed a limit.
Kind = Literal["passed", "partial", "stopped", FailureKind]

_UNDEFINED = re.compile(r"name '\w+' is not defined")  # Python's own words


@dataclass(frozen=True)
class Verdict:
    """A test cell's outcome. Code decides by `score` and `kind`; the rest is for the student."""

    score: float
    kind: Kind
    headline: str = ""
    details: str = ""


@dataclass(frozen=True)
class CheckOutcome:
    """What came of one call of `check` or `check_answer`."""

    kind: Kind
    headline: str
    details: str = ""
    public_headline: str = ""  # for a hidden test
    raised: str | None = None  # the type of the exception in the ranks
    doubt: Doubt = Doubt.NONE


@dataclass(frozen=True)
class Scored:
    """A verdict, and what else grading needs of it. `passes` and `failure` are for Formgrader."""

    verdict: Verdict
    raised: str | None = None
    doubt: Doubt = Doubt.NONE
    passes: list[str] = field(default_factory=list)
    failure: str = ""
    is_wrong_guess: bool = False  # at a question, where another try would be another guess


class HandIn(BaseModel):
    """What the kernel offers for the test's call number `call`. None of it is trusted."""

    call: int
    id: str
    options: Json[dict[str, Any]]
    file: str = ""  # in the sandbox: a stored function or class,
    refusal: list[str] = []  # or why there is none
    value: str = "null"  # an answer to a question, as JSON,
    text: str | None = None  # or how it prints, if it is no literal


@dataclass(frozen=True, repr=False)
class _NoLiteral:
    text: str

    def __repr__(self) -> str:
        return self.text


Check = Callable[[str, str, dict[str, Any]], CheckOutcome]  # of an id, a file and options
_HAND_INS = TypeAdapter(list[HandIn])


def score_test(
    test: str, points: float, hidden: str, reply: dict[str, Any], check: Check
) -> Scored:
    """`hidden` is the part of the test that students don't get. Output plays no part."""
    calls, passes, made = split(test).calls, list[str](), set[int]()
    for hand_in in _hand_ins(reply, len(calls)):
        call = calls[hand_in.call]
        id, outcome = call.id or hand_in.id, _outcome(call, hand_in, check)
        if outcome.kind != "passed":
            shown = (outcome.public_headline, "") if hidden else (outcome.headline, outcome.details)
            verdict = Verdict(0, outcome.kind, _line(shown[0]), _text(shown[1]))
            failure = _text(f"{id}: {outcome.headline}\n{outcome.details}")
            guessed = call.function == "check_answer" and outcome.kind == "wrong"
            return Scored(verdict, outcome.raised, outcome.doubt, passes, failure, guessed)
        passes.append(_line(f"{id}: {outcome.headline}"))
        made.add(hand_in.call)
    if reply.get("status") != "ok":
        return Scored(_error(hidden, reply), error_in(reply), passes=passes)
    if len(made) < len(calls):
        verdict = Verdict(0, "wrong", "its check did not run and pass.")
    else:
        verdict = _by_last_value(reply.get("value"), points)
    return Scored(verdict, passes=passes, failure=verdict.headline)


def failure_of(failure: CheckFailed, public_headline: str, doubt: Doubt) -> CheckOutcome:
    """Ranks have had a say in all of `failure`, so each field is made what it should be."""
    kind: Kind = failure.kind if failure.kind in get_args(FailureKind) else "wrong"
    details = "\n".join(map(str, failure.evidence))
    error = isinstance(failure.diagnosis, diagnosis.Diagnosis) and failure.diagnosis.error
    raised = str(error.type) if error else None
    if _UNDEFINED.search(details):  # also when torchrun or another error quotes it
        raised = "NameError"
    return CheckOutcome(kind, str(failure.headline), details, public_headline, raised, doubt)


def error_in(reply: dict[str, Any]) -> str:
    """The type of the exception behind a failed cell."""
    quoted = _UNDEFINED.search(str(reply.get("evalue")))
    return "NameError" if quoted else str(reply.get("ename"))


def _hand_ins(reply: dict[str, Any], calls: int) -> list[HandIn]:
    try:
        return [
            each
            for each in _HAND_INS.validate_python(reply.get("handed_in"))
            if 0 <= each.call < calls
        ]
    except ValidationError:
        return []


def _outcome(call: CheckCall, hand_in: HandIn, check: Check) -> CheckOutcome:
    # The kernel can supply only the arguments that the test leaves to it.
    given = {name: value for name, value in hand_in.options.items() if call.leaves(name)}
    id, options = call.id or hand_in.id, given | call.options
    if hand_in.refusal:  # it was made before the sandbox saw anything hidden
        mistake, *evidence = hand_in.refusal
        return CheckOutcome("unusable", mistake, "\n".join(evidence), mistake)
    if call.function == "check":
        return check(id, hand_in.file, options)
    try:
        answer = json.loads(hand_in.value) if hand_in.text is None else _NoLiteral(hand_in.text)
        return CheckOutcome("passed", judge_answer(id, answer, **options))
    except CheckFailed as failure:
        return failure_of(failure, failure.mistake, Doubt.NONE)  # it never quotes the key
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        headline = f"the test raises {type(error).__name__}."
        return CheckOutcome("exception", headline, str(error), headline)


def _by_last_value(value: Any, points: float) -> Verdict:
    if value is None or value is True or (type(value) is float and value == points):
        return Verdict(points, "passed")
    if type(value) is float and 0 <= value < points:  # nbgrader's way to give partial credit
        return Verdict(value, "partial", "it passes only in part.")
    ending = f"a {value}" if isinstance(value, str) else "False" if value is False else "a number"
    headline = f"the test ends in {ending}, which is no score from 0 to {points:g}."
    return Verdict(0, "wrong", headline)


def _error(hidden: str, reply: dict[str, Any]) -> Verdict:
    error, message = _line(reply.get("ename", "an error")), _line(reply.get("evalue", ""))
    kind: Kind = "wrong" if error == "AssertionError" else "exception"
    if error == "NameError" and _UNDEFINED.fullmatch(message):
        return Verdict(0, kind, f"{message}.")
    if hidden or not message:
        return Verdict(0, kind, f"the test raises {error}.")
    return Verdict(0, kind, f"the test raises {error}: {message}")


def _line(text: object) -> str:
    return _text(text).strip().partition("\n")[0][:200]


def _text(text: object) -> str:
    return str(text)[:4000].encode(errors="replace").decode()
