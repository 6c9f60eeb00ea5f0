"""Splitting a test cell between the judge and the kernel.

The judge keeps each call of `check` or `check_answer`, with its seed, sizes or key. The kernel gets
the rest of the cell, in which each such call only hands the answer in.
"""

import ast
import builtins
import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from ddpgrade.classroom.autograde.grading_kernel import HAND_IN
from ddpgrade.classroom.autograde.parsing import parse

_ID_KEYWORDS = ("exercise_id", "question_id")
# What an argument may be made of, for the judge to work it out without the notebook.
_PLAIN_SYNTAX = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Name, ast.Load, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)
_PLAIN_NAMES = {
    name: getattr(builtins, name)
    for name in ("bool", "int", "float", "str", "list", "tuple", "set", "range", "round")
}


@dataclass(frozen=True)
class CheckCall:
    """One call in a test cell. `id` and `options` hold only what is written out in the call."""

    function: str
    id: str | None
    options: dict[str, Any]
    left: frozenset[str | None]  # the keywords that the kernel works out; None stands for `**`

    def leaves(self, keyword: str) -> bool:
        return keyword in self.left or None in self.left


@dataclass(frozen=True)
class SplitTest:
    """A test cell's calls for the judge, and its code for the kernel."""

    calls: tuple[CheckCall, ...]
    kernel_code: str

    @property
    def exercises(self) -> set[str]:
        return {call.id for call in self.calls if call.function == "check" and call.id}


@functools.cache
def split(test: str) -> SplitTest:
    tree = parse(test) or parse(TransformerManager().transform_cell(test))
    if tree is None:
        return SplitTest((), test)
    nodes = list(ast.walk(tree))
    # An instructor's own function of that name is plain code.
    ours = {"check", "check_answer"} - {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    calls: list[CheckCall] = []
    for node in nodes:
        if isinstance(node, ast.Call):
            function = ast.unparse(node.func).removeprefix("ddpgrade.")
            if function in ours:
                calls.append(_take_out(node, function, len(calls)))
    return SplitTest(tuple(calls), ast.unparse(tree) if calls else test)


def _take_out(node: ast.Call, function: str, number: int) -> CheckCall:
    """Turn the call into a hand-in, and return what the kernel no longer gets."""
    arguments = node.args + [each.value for each in node.keywords if each.arg in _ID_KEYWORDS]
    options, left = {}, []
    for keyword in (each for each in node.keywords if each.arg not in _ID_KEYWORDS):
        if keyword.arg and keyword.arg != "answer":
            with contextlib.suppress(_NeedsNotebook):
                options[keyword.arg] = _value(keyword.value)
                continue
        left.append(keyword)
    node.func = ast.Name(HAND_IN)
    node.args = [ast.Constant(number), ast.Constant(function), *arguments]
    node.keywords = left
    written = arguments and isinstance(arguments[0], ast.Constant)
    id = str(_value(arguments[0])) if written else None
    return CheckCall(function, id, options, frozenset(keyword.arg for keyword in left))


class _NeedsNotebook(Exception):
    """The expression has a variable, or does more than arithmetic."""


def _value(expression: ast.expr) -> Any:
    if not all(isinstance(node, _PLAIN_SYNTAX) for node in ast.walk(expression)):
        raise _NeedsNotebook
    try:
        return eval(ast.unparse(expression), {"__builtins__": _PLAIN_NAMES})
    except Exception:
        raise _NeedsNotebook from None
