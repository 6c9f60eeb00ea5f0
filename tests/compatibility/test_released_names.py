"""What the release's notebooks import, and what its docs name, is still there."""

import ast
import inspect
import pkgutil
import re

import nbformat
import pytest

from tests.compatibility.released import command_options, load

EXPECTED = load("expected.json")


def programs(path):
    """The parsed code of a script, or of each cell of a notebook, without a cell magic's line."""
    if path.suffix == ".py":
        return [ast.parse(path.read_text("utf-8"))]
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    return [ast.parse(re.sub(r"\A%%.*", "", cell.source)) for cell in cells]


@pytest.mark.parametrize("pattern", ["Welcome.ipynb", *(f"{n}/*.*py*" for n in EXPECTED["points"])])
def test_every_import_works_and_our_functions_take_the_arguments_they_are_given(files, pattern):
    trees = [tree for path in (files / "student").glob(pattern) for tree in programs(path)]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node), imported)
    ours = {
        name: value
        for name, value in imported.items()
        if callable(value) and str(value.__module__).startswith(("ddplab", "ddpgrade"))
    }
    calls = [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") in ours]
    assert calls
    for call in calls:
        arguments = [given for given in call.args if not isinstance(given, ast.Starred)]
        keywords = {given.arg: given for given in call.keywords if given.arg}
        unpacks = len(arguments) + len(keywords) < len(call.args) + len(call.keywords)
        signature = inspect.signature(ours[call.func.id])
        try:
            (signature.bind_partial if unpacks else signature.bind)(*arguments, **keywords)
        except TypeError as error:
            pytest.fail(f"{ast.unparse(call)}: {error}")


@pytest.mark.parametrize("name", EXPECTED["names"])
def test_a_documented_name_resolves(name):
    assert pkgutil.resolve_name(name)


def test_every_command_has_the_options_that_it_had():
    today = command_options()
    for command, options in EXPECTED["commands"].items():
        assert set(options) <= set(today[command]), command
