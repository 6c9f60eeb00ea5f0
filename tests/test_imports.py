"""Imports run one way: those inside functions and those for type checkers too."""

import ast
import graphlib

import pytest

from tests.masters.lessons import REPOSITORY

MODULES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root in (REPOSITORY / "helpers", REPOSITORY / "autograder")
    for path in root.rglob("*.py")
}


def imported_by(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


GRAPH = {module: set(imported_by(module)) & MODULES.keys() for module in MODULES}


def test_no_modules_import_each_other_in_a_circle():
    assert "ddplab.launcher.api" in GRAPH["ddplab"]
    graphlib.TopologicalSorter(GRAPH).prepare()  # its error names the circle


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        ("ddplab", "ddpgrade"),
        ("ddplab.trace", ("ddplab.analysis", "ddplab.instrument", "ddplab.launcher")),
        ("ddplab.analysis", ("ddplab.instrument", "ddplab.launcher", "ddplab.display")),
        ("ddplab.instrument", "ddplab.launcher"),
        ("ddpgrade.checking", "ddpgrade.classroom"),
        ("ddpgrade.exercises", "ddpgrade.classroom"),
    ],
)
def test_a_lower_layer_knows_nothing_of_a_higher(lower, higher):
    used = {(user, name) for user in GRAPH if user.startswith(lower) for name in GRAPH[user]}
    assert used
    assert [(user, name) for user, name in used if name.startswith(higher)] == []
