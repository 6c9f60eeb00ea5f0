"""Take functions out of a notebook, as the text of a script that needs no notebook."""

import ast
import copy
import inspect
import itertools
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddplab.course.folders import is_instructors
from ddplab.display import shell, show_note
from ddplab.launcher.global_names import global_names

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


@dataclass(frozen=True)
class _Statement:
    """An import, a definition or an assignment at the top level of a cell that has run."""

    cell: str
    text: str
    is_import: bool
    binds: frozenset[str]
    reads: tuple[str, ...]


def source_of(*functions: Callable[..., Any]) -> str:
    """These functions, below the imports, functions, classes and constants that they use."""
    if shell() is None:
        raise RuntimeError("source_of reads a notebook's cells, so it works only in a notebook.")
    namespace, statements = shell().user_ns, list(_statements())
    chosen: list[_Statement] = []
    visited: set[str] = set()

    def take(name: str, used_in: str | None) -> None:
        if name in visited or name not in namespace or name.startswith("__"):
            return
        visited.add(name)
        found = [each for each in statements if name in each.binds]
        if not found:
            raise ValueError(
                f"The script would need `{name}`, and no cell sets it by an import, a definition "
                "or an assignment at its top level. Define it that way, beside what uses it."
            )
        # Every version of a cell that has run is still here, and a function knows its own.
        code = getattr(inspect.unwrap(namespace[name]), "__code__", None)
        home = code.co_filename if code else used_in
        latest = ([each for each in found if each.cell == home] or found)[-1]
        for other in latest.reads:
            take(other, latest.cell)
        # `import torch` and `import torch.multiprocessing` bind one name, and both may be needed.
        parts = [each for each in found if each.text.startswith(f"import {name}.")]
        chosen.extend([latest, *(each for each in parts if " as " not in each.text)])

    for function in functions:
        take(function.__name__, None)
    imports = {each.text for each in chosen if each.is_import}
    head = "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    body = dict.fromkeys(each.text for each in chosen if not each.is_import)
    return "\n\n\n".join(filter(None, [head, *body])) + "\n"


def _statements() -> Iterator[_Statement]:
    for cell in filter(shell().compile.format_code_name, list(linecache.cache)):
        lines = linecache.getlines(cell)
        if lines[:1] == ["# %%ranks\n"]:  # it ran in the ranks, and set nothing here
            continue
        try:
            nodes = ast.parse("".join(lines)).body
        except SyntaxError:
            continue
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    single = copy.copy(node)
                    single.names = [alias]
                    bound = alias.asname or alias.name.partition(".")[0]
                    yield _Statement(cell, ast.unparse(single), True, frozenset([bound]), ())
            elif isinstance(node, _DEFINITIONS):
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
                text = "".join(lines[first - 1 : node.end_lineno]).rstrip()
                try:
                    names = global_names(compile(text, cell, "exec", dont_inherit=True))
                except SyntaxError:  # one that only the compiler finds; that cell never ran
                    continue
                reads = (*names.read, *sorted(names.bound_inside))
                yield _Statement(cell, text, False, names.bound, reads)


def keep(file: Path) -> None:
    """Copy `file` into the working folder, under a new name if another file has its own."""
    if is_instructors(Path.cwd()):
        show_note(f"{file.name} isn't kept in the course's own folders, which go to students.")
        return
    content = file.read_bytes()
    numbered = (f"{file.stem}_{number}{file.suffix}" for number in itertools.count(2))
    for target in map(Path, itertools.chain([file.name], numbered)):
        try:
            with target.open("xb") as new:
                new.write(content)
        except FileExistsError:
            if not target.is_file() or target.read_bytes() != content:
                continue
        show_note(f"Kept `{target}` beside this notebook.")
        return
