"""What is left to run of a student's cell after one of its lines has failed.

A line such as `from google.colab import drive` works where the student wrote it and fails here.
"""

import ast
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ddpgrade.classroom.autograde.parsing import as_python, names_in, parse, syntax_error_line

MOST_FAILING_LINES = 30  # of one cell
_COLOR = re.compile(r"\x1b\[[\d;]*m")
_FRAME = re.compile(r"^\s*Cell In\s?\[\d+\], line (\d+)", re.MULTILINE)  # IPython's own words
_CHAINED = re.compile(r"Traceback \(most recent call last\)")
_CONTINUES = re.compile(r"\s|$|[#)\]}]|(else|elif|except|finally)\b")


@dataclass(frozen=True)
class Rest:
    """The code that a failing line kept from running. Each statement stays on its line."""

    line: int
    code: str


def rest_of_cell(source: str, reply: dict[str, Any], answers: Collection[str] = ()) -> Rest | None:
    """What to run after the kernel's `reply` to `source` was an error, if anything.

    A `raise` or a `sys.exit()` still ends the cell. What would replace one of the names in
    `answers` is left out, since it may never have run for the student either.
    """
    python = as_python(source)
    lines = python.split("\n")
    if tree := parse(python):
        line = _failed_line(lines, reply)
        left = [node for node in tree.body if line and _last(node) >= line]
        if not line or not left or isinstance(left[0], ast.Raise):
            return None
        lines = _after(left, lines)
    elif line := syntax_error_line(python):  # so nothing has run
        lines = _without_unreadable(lines, line)
    else:
        return None

    rest = parse("\n".join(lines))
    if not rest or not rest.body:
        return None
    for node in rest.body:
        if (names := names_in([node])) and not names.bound.isdisjoint(answers):
            _blank(lines, _first(node), _last(node))
    skipped = source[: len(source) - len(source.lstrip())].count("\n")  # IPython drops these
    return Rest(line + skipped, "#\n" * skipped + "\n".join(lines))


def _failed_line(lines: Sequence[str], reply: dict[str, Any]) -> int | None:
    if reply.get("ename") == "UsageError":  # a magic's, which comes without a traceback
        return next((n for n, line in enumerate(lines, 1) if ".run_line_magic(" in line), None)
    traceback = _COLOR.sub("", "\n".join(map(str, reply.get("traceback", []))))
    # Of chained exceptions, only the last has to start in this cell.
    frame = _FRAME.search(_CHAINED.split(traceback)[-1])
    return int(frame[1]) if frame else None


def _after(statements: list[ast.stmt], lines: list[str]) -> list[str]:
    """The lines below the first statement, and what shares a line or an `import` with it."""
    failed, *others = statements
    end, beside = _last(failed), list[ast.stmt]()
    if isinstance(failed, ast.Import | ast.ImportFrom) and len(failed.names) > 1:
        del failed.names[0]
        beside.append(failed)
    for node in others:
        if node.lineno == end:
            beside.append(node)
            end = _last(node)
    return ["#"] * (end - 1) + ["; ".join(map(ast.unparse, beside)) or "#"] + lines[end:]


def _without_unreadable(lines: list[str], line: int) -> list[str]:
    """The lines without each top-level statement that has a syntax error, the first at `line`."""
    for _ in range(MOST_FAILING_LINES):
        first = last = min(line, len(lines))
        while first > 1 and _CONTINUES.match(lines[first - 1]):
            first -= 1
        while last < len(lines) and _CONTINUES.match(lines[last]):
            last += 1
        _blank(lines, first, last)
        if not (line := syntax_error_line("\n".join(lines))):
            break
    return lines


def _blank(lines: list[str], first: int, last: int) -> None:
    lines[first - 1 : last] = ["#"] * (last - first + 1)


def _first(node: ast.stmt) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])


def _last(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno
