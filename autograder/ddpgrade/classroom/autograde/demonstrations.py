"""Which of a lesson's demonstrations grading may leave out without changing a score.

A cell runs whole or not at all. Only the lesson's own, unchanged cells are left out, of two kinds:

- Closing cells stand below every answer, test and cell of the student's. Even when they are run,
  every score is settled before them.
- Display cells define functions, launch them, and print or draw the result. Ranks work on copies,
  so such a cell leaves nothing behind but its names and its ranks' files. It is left out only if no
  cell that runs mentions one of those names, seems to use files, or looks names up indirectly.

If any cell isn't plain Python, every cell runs.
"""

import ast
import builtins
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ddpgrade.classroom.autograde.parsing import names_in, parse

# All that a display cell may call in the notebook's own process, besides ddplab.plots.
_HARMLESS_BUILTINS = frozenset({"print", "len", "range", "round", "sum", "zip", "enumerate"})
_HARMLESS_IMPORTS = {
    "ddplab": {"launch", "expect_failure"},
    "ddplab.quiz": {"practice"},
    "ddpgrade": {"hint"},
}
# Code that uses these can reach a variable or a cell without naming it.
_INDIRECT = re.compile(
    r"globals|locals|vars|dir|exec|get_ipython|In|Out|_+|_[io]\w?|_i?\d+|__import__|__main__"
    r"|sys|gc|inspect|importlib|builtins|linecache|IPython|__builtins__|\w+_globals_*"
)
# Code with one of these in a function's or a module's name may use files.
_FILES = re.compile(
    r"open|load|read|path|file|dir|folder|glob$|walk|fromtxt|memmap|shutil|subprocess|system"
    r"|^spawn|^stat$|^access$|^torchrun|dbm|shelve|sqlite",
    re.IGNORECASE,
)
_NOT_FILES = re.compile(r"DataLoader|load_state_dict|ready|.*thread.*|profile.*", re.IGNORECASE)
# Any other module may be the student's own, or one that a demonstration wrote.
_LIBRARIES = {"torch", "numpy", "matplotlib", "sklearn", "ddplab", "ddpgrade"}


@dataclass(frozen=True)
class Plan:
    """How to run a notebook's code cells, which are given by their positions."""

    closing: int  # the first closing cell
    skippable: frozenset[int]


@dataclass(frozen=True)
class _Cell:
    tree: ast.Module
    in_ranks: bool  # a `%%ranks` cell
    reads: frozenset[str]
    binds: frozenset[str]

    @property
    def mentions(self) -> frozenset[str]:
        return self.reads | self.binds


def plan(sources: Sequence[str], unchanged: Collection[int]) -> Plan:
    """`unchanged` are the cells that are the lesson's own, and neither an answer nor a test."""
    cells = [cell for cell in map(_read, sources) if cell]
    if len(cells) < len(sources):
        return Plan(len(cells), frozenset())
    closing = _first_closing(cells, unchanged)
    skippable = _unnoticed_displays(cells[:closing], unchanged)
    return Plan(closing, frozenset([*skippable, *range(closing, len(cells))]))


def _first_closing(cells: Sequence[_Cell], unchanged: Collection[int]) -> int:
    """The place below the student's cells, the tests, and any helper that these take from below."""
    used = _union(cell.reads for index, cell in enumerate(cells) if index not in unchanged)
    closing = 0
    for index, cell in enumerate(cells):
        if index not in unchanged or cell.binds & used:
            closing = index + 1
        used -= cell.binds
    return closing


def _unnoticed_displays(cells: Sequence[_Cell], unchanged: Collection[int]) -> set[int]:
    """The display cells whose absence no other cell can tell."""
    harmless = _harmless_functions(cells)
    students = _union(cell.binds for index, cell in enumerate(cells) if index not in unchanged)
    left_out = {
        index
        for index, cell in enumerate(cells)
        if index in unchanged and _only_displays(cell, harmless) and not cell.mentions & students
    }
    while True:
        running = {index: cell for index, cell in enumerate(cells) if index not in left_out}
        mentioned = _union(cell.mentions for cell in running.values())
        needed = {index for index in left_out if cells[index].binds & mentioned}
        if not needed:
            break
        left_out -= needed

    imported = {alias.asname or alias.name for cell in cells for alias in _aliases(cell.tree)}
    own = _union(cell.binds for cell in cells) - {name.partition(".")[0] for name in imported}
    own -= vars(builtins).keys()
    if any(_sees_beyond_names(cell, own, index in unchanged) for index, cell in running.items()):
        return set()
    return left_out


def _union(sets: Iterable[frozenset[str]]) -> set[str]:
    return set[str]().union(*sets)


def _aliases(node: ast.AST) -> Iterator[ast.alias]:
    return (each for each in ast.walk(node) if isinstance(each, ast.alias))


def _read(source: str) -> _Cell | None:
    """None if the cell's names can't be told: it has a magic, a syntax error or `import *`."""
    first, _, rest = source.partition("\n")
    in_ranks = first.startswith("%%ranks ")
    tree = parse(rest if in_ranks else source)
    names = tree and names_in(tree.body)
    if not tree or not names:
        return None
    if any(alias.name == "*" for alias in _aliases(tree)):
        return None
    # Nothing comes back from `%%ranks` but the run, under the name after `--as`.
    kept = frozenset(re.findall(r"--as\W+(\w+)", first))
    binds = kept if in_ranks else names.bound | names.bound_inside
    return _Cell(tree, in_ranks, frozenset(names.read), binds)


def _harmless_functions(cells: Sequence[_Cell]) -> set[str]:
    """The names that mean a harmless function throughout the notebook."""
    harmless, rebound = set(_HARMLESS_BUILTINS), set[str]()
    for cell in cells:
        if cell.in_ranks:
            rebound |= cell.binds
            continue
        for node in cell.tree.body:
            names = names_in([node])
            bound = names.bound | names.bound_inside if names else cell.binds
            imported = _harmless_imports(node)
            harmless |= imported
            rebound |= bound - imported
    return harmless - rebound


def _harmless_imports(node: ast.stmt) -> set[str]:
    if not isinstance(node, ast.ImportFrom) or not node.module:
        return set()
    names = {alias.name for alias in node.names if not alias.asname}
    if node.module.startswith("ddplab.plots."):
        return {name for name in names if name.startswith("draw_")}
    return names & _HARMLESS_IMPORTS.get(node.module, set())


def _only_displays(cell: _Cell, harmless: set[str]) -> bool:
    """Whether the cell calls only harmless functions, and touches only values of its own."""
    if cell.in_ranks:
        return True
    # Its own functions are for ranks: a plot that was handed one would call it here.
    functions = {node.name for node in ast.walk(cell.tree) if isinstance(node, ast.FunctionDef)}
    off_limits = (cell.reads - cell.binds - harmless) | functions
    for node in _evaluated(cell.tree):
        match node:
            case ast.Call(func=ast.Name(id=function)) if function in harmless:
                pass
            case ast.ImportFrom(names=names) if len(_harmless_imports(node)) == len(names):
                pass
            case ast.Call() | ast.Import() | ast.ImportFrom() | ast.ClassDef() | ast.AugAssign():
                return False
            case ast.Attribute(ctx=context) | ast.Subscript(ctx=context):
                if not isinstance(context, ast.Load):
                    return False
            case ast.FunctionDef(decorator_list=[_, *_]) | ast.AsyncFunctionDef():
                return False
            case ast.Name(id=name) if name in off_limits:
                return False
    return True


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """What the notebook's own process evaluates: no function's body, nor a name sent to ranks."""
    yield node
    elsewhere: Sequence[ast.AST] = []
    match node:
        case ast.FunctionDef():
            elsewhere = node.body
        case ast.Call(func=ast.Name(id="launch")):
            elsewhere = [argument for argument in node.args if isinstance(argument, ast.Name)]
    for child in ast.iter_child_nodes(node):
        if child not in elsewhere:
            yield from _evaluated(child)


def _sees_beyond_names(cell: _Cell, own: set[str], is_lessons: bool) -> bool:
    """Whether the cell may use a file, or a variable that it doesn't name.

    `own` are the notebook's own functions and variables, whose names say nothing about that.
    """
    words = set(cell.reads - own)
    for node in ast.walk(cell.tree):
        if isinstance(node, ast.Attribute):
            words.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*filter(None, [getattr(node, "module", None)]), alias.name]
                parts = ".".join(path).split(".")
                if parts[0] not in _LIBRARIES | sys.stdlib_module_names:
                    return True
                # The lesson imports for its demonstrations too, so a name counts where it is used.
                if not (is_lessons and node in cell.tree.body):
                    words.update(parts)
                elif alias.asname:
                    words.add(parts[-1])
    return "eval" in cell.reads or any(  # as an attribute, it is `model.eval`
        _INDIRECT.fullmatch(word) or (_FILES.search(word) and not _NOT_FILES.fullmatch(word))
        for word in words
    )
