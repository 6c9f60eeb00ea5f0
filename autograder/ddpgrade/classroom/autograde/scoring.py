"""From the kernel's evidence to a test cell's points and headline."""

import ast
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ddpgrade.classroom.autograde.statements import parse

_SIZES = re.compile(r" on \d+ ranks?( over \d+ nodes?)?")
_NUMBER = re.compile(r"(?<![\w.])(?<!rank (?=0\b))\d+(\.\d+)?(e[+-]?\d+)?(?!\w)")


@dataclass(frozen=True)
class Verdict:
    """Its words are fit for the student to read."""

    score: float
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


def judge(test: str, points: float, hidden: str, reply: dict[str, Any]) -> Verdict:
    """`hidden` is the part of the test that students don't get. Output plays no part."""
    if reply["timed_out"]:
        return Verdict(0, "it doesn't finish.")
    checks = reply.get("checks", [])
    if reply["status"] != "ok":
        return _failure(test, hidden, reply, [check for check in checks if "mistake" in check])

    expected = [name for _, name in expected_checks(test)]
    passed = [check["id"] for check in checks if "mistake" not in check]
    if len(passed) < len(expected) or Counter(filter(None, expected)) - Counter(passed):
        return Verdict(0, "its check did not run and pass.")

    value = reply.get("value")
    if value is None or value is True:
        return Verdict(points)
    if type(value) is float and 0 <= value <= points:  # nbgrader's way to give partial credit
        return Verdict(value, "" if value == points else "it passes only in part.")
    ending = f"a {value}" if isinstance(value, str) else "False" if value is False else "a number"
    return Verdict(0, f"the test ends in {ending}, which is no score from 0 to {points:g}.")


def _failure(test: str, hidden: str, reply: dict[str, Any], failed: list[Any]) -> Verdict:
    error = _line(reply.get("ename", "an error"))
    if error == "CheckFailed" and failed:
        mistake, details = _line(failed[-1]["mistake"]), str(failed[-1]["details"])[:4000]
        if not hidden:
            return Verdict(0, mistake, details)
        if ("check_answer", failed[-1]["id"]) in expected_checks(test):
            return Verdict(0, mistake)  # it quotes the student's answer, and never the key
        return Verdict(0, without_numbers(mistake))
    message = _line(reply.get("evalue", ""))
    if error == "NameError" and re.fullmatch(r"name '\w+' is not defined", message):
        return Verdict(0, f"{message}.")
    if hidden or not message:
        return Verdict(0, f"the test raises {error}.")
    return Verdict(0, f"the test raises {error}: {message}")


def without_numbers(mistake: str) -> str:
    """A hidden test's headline, which may count its ranks or quote its data."""
    return _NUMBER.sub("…", _SIZES.sub("", mistake))


def _line(text: object) -> str:
    return str(text).strip().partition("\n")[0][:200]
