"""The mutants of an answer cell: copies with one small change between its solution markers."""

import ast
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


def _both_ways(*pairs: tuple[Any, Any]) -> dict[Any, Any]:
    return dict(pairs) | {second: first for first, second in pairs}


_OPERATORS = {
    **_both_ways((ast.Add, ast.Sub), (ast.Mult, ast.Div), (ast.FloorDiv, ast.Mod)),
    **_both_ways((ast.And, ast.Or), (ast.BitAnd, ast.BitOr)),
    **_both_ways((ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq)),
    **_both_ways((ast.Is, ast.IsNot), (ast.In, ast.NotIn)),
    ast.Pow: ast.Mult,
}
# Operators, collectives and casts that are spelled as a function or a method.
_FUNCTIONS = {
    **_both_ways(("min", "max"), ("argmin", "argmax"), ("any", "all"), ("ceil", "floor")),
    **_both_ways(("add_", "sub_"), ("mul_", "div_"), ("send", "recv"), ("isend", "irecv")),
    **_both_ways(("all_gather_into_tensor", "reduce_scatter_tensor")),
}
_CASTS = {"double": "float", "float": "half", "bfloat16": "half", "long": "short"}
_DTYPES = {
    "float64": "float32",
    "float32": "float16",
    "float16": "bfloat16",
    "bfloat16": "float16",
    "int64": "float32",
    "long": "float32",
}
_REDUCE_OPS = {"SUM": "MAX", "AVG": "SUM", "MAX": "MIN", "MIN": "MAX"}
# What replaces a collective, given its first arguments. `group` and `async_op` are kept.
_COLLECTIVES = {
    "all_reduce": ["reduce({0}, dst=0)", "broadcast({0}, src=0)"],
    "reduce": ["all_reduce({0})"],
    "broadcast": ["all_reduce({0})"],
    "all_gather": ["gather({1}, None if dist.get_rank() else {0})"],
    "all_gather_object": ["gather_object({1}, None if dist.get_rank() else {0})"],
}
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Mutant:
    """`name` says what changed, in which function. `source` is the whole cell."""

    name: str
    source: str


def mutants_of(cell: str) -> list[Mutant]:
    """In the order of the source. A name that occurs again gets "#2", "#3" and so on."""
    tree, lines = ast.parse(cell), _solution_lines(cell)
    sources = {ast.unparse(tree)}
    names: Counter[str] = Counter()
    mutants = []
    for node, parents in _walk(tree, ()):
        if getattr(node, "lineno", None) not in lines:
            continue
        for replacement in _replacements(node, parents[-1]):
            source = ast.unparse(_replaced(tree, node, replacement))
            if source not in sources:
                sources.add(source)
                name = _name(node, replacement, parents)
                names[name] += 1
                mutants.append(Mutant(name + f" #{names[name]}" * (names[name] > 1), source))
    return mutants


def _solution_lines(cell: str) -> set[int]:
    numbers, inside = set(), False
    for number, line in enumerate(cell.splitlines(), 1):
        inside = "### BEGIN SOLUTION" in line or (inside and "### END SOLUTION" not in line)
        if inside:
            numbers.add(number)
    return numbers


Parents = tuple[ast.AST, ...]


def _walk(node: ast.AST, parents: Parents) -> Iterator[tuple[ast.AST, Parents]]:
    yield node, parents
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, (*parents, node))


def _replacements(node: ast.AST, parent: ast.AST) -> Iterator[Any]:
    """Each node, or list of statements, that may take the place of `node`."""
    match node:
        case ast.With(body=body) | ast.If(body=body, orelse=[]):
            yield body
        case ast.Expr(value=ast.Constant()):  # a docstring
            pass
        case ast.stmt() if not hasattr(node, "body"):
            yield [ast.Pass()]
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) if type(op) in _OPERATORS:
            yield _with(node, op=_OPERATORS[type(op)]())
        case ast.Compare(ops=ops):
            for index, comparison in enumerate(ops):
                swapped = _OPERATORS[type(comparison)]()
                yield _with(node, ops=[*ops[:index], swapped, *ops[index + 1 :]])
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(value=value) if not isinstance(parent, ast.Expr | ast.JoinedStr):
            yield from map(ast.Constant, _other_values(value))
        case ast.Attribute(value=ast.Name(id="torch"), attr=name) if name in _DTYPES:
            yield _with(node, attr=_DTYPES[name])
        case ast.Attribute(attr="dtype"):
            yield ast.parse("torch.float32", mode="eval").body
        case ast.Attribute(attr=name) if name in _REDUCE_OPS:
            yield _with(node, attr=_REDUCE_OPS[name])
        case ast.Subscript(slice=ast.Slice() as cut):
            for part in ("lower", "upper", "step"):
                yield _with(node, slice=_with(cut, **{part: None}))
        case ast.Call(keywords=keywords):
            yield from _other_calls(node)
            for dropped in keywords:
                yield _with(node, keywords=[each for each in keywords if each is not dropped])


def _other_values(value: object) -> list[Any]:
    match value:
        case bool():
            return [not value]
        case int():
            return [0 if value == 1 else value + 1]
        case float():
            return [2 * value or 1.0]
        case str():
            return [value + "x"]
    return []


def _other_calls(call: ast.Call) -> Iterator[ast.Call]:
    match call.func:
        case ast.Name(id=name) if name in _FUNCTIONS:
            yield _with(call, func=_with(call.func, id=_FUNCTIONS[name]))
        case ast.Attribute(attr=name) if name in _FUNCTIONS | _CASTS:
            yield _with(call, func=_with(call.func, attr=(_FUNCTIONS | _CASTS)[name]))
        case ast.Attribute(value=ast.Name(id="dist"), attr=name) if name in _COLLECTIVES:
            kept = [each for each in call.keywords if each.arg in ("group", "async_op")]
            templates = _COLLECTIVES[name]
            if name == "all_reduce" and len(call.args) == 1 and kept == call.keywords:
                templates = [*templates, "all_reduce({0}, op=dist.ReduceOp.MAX)"]
            for template in templates:
                text = "dist." + template.format(*map(ast.unparse, call.args))
                other: Any = ast.parse(text, mode="eval").body
                yield _with(other, keywords=other.keywords + kept)


def _with(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _replaced(tree: Any, node: ast.AST, replacement: Any) -> Any:
    """A copy of `tree`, with `replacement` in the place of `node`."""
    if tree is node:
        return replacement
    if isinstance(tree, list):
        items = (_replaced(item, node, replacement) for item in tree)
        return [each for item in items for each in (item if isinstance(item, list) else [item])]
    if isinstance(tree, ast.AST):
        fields = ast.iter_fields(tree)
        return _with(tree, **{name: _replaced(old, node, replacement) for name, old in fields})
    return tree


def _name(node: ast.AST, replacement: Any, parents: Parents) -> str:
    scope = ".".join(each.name for each in parents if isinstance(each, _DEFINITIONS))
    if isinstance(replacement, list):
        return f"{scope}: drop `{_first_line(node)}`"
    shown = node
    if isinstance(node, ast.Constant | ast.Attribute):  # alone, it wouldn't say where it is
        telling = (ast.Call, ast.Subscript, ast.BinOp, ast.Compare, ast.IfExp, ast.stmt)
        shown = next(each for each in reversed(parents) if isinstance(each, telling))
    after = _replaced(shown, node, replacement)
    return f"{scope}: `{_first_line(shown)}` -> `{_first_line(after)}`"


def _first_line(node: ast.AST) -> str:
    return ast.unparse(node).strip().splitlines()[0]
