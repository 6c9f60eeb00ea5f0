"""Letting a check run on its own after a restart.

Before a check's cell runs, whatever it needs and the kernel lacks is defined from the saved
notebook: the answer, and the imports, helpers and values that it uses. Nothing else is run, and
nothing that the kernel holds is replaced.
"""

import ast
import builtins
import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from ddplab.analysis.words import listed
from ddplab.course.outline import Cell, read_cells
from ddplab.display import show_note, watched_shell
from ddplab.launcher.global_names import global_names

_CHECK_CELL = re.compile(r"(?m)^check(_answer)?\(")
_IMPORTS = (ast.Import, ast.ImportFrom)


@dataclass(frozen=True)
class _Statement:
    """A statement at the top level of a saved cell. It `changes` the x of `x.y = ...`."""

    node: ast.stmt
    cell: Cell
    binds: frozenset[str]
    changes: frozenset[str]
    reads: tuple[str, ...]


def register(shell: Any) -> None:
    """Watch for checks' cells, starting with the one that is importing this."""
    shell.events.register("pre_run_cell", lambda cell: _before(cell.raw_cell))
    _before(shell.kernel.get_parent()["content"].get("code", ""))


def _before(source: str) -> None:
    shell = watched_shell()
    if not shell or not _CHECK_CELL.search(source):
        return
    try:
        names = global_names(compile(shell.transform_cell(source), "<check>", "exec"))
    except SyntaxError:
        return
    if not (wanted := _missing(set(names.read) - names.bound, shell.user_ns)):
        return
    cells = read_cells(_notebook(shell)) or []
    end = next((n for n, cell in enumerate(cells) if cell.text == source), len(cells))
    statements = [each for cell in cells[:end] for each in _statements(cell, shell)]
    _run(_needed(wanted, statements, shell.user_ns), shell)


def _notebook(shell: Any) -> Path:
    """The file that Jupyter's server has named, or else the lesson in the kernel's folder."""
    folder, named = Path(shell.starting_dir), str(shell.user_ns.get("__session__", ""))
    return folder / (Path(named).name if named.endswith(".ipynb") else f"{folder.name}.ipynb")


def _missing(names: Iterable[str], namespace: dict[str, Any]) -> set[str]:
    """Those of `names`, and of the globals that their code uses, that the kernel lacks."""
    found = list(names)
    for name in found:
        for code in _own_code(namespace.get(name), namespace):
            found += [other for other in global_names(code).read if other not in found]
    return {name for name in found if name not in namespace and not hasattr(builtins, name)}


def _own_code(value: Any, namespace: dict[str, Any]) -> Iterator[CodeType]:
    """The notebook's code in a function, or in a class and its bases."""
    classes = value.__mro__ if inspect.isclass(value) else ()
    for part in [value, *(part for each in classes for part in vars(each).values())]:
        part = part.fget if isinstance(part, property) else part
        if inspect.isfunction(part) or isinstance(part, staticmethod | classmethod):
            function = inspect.unwrap(part)  # type: ignore[arg-type]
            if getattr(function, "__globals__", None) is namespace:
                yield function.__code__


def _statements(cell: Cell, shell: Any) -> Iterator[_Statement]:
    """None, if the cell doesn't compile."""
    try:
        nodes = ast.parse(shell.transform_cell(cell.text)).body if cell.kind == "code" else []
        codes = [compile(ast.Module([node], []), "<saved cell>", "exec") for node in nodes]
    except (SyntaxError, ValueError):
        return
    for node, names in zip(nodes, map(global_names, codes), strict=True):
        targets = node.targets if isinstance(node, ast.Assign) else []
        changed = (n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name))
        yield _Statement(node, cell, names.bound, frozenset(changed) - names.bound, names.read)


def _needed(
    wanted: set[str], statements: list[_Statement], namespace: dict[str, Any]
) -> list[_Statement]:
    """The statements that give these names their last values, in the notebook's order."""
    chosen: set[int] = set()
    pending = [(name, len(statements)) for name in wanted]
    for name, end in pending:
        binders = [n for n in range(end) if name in statements[n].binds]
        if not binders:
            continue
        # `import torch` and `import torch.distributed` bind one name, and both may be needed.
        found = {n for n in binders if isinstance(statements[n].node, ast.Import)} | {binders[-1]}
        found |= {n for n in range(binders[-1], end) if name in statements[n].changes}
        for n in found - chosen:
            chosen.add(n)
            # A function may use what is defined below it.
            is_code = isinstance(statements[n].node, ast.FunctionDef | ast.ClassDef)
            for other in _missing(statements[n].reads, namespace):
                pending += [(other, n), *[(other, len(statements))] * is_code]
    return [statements[n] for n in sorted(chosen)]


def _run(statements: list[_Statement], shell: Any) -> None:
    held, restored = dict(shell.user_ns), []
    try:
        for each in statements:
            label = each.cell.marks.get("grade_id", "above")  # a verdict says "Cell above, line 3"
            file = shell.compile.cache(shell.transform_cell(each.cell.text), label)
            exec(compile(ast.Module([each.node], []), file, "exec"), shell.user_ns)
            if not isinstance(each.node, _IMPORTS):
                restored += [f"`{name}`" for name in sorted(each.binds - held.keys())]
    except Exception as error:
        line = ast.unparse(each.node).partition("\n")[0]
        show_note(
            f"Run the cells above this check first.\nIt needs `{line}` from there, which raised "
            f"{type(error).__name__}: {error}",
            "caution",
        )
        return
    finally:
        shell.user_ns.update({n: held[n] for each in statements for n in each.binds & held.keys()})
    if restored:
        show_note(
            f"This kernel hadn't run {listed(dict.fromkeys(restored))} yet, so the check uses the "
            "notebook as it was last saved. If you have edited it since, run your cell first."
        )
