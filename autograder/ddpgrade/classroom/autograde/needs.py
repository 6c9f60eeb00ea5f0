"""Which of a lesson's own statements a score can depend on. When in doubt, it can."""

import ast
import re
from collections.abc import Collection, Sequence

from ddpgrade.classroom.autograde.statements import (
    DEFINITIONS,
    IMPORTS,
    Statement,
    only,
    statements,
)

# Code that uses one of these can reach a name without writing it.
_INDIRECT = re.compile(r"(?<![\w.])(globals|locals|vars|eval|exec)\b\s*\(|__main__|user_ns")
# Setting these up has effects that no name shows.
_AMBIENT = frozenset({"os", "sys"})
# Calls that change a module, as `torch.set_default_dtype` does and `torch.save` doesn't.
_SETTER = re.compile(
    r"seed|^(set|use|add|enable|disable|register|insert|append|extend|update|pop|ch|put|mk|make)"
)


def prune(sources: Sequence[str], optional: Collection[int]) -> list[str]:
    """The cells, with the optional ones cut down to what the others need."""
    cells = [statements(source) for source in sources]
    needed = set(_AMBIENT)
    waiting: list[Statement] = []
    for index, (source, cell) in enumerate(zip(sources, cells, strict=True)):
        if cell is None:  # IPython's syntax, or none at all
            needed.update(re.findall(r"\w+", source))
        elif index in optional:
            waiting += cell
        else:
            needed |= _inputs(cell)

    everything = [statement for cell in cells for statement in cell or []]
    code = (*IMPORTS, *DEFINITIONS)
    data = {name for each in everything if not isinstance(each.node, code) for name in each.binds}
    definitions = [each for each in everything if isinstance(each.node, DEFINITIONS)]
    changes = {each: _may_change(each, data, definitions) for each in waiting}
    kept = {each for each in waiting if _is_unaccountable(each.node)}
    while True:
        needed.update(*(each.reads for each in kept))
        if not (more := {each for each in waiting if changes[each] & needed} - kept):
            break
        kept |= more
    pruned = [
        only(source, [each.node for each in cell if each in kept])
        if index in optional and cell is not None
        else source
        for index, (source, cell) in enumerate(zip(sources, cells, strict=True))
    ]
    return list(sources) if any(map(_INDIRECT.search, pruned)) else pruned


def _inputs(cell: Sequence[Statement]) -> set[str]:
    """What a cell takes from other cells."""
    inputs: set[str] = set()
    own: set[str] = set()
    for statement in cell:
        later = isinstance(statement.node, DEFINITIONS)  # by then, a name may be rebound
        inputs |= statement.reads if later else statement.reads - own
        if isinstance(statement.node, ast.Assign):
            own |= statement.binds
    return inputs


def _may_change(statement: Statement, data: set[str], definitions: list[Statement]) -> set[str]:
    node = statement.node
    if isinstance(node, (*DEFINITIONS, ast.Pass)) and not getattr(node, "decorator_list", None):
        return set(statement.binds)
    # Any value that it can reach, through the notebook's functions too, it may change in place.
    reached = set(statement.reads)
    changed = set(statement.binds)
    while called := [each for each in definitions if each.binds & reached and each.reads - reached]:
        reached.update(*(each.reads for each in called))
    for definition in definitions:
        if definition.binds & reached and len(definition.binds) > 1:  # it declares a global
            changed |= definition.binds
    # So may `torch.manual_seed(0)` a module, and `Model.width = 3` a class.
    for each in ast.walk(node):
        if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call):
            owner = _owner(each.value.func)
            own = any(owner & definition.binds for definition in definitions)
            if own or _SETTER.search(getattr(each.value.func, "attr", "")):
                changed |= owner
        elif isinstance(getattr(each, "ctx", None), ast.Store):
            changed |= _owner(each)
    return changed | reached & data


def _owner(node: ast.AST) -> set[str]:
    """`a`, for `a.b[c].d`. A bare name has none."""
    root = node
    while isinstance(root, ast.Attribute | ast.Subscript):
        root = root.value
    return {root.id} if isinstance(root, ast.Name) and root is not node else set()


def _is_unaccountable(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and (
        node.module == "__future__" or node.names[0].name == "*"
    )
