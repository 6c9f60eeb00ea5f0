"""Noticing that the kernel holds an older answer than the notebook shows.

A cell that fails leaves its earlier definitions in place, and a check would go on passing them.
"""

import ast
import difflib
import inspect
import linecache
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from ddpgrade.checking.verdict import CheckFailed
from ddplab.display import watched_shell

_FILE = "<earlier cell>"
_ALIKE = 0.8  # a cell that doesn't parse counts as a version of one that it resembles this much


# The student has seen these warnings already, when the cell ran.
warnings.filterwarnings("ignore", module=_FILE)


def refuse_old_definitions(exercise: str, definitions: Iterable[Any]) -> None:
    """Raise `CheckFailed` if a later cell tried to define one of these again, and failed."""
    if not (shell := watched_shell()):
        return
    for definition in definitions:
        name = getattr(definition, "__name__", "")
        if shell.user_ns.get(name) is not definition or not (cells := _cells_of(definition)):
            continue
        for number, source, tree in _history():
            # Under a magic such as %%capture, the history holds the cell as a string.
            if any(cell == source or repr(cell)[1:-1] in source for cell in cells):
                break
            if _defines(name, source, tree, cells[0]):
                raise _failure(exercise, name, number)


def refuse_old_value(question: str) -> None:
    """Raise `CheckFailed` if the latest cell that sets this variable has a syntax error."""
    for number, source, tree in _history() if watched_shell() else ():
        if re.search(rf"(?m)^\s*{re.escape(question)}\s*=", source):
            if tree is None:
                raise _failure(question, question, number)
            return


def _failure(task: str, name: str, number: int) -> CheckFailed:
    return CheckFailed(
        task,
        "not passed, since only your old definition could be checked.",
        f"Cell {number} failed before it had defined `{name}`, so the kernel still holds the "
        "version from before.",
        "Mend that cell and run it. Then run this check again.",
        kind="unusable",
    )


def _history() -> Iterator[tuple[int, str, ast.Module | None]]:
    """The cells that were run, latest first, each with its syntax tree if it parses."""
    sources = watched_shell().history_manager.input_hist_parsed
    for number, source in reversed(list(enumerate(sources))):
        try:
            tree = ast.parse(source, _FILE)
        except (SyntaxError, ValueError):
            tree = None
        yield number, source.strip(), tree


def _defines(name: str, source: str, tree: ast.Module | None, earlier: str) -> bool:
    if tree is not None:
        kinds = (ast.FunctionDef, ast.ClassDef)
        return any(isinstance(node, kinds) and node.name == name for node in tree.body)
    if re.search(rf"(?m)^\s*(def|class)\s+{re.escape(name)}\b", source):
        return True
    return difflib.SequenceMatcher(None, source.split(), earlier.split()).ratio() >= _ALIKE


def _cells_of(definition: Any) -> list[str]:
    """The source of the cell that a function came from, or of those of a class's methods."""
    parts = vars(definition).values() if inspect.isclass(definition) else [definition]
    functions = map(inspect.unwrap, filter(inspect.isfunction, parts))
    files = (each.__code__.co_filename for each in functions if inspect.isfunction(each))
    cells = filter(watched_shell().compile.format_code_name, files)
    return ["".join(linecache.getlines(file)).strip() for file in cells]
