"""A master's solutions, each with its tests and with the earlier code that it needs."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from ddpgrade.classroom.autograde.parsing import names_in, parse


@dataclass(frozen=True)
class CheckCall:
    """A test cell's `check(exercise, answer, **options)`. Only a hidden test has options."""

    exercise: str
    answer: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Solution:
    """An answer cell. `setup` defines what it uses, and `tests` has the visible ones first."""

    id: str
    source: str
    setup: str
    tests: tuple[CheckCall, ...]

    def namespace(self, source: str) -> dict[str, Any]:
        """The notebook's variables, had the cell held `source`."""
        namespace: dict[str, Any] = {"__name__": "__main__"}
        for file, code in (("<earlier cells>", self.setup), (f"<{self.id}>", source)):
            linecache.cache[file] = (0, None, code.splitlines(keepends=True), file)  # for verdicts
            exec(compile(code, file, "exec"), namespace)
        return namespace


def solutions_in(master: Path) -> list[Solution]:
    """The answer cells that `check` tests, which leaves out the questions."""
    earlier: list[ast.stmt] = []
    found: list[tuple[str, str, str, list[CheckCall]]] = []
    for cell in nbformat.read(master, as_version=4).cells:
        if cell.cell_type != "code" or not (tree := parse(cell.source)):
            continue
        role = cell.metadata.get("nbgrader", {})
        if role.get("solution"):
            found.append((role["grade_id"], cell.source, _needed(tree.body, earlier), []))
        elif role.get("grade") and found:
            found[-1][-1].extend(_check_calls(tree))
        earlier += tree.body
    return [
        Solution(id, source, setup, tuple(sorted(tests, key=lambda test: bool(test.options))))
        for id, source, setup, tests in found
        if tests
    ]


def _check_calls(tree: ast.Module) -> Iterator[CheckCall]:
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="check"), args=[exercise, answer], keywords=keywords):
                options = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                yield CheckCall(ast.literal_eval(exercise), ast.unparse(answer), options)


def _needed(cell: list[ast.stmt], earlier: list[ast.stmt]) -> str:
    """The imports in `earlier`, and its statements that define what `cell` uses, however deeply."""
    names = names_in(cell)
    wanted = set(names.read) - names.bound if names else set()
    needed: list[ast.stmt] = []
    for statement in reversed(earlier):
        names = names_in([statement])
        if isinstance(statement, ast.Import | ast.ImportFrom):
            needed.append(statement)
            wanted -= names.bound if names else set()
        elif names and names.bound & wanted:
            needed.append(statement)
            wanted = (wanted - names.bound) | set(names.read)
    return ast.unparse(ast.Module(needed[::-1], []))
