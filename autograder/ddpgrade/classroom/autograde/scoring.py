"""Scoring a test cell from the grading kernel's reply to it."""

import ast
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ddpgrade.classroom.autograde.parsing import parse
from ddplab.analysis import diagnosis

# The kinds of `CheckFailed`. A test without a check that fails is "wrong" or "exception".
FailureKind = Literal["wrong", "unwritten", "unusable", diagnosis.Kind]
# "stopped" is a test that the grader had to end, as it hung, crashed or passed a limit.
Kind = Literal["passed", "partial", "stopped", FailureKind]

_NUMBER = re.compile(r"(?<![\w.])(?<!rank (?=0\b))\d+(\.\d+)?(e[+-]?\d+)?(?!\w)")
_UNDEFINED = re.compile(r"name '\w+' is not defined")  # Python's own words


@dataclass(frozen=True)
class Verdict:
    """A test cell's outcome. Code decides by `score` and `kind`; the rest is for the student."""

    score: float
    kind: Kind
    headline: str = ""
    details: str = ""


def expected_checks(test: str) -> list[tuple[str, str]]:
    """Each call of `check` or `check_answer` in a test: the function, and its literal id if any."""
    tree = parse(test) or parse(re.sub(r"(?m)^\s*[%!].*$", "", test))
    nodes = list(ast.walk(tree)) if tree else []
    # An instructor's own function of that name leaves no evidence, and isn't asked for any.
    foreign = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    found = []
    for node in nodes:
        if isinstance(node, ast.Call) and node.args:
            function = ast.unparse(node.func).removeprefix("ddpgrade.")
            if function in {"check", "check_answer"} - foreign:
                literal = node.args[0].value if isinstance(node.args[0], ast.Constant) else ""
                found.append((function, str(literal)))
    return found


def score_test(test: str, points: float, hidden: str, reply: dict[str, Any]) -> Verdict:
    """`hidden` is the part of the test that students don't get. Output plays no part."""
    if reply["status"] != "ok":
        return _failure(test, hidden, reply)

    expected = [name for _, name in expected_checks(test)]
    passed = [check["id"] for check in reply.get("checks", []) if check["kind"] == "passed"]
    if len(passed) < len(expected) or Counter(filter(None, expected)) - Counter(passed):
        return Verdict(0, "wrong", "its check did not run and pass.")

    value = reply.get("value")
    if value is None or value is True or (type(value) is float and value == points):
        return Verdict(points, "passed")
    if type(value) is float and 0 <= value < points:  # nbgrader's way to give partial credit
        return Verdict(value, "partial", "it passes only in part.")
    ending = f"a {value}" if isinstance(value, str) else "False" if value is False else "a number"
    headline = f"the test ends in {ending}, which is no score from 0 to {points:g}."
    return Verdict(0, "wrong", headline)


def error_in(reply: dict[str, Any]) -> str:
    """The type of the exception behind a failed cell: for a check, what its ranks raised."""
    if _UNDEFINED.search(str(reply.get("evalue"))):  # also when another error quotes it
        return "NameError"
    check = _failed_check(reply)
    return str((check and check["raised"]) or reply.get("ename"))


def _failed_check(reply: dict[str, Any]) -> dict[str, Any] | None:
    """The kernel's record of the check that ended the cell, if one did."""
    failed = [check for check in reply.get("checks", []) if check["kind"] != "passed"]
    return failed[-1] if failed and reply.get("ename") == "CheckFailed" else None


def _failure(test: str, hidden: str, reply: dict[str, Any]) -> Verdict:
    if check := _failed_check(reply):
        kind: Kind = check["kind"] if check["kind"] in get_args(FailureKind) else "wrong"
        if not hidden:
            return Verdict(0, kind, _line(check["headline"]), str(check["details"])[:4000])
        if ("check_answer", check["id"]) in expected_checks(test):
            # It quotes the student's answer, and never the key.
            return Verdict(0, kind, _line(check["mistake"]))
        return Verdict(0, kind, without_numbers(_line(check["mistake"])))
    error, message = _line(reply.get("ename", "an error")), _line(reply.get("evalue", ""))
    kind = "wrong" if error == "AssertionError" else "exception"
    if error == "NameError" and _UNDEFINED.fullmatch(message):
        return Verdict(0, kind, f"{message}.")
    if hidden or not message:
        return Verdict(0, kind, f"the test raises {error}.")
    return Verdict(0, kind, f"the test raises {error}: {message}")


def without_numbers(mistake: str) -> str:
    """A hidden test's headline with its numbers blanked, since they may be the test's data."""
    return _NUMBER.sub("…", mistake)


def _line(text: object) -> str:
    return str(text).strip().partition("\n")[0][:200]
