"""Imports run one way, and each library that we import is declared.

Imports inside functions and those for type checkers count too.
"""

import ast
import graphlib
import re
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
# The distributions that are not named as their import is.
DISTRIBUTIONS = {
    "bs4": "beautifulsoup4",
    "dateutil": "python-dateutil",
    "markdown_it": "markdown-it-py",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
}
# Commands, plugins and type stubs, and ipywidgets, which a test's notebook imports.
NEVER_IMPORTED = {"build", "ipywidgets", "mypy", "nbval", "pytest-xdist", "ruff", "types-psutil"}
NEVER_IMPORTED |= {"furo", "myst-nb", "types-openpyxl"}


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


RUNTIME = names(PROJECT["dependencies"])
DEV, BENCH, LIBRARIES, SITE = (
    names(PROJECT["optional-dependencies"][extra])
    for extra in ("dev", "bench", "libraries", "site")
)


def libraries(*patterns):
    """The third-party distributions that these files import."""
    found = set()
    for file in (file for pattern in patterns for file in REPOSITORY.glob(pattern)):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module.partition(".")[0])
    ours = {path.stem for path in [*REPOSITORY.iterdir(), *REPOSITORY.glob("benchmarks/*.py")]}
    ours |= {"mutation", "website"}  # the tools import these from their own folder
    found -= {*sys.stdlib_module_names, *MODULES, *ours}
    return {canonicalize_name(DISTRIBUTIONS.get(name, name)) for name in found}


def test_the_packages_declare_just_what_they_import():
    imported = libraries("helpers/**/*.py", "autograder/**/*.py", "nbgrader_config.py")
    # `ddplab.data` reads one file of the first, and zoneinfo reads the second.
    assert imported | {"scikit-learn", "tzdata"} == RUNTIME


def test_the_extras_declare_just_what_tests_tools_and_benchmarks_add():
    assert libraries("tests/**/*.py", "tools/**/*.py") - RUNTIME | NEVER_IMPORTED == DEV | LIBRARIES
    assert libraries("benchmarks/**/*.py") - RUNTIME == BENCH
    assert libraries("tools/website/*.py") - RUNTIME | {"furo", "myst-nb"} == SITE


def test_every_dependency_is_pinned_within_its_range():
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    versions = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for needed in map(Requirement, group):
            assert versions[canonicalize_name(needed.name)] in needed.specifier, needed


def test_the_conda_environment_has_the_same_dependencies_and_ranges():
    text = (REPOSITORY / "environment.yml").read_text().partition("dependencies:")[2]
    text = text.replace("matplotlib-base", "matplotlib").replace("python-tzdata", "tzdata")
    listed = set(re.findall(r"(?m)^  - (\S+>=\S+)$", text))
    (torch,) = (line for line in PROJECT["dependencies"] if Requirement(line).name == "torch")
    assert listed == set(PROJECT["dependencies"]) - {torch}
    assert re.search(r"pytorch-cpu=(\S+)", text)[1] in Requirement(torch).specifier
