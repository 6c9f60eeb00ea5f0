"""Which of a master's cells depend on a solution, judged by the names that they use.

A name is derived from a solution if an answer cell defines it, or if a statement that uses a
derived name binds it or may change its value. A function counts as using the names in its body,
as they stand when it is called.
"""

import ast
import re
from collections.abc import Iterable, Iterator

from nbformat import NotebookNode
from nbgrader.utils import is_grade, is_solution

from ddpgrade.classroom.autograde.parsing import as_python, names_in, parse


def dependent_cells(cells: Iterable[NotebookNode]) -> set[str]:
    """The ids of the answers, the tests, and every code cell whose output a solution may affect."""
    names, found, unreadable = _Names(), set[str](), False
    for cell in cells:
        if cell.cell_type != "code":
            continue
        tree = parse(as_python(cell.source))
        secret = is_solution(cell) or is_grade(cell)
        # If an answer's names can't be told, any later cell may use them.
        unreadable |= tree is None and (secret or bool(found))
        derived = [names.follow(node, is_solution(cell)) for node in (tree.body if tree else [])]
        # A magic's code is in a string, where its names can't be followed.
        in_magic = "get_ipython()" in as_python(cell.source) and names.mentioned_in(cell.source)
        if secret or unreadable or in_magic or any(derived):
            found.add(cell.id)
    return found


class _Names:
    """The notebook's globals, as its statements run in order."""

    def __init__(self) -> None:
        self._derived: set[str] = set()
        self._imported: set[str] = set()
        self._called_later: dict[str, set[str]] = {}  # the names that a value's code reads

    def follow(self, statement: ast.stmt, is_answer: bool) -> bool:
        """Take in the next statement, and say whether it depends on a solution."""
        names = names_in([statement])
        if names is None:
            return True
        bound = names.bound | names.bound_inside
        if isinstance(statement, ast.Import | ast.ImportFrom):
            self._imported |= bound
            self._derived -= bound
            return False

        derived = is_answer or self._reaches_solution(_inputs([statement]))
        has_code = any(isinstance(n, ast.FunctionDef | ast.Lambda) for n in ast.walk(statement))
        self._called_later |= {name: set(names.read if has_code else ()) for name in bound}
        self._imported -= bound
        if derived:
            self._derived |= bound | (set(_changed(statement)) - self._imported)
        elif isinstance(statement, ast.Assign | ast.FunctionDef | ast.ClassDef):
            self._derived -= names.bound  # a branch or a loop might not have replaced it
        return derived

    def mentioned_in(self, source: str) -> bool:
        return self._reaches_solution(re.findall(r"\w+", source))

    def _reaches_solution(self, read: Iterable[str]) -> bool:
        reached = list(read)
        for name in reached:
            reached.extend(self._called_later.get(name, set()) - set(reached))
        return not self._derived.isdisjoint(reached)


def _inputs(statements: list[ast.stmt]) -> set[str]:
    """The names that these statements read, unless they have surely assigned them first."""
    read: set[str] = set()
    assigned: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.For):
            variables = {n.id for n in ast.walk(statement.target) if isinstance(n, ast.Name)}
            read |= (_inputs(statement.body) - variables) - assigned
            read |= _named_in([statement.iter, *statement.orelse]) - assigned
        elif names := names_in([statement]):
            read |= set(names.read) - assigned
            assigned |= names.bound if isinstance(statement, ast.Assign) else set()
        else:  # with a `break`, it doesn't compile by itself
            read |= _named_in([statement]) - assigned
    return read


def _named_in(nodes: list[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _changed(node: ast.AST) -> Iterator[str]:
    """The variables that a statement may change in place, as in `a[0] = x` or `a.append(x)`."""
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield from _owner(node)
        case ast.Expr(value=ast.Call(func=ast.Attribute() as method)):
            yield from _owner(method)
    for child in ast.iter_child_nodes(node):
        yield from _changed(child)


def _owner(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.Name(id=name):
            yield name
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Call(func=inner):
            yield from _owner(inner)
