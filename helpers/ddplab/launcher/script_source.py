"""What a script's source shows before it runs: whether it starts its own ranks, or stops in pdb.

The script is read with the modules beside it that it imports. Nothing is imported or run.
"""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_MOST_FILES = 200
_SPAWNERS = (
    "torch.multiprocessing.spawn",
    "torch.multiprocessing.start_processes",
    "accelerate.notebook_launcher",
    "accelerate.debug_launcher",
)
_LIGHTNING_SPAWNS = ("ddp_spawn", "ddp_fork", "ddp_notebook")
_FORM_A_GROUP = {"init_process_group", "init_device_mesh"}
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


@dataclass(frozen=True)
class ScriptSource:
    starts_ranks_at: str | None  # such as "train.py:40"
    starts_them_itself: bool  # that line is in the script, and not in a module that it imports
    reads_rank: bool  # from torchrun's variables, so it may work under torchrun too
    has_breakpoint: bool


def read(script: Path, root: Path) -> ScriptSource:
    """`root` is the folder from which the script imports its own modules."""
    trees = _parse_with_imports(script, root)
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    rank_functions = _forming_a_group(nodes)
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    called = {_last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    # Where the group is formed in plain sight, a function that doesn't lead there is no rank.
    helpers = defined - rank_functions if called & _FORM_A_GROUP else set()
    starts = [
        (file, call.lineno)
        for file, tree in trees.items()
        for call in _starts_of_ranks(tree, rank_functions, helpers)
    ]
    return ScriptSource(
        starts_ranks_at=f"{starts[0][0].name}:{starts[0][1]}" if starts else None,
        starts_them_itself=bool(starts) and starts[0][0] == script,
        reads_rank=any(map(_reads_rank, nodes)),
        has_breakpoint=bool(called & {"breakpoint", "set_trace", "post_mortem"}),
    )


def find_module(name: str, root: Path) -> list[Path]:
    """The files under `root` that importing this module would run."""
    parts = name.split(".")
    paths = [root.joinpath(*parts[: n + 1]) for n in range(len(parts)) if parts[n]]
    files = (file for path in paths for file in (path / "__init__.py", Path(f"{path}.py")))
    return [file for file in files if file.is_file()]


def _parse_with_imports(script: Path, root: Path) -> dict[Path, ast.AST]:
    trees: dict[Path, ast.AST] = {}
    files = [script]
    while files and len(trees) < _MOST_FILES:
        if (file := files.pop(0)) in trees:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                trees[file] = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue  # a rank will report it
        for node in ast.walk(trees[file]):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level = min(getattr(node, "level", 0), len(file.parents))
                base = file.parents[level - 1] if level else root
                for alias in node.names:
                    files += find_module(_imported(node, alias), base)
    return trees


def _imported(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    return ".".join(filter(None, (getattr(node, "module", None), alias.name)))


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _names_in(node: ast.AST) -> set[str | None]:
    return {_last_name(inner) for inner in ast.walk(node)} - {None}


def _forming_a_group(nodes: list[ast.AST]) -> set[str]:
    """The functions and classes that lead to `init_process_group`, judging by names alone."""
    uses = [(n.name, _names_in(n)) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    found = set(_FORM_A_GROUP)
    while more := {name for name, used in uses if used & found and name[:2] != "__"} - found:
        found |= more
    return found


def _starts_of_ranks(
    tree: ast.AST, rank_functions: set[str], helpers: set[str]
) -> Iterator[ast.Call | ast.ClassDef]:
    imported = {
        alias.asname or alias.name: _imported(node, alias)
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            if "Process" in map(_last_name, node.bases) and node.name in rank_functions:
                yield node
        elif isinstance(node, ast.Call) and _last_name(node.func):
            first, dot, rest = ast.unparse(node.func).partition(".")
            options = {keyword.arg: keyword.value for keyword in node.keywords}
            strategy = getattr(options.get("strategy"), "value", None)
            target = options.get("target") if _last_name(node.func) == "Process" else None
            spawns = (imported.get(first, first) + dot + rest).startswith(_SPAWNERS)
            function = node.args[0] if node.args else options.get("fn", node)
            only_helps = _last_name(function) in helpers and not _names_in(node) & rank_functions
            if (
                (spawns and not only_helps)
                or (isinstance(strategy, str) and strategy.startswith(_LIGHTNING_SPAWNS))
                or (target and _names_in(target) & rank_functions)
            ):
                yield node


def _reads_rank(node: ast.AST) -> bool:
    """Whether this is `os.environ["RANK"]`, `os.getenv("RANK")`, `"RANK" in os.environ` or such."""
    match node:
        case (
            ast.Subscript(slice=ast.Constant(name), ctx=ast.Load())
            | ast.Call(func=ast.Attribute(attr="get" | "getenv"), args=[ast.Constant(name), *_])
            | ast.Compare(left=ast.Constant(name))
        ):
            return name in _TORCHRUN_VARIABLES
    return False
