"""A cell's statements, and the names that each of them binds and reads."""

import ast
import gc
import re
import symtable
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

IMPORTS = (ast.Import, ast.ImportFrom)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PARSING = threading.Lock()


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]  # globals, by the bodies of its functions too


def parse(source: str) -> ast.Module | None:
    # Some CPythons, such as 3.11.7, raise SystemError if another thread parses while a tree is
    # being built (gh-106905). Only a garbage collection can let another thread in at that point.
    with _PARSING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        finally:
            if collecting:
                gc.enable()


def bound_names(source: str) -> set[str]:
    """The functions, classes and variables that a cell defines. Imports aren't its own."""
    own = (each for each in statements(source) or [] if not isinstance(each.node, IMPORTS))
    return {name for statement in own for name in statement.binds}


def definitions_only(source: str) -> str:
    """A cell without what could hang or crash: its imports, definitions and plain values."""
    tree = parse(source)
    return only(source, [node for node in tree.body if _is_inert(node)]) if tree else ""


def statements(source: str) -> list[Statement] | None:
    if source.startswith("%%ranks "):  # it works on copies, and hands back at most its run
        whole = ast.Pass(lineno=1, end_lineno=source.count("\n") + 1)
        run = re.findall(r"--as[ =]+(\w+)", source.partition("\n")[0])
        return [Statement(whole, frozenset(run), frozenset(re.findall(r"\w+", source)))]
    tree = parse(source)
    if tree is None:
        return None
    if any(a.end_lineno == b.lineno for a, b in zip(tree.body, tree.body[1:], strict=False)):
        return None  # statements that share a line can't be told apart by lines
    try:
        return [_statement(node) for node in tree.body]
    except (SyntaxError, RecursionError):
        return None


def only(source: str, nodes: Sequence[ast.stmt]) -> str:
    """Only these statements, each on the lines it had."""
    wanted: set[int] = set()
    for node in nodes:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        wanted.update(range(first, (node.end_lineno or first) + 1))
    lines = re.split(r"\r\n?|\n", source)
    return "\n".join(line if n in wanted else "" for n, line in enumerate(lines, 1)).rstrip()


def _statement(node: ast.stmt) -> Statement:
    top = symtable.symtable(ast.unparse(node), "cell", "exec")
    inner = [symbol for table in _nested(top) for symbol in table.get_symbols()]
    symbols = [*top.get_symbols(), *(symbol for symbol in inner if symbol.is_global())]
    binds = {
        symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()
    }
    reads = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    return Statement(node, frozenset(binds), frozenset(reads | _updated(node)))


def _updated(node: ast.stmt) -> set[str]:
    """`total += 1` reads `total`, which the symbol table doesn't say."""
    if isinstance(node, DEFINITIONS):
        return set()
    targets = (each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign))
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _nested(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    for child in table.get_children():
        yield child
        yield from _nested(child)


def _is_inert(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return not any(isinstance(each, ast.Call | ast.comprehension) for each in ast.walk(node))
    return isinstance(node, (*IMPORTS, *DEFINITIONS))
