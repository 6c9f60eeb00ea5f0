"""Reading a cell's Python without running it: its syntax tree, its names and its definitions."""

import ast
import contextlib
import gc
import re
import threading
import warnings

from IPython.core.inputtransformer2 import TransformerManager

from ddplab.launcher.global_names import GlobalNames, global_names

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
_PARSING = threading.Lock()
_FILE = "<graded cell>"
_LONGEST_WITH_MAGICS = 100_000  # characters; IPython reads the whole cell again for each magic

# The compiler's warnings about a student's code belong in the cell's output, where they appear too.
warnings.filterwarnings("ignore", module=_FILE)


def parse(source: str) -> ast.Module | None:
    """The syntax tree, or None if the cell isn't plain Python."""
    tree = _parse(source)
    return tree if isinstance(tree, ast.Module) else None


def syntax_error_line(source: str) -> int:
    """The line of the first syntax error, or 0."""
    return getattr(_parse(source), "lineno", None) or 0


def as_python(source: str) -> str:
    """A cell as IPython runs it: its magics are calls, and it starts at its first full line."""
    if len(source) <= _LONGEST_WITH_MAGICS:
        with contextlib.suppress(RuntimeError, *_NOT_PYTHON):
            return TransformerManager().transform_cell(source)
    return source


def _parse(source: str) -> ast.Module | Exception:
    # Some CPythons, such as 3.11.7, raise SystemError if another thread parses while a tree is
    # being built (gh-106905). Only a garbage collection can let another thread in at that point.
    with _PARSING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source, _FILE)
        except _NOT_PYTHON as error:
            return error
        finally:
            if collecting:
                gc.enable()


def names_in(statements: list[ast.stmt]) -> GlobalNames | None:
    """The globals that these statements use, or None if they don't compile."""
    try:
        with _PARSING:
            module, flags = ast.Module(statements, []), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            code = compile(module, _FILE, "exec", flags, dont_inherit=True)
    except _NOT_PYTHON:
        return None
    return global_names(code)


def defined_names(source: str) -> frozenset[str]:
    """The functions, classes and variables that a cell defines. Imports don't count."""
    tree = parse(source) or parse(as_python(source))
    names = tree and names_in([node for node in tree.body if not isinstance(node, _IMPORTS)])
    return names.bound | names.bound_inside if names else frozenset()


def definitions_only(source: str) -> str:
    """A cell without what could hang or crash: its imports, definitions and plain values.

    Each stays on its line, so that a traceback points to the right place.
    """
    if not (tree := parse(source)):
        tree = parse(source := as_python(source))
    wanted: set[int] = set()
    for node in filter(_is_definition, tree.body if tree else []):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        wanted.update(range(first, (node.end_lineno or first) + 1))
    lines = re.split(r"\r\n?|\n", source)
    return "\n".join(line if n in wanted else "" for n, line in enumerate(lines, 1)).rstrip()


def _is_definition(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return not any(isinstance(each, ast.Call | ast.comprehension) for each in ast.walk(node))
    return isinstance(node, (*_IMPORTS, *_DEFINITIONS))
