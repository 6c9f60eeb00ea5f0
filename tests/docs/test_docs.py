"""The manual's links lead somewhere, its commands exist, and its examples run."""

import importlib
import inspect
import pkgutil
import re
import shlex
import subprocess
import sys

import pytest
import typer

import ddpgrade.cli
import ddplab.cli
from tests.masters.lessons import LESSONS, REPOSITORY, master

README = REPOSITORY / "README.md"
PAGES = [README, *sorted((REPOSITORY / "docs").glob("*.md"))]
PROGRAMS = {
    "ddplab": typer.main.get_command(ddplab.cli.app),
    "ddpgrade": typer.main.get_command(ddpgrade.cli.app),
}
FOR_DDPGRADE_ITSELF = {"listed_in", "printed"}
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """Each use of one of our programs, in a shell block or between backticks, as words."""
    lines = [line for block in blocks(page, "sh") for line in re.split(r"\n|&&", block)]
    lines += re.findall(r"`([^`]*)`", prose(page))
    uses = (line for line in lines if re.match(r"\s*(ddplab|ddpgrade) (?!needs)[a-z]", line))
    return [shlex.split(line, comments=True) for line in uses]


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_commands_and_their_options_exist(page):
    for program, name, *words in commands(page):
        command = PROGRAMS[program].commands[name]
        known = {o for param in command.params for o in (*param.opts, *param.secondary_opts)}
        for word in words:
            if word.endswith(".py"):  # the script's own options follow
                break
            assert not word.startswith("-") or word.partition("=")[0] in known, (name, word)


def test_the_readme_names_every_page_and_lesson():
    for name in [*(f"docs/{page.name}" for page in PAGES[1:]), *LESSONS]:
        assert name in README.read_text()


def test_the_reference_has_every_command_and_only_names_that_exist():
    page = REPOSITORY / "docs" / "api.md"
    listed = {tuple(words[:2]) for words in commands(page)}
    assert listed == {(name, each) for name, app in PROGRAMS.items() for each in app.commands}
    names = set(re.findall(r"`((?:ddplab|ddpgrade)(?:\.\w+)+)", prose(page)))
    for package in (ddplab, ddpgrade):
        assert {f"{package.__name__}.{name}" for name in package.__all__} <= names
    for name in names:
        pkgutil.resolve_name(name)


def test_the_reference_has_every_name_that_a_notebook_imports():
    page = (REPOSITORY / "docs" / "api.md").read_text()
    code = "\n".join(cell.source for lesson in LESSONS for cell in master(lesson).cells)
    imports = re.findall(r"from (ddp(?:lab|grade)[\w.]*) import ([\w, ]+)", code)
    names = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    assert len(names) > 30
    assert {name for name in names if not re.search(rf"`{re.escape(name)}\b", page)} == set()


@pytest.mark.parametrize(
    "module", ["", ".aliases", ".answers", ".crashes", ".expect", ".pacing", ".training", ".words"]
)
def test_the_kits_page_has_each_of_its_functions_and_methods(module):
    page = (REPOSITORY / "docs" / "writing-a-check.md").read_text()
    kit = importlib.import_module(f"ddpgrade.kit{module}")
    own = [
        n
        for n, value in inspect.getmembers(kit, inspect.isfunction)
        if value.__module__ == kit.__name__
    ]
    names = {*getattr(kit, "__all__", own), *([] if module else vars(kit.Trial))}
    public = {name for name in names if not name.startswith("_")} - FOR_DDPGRADE_ITSELF
    assert public
    assert {name for name in public if not re.search(rf"`@?{name}\b", page)} == set()


@pytest.mark.parametrize("name", ["launch.md", pytest.param("api.md", marks=pytest.mark.slow)])
def test_the_example_runs(name, tmp_path):
    (example,) = blocks(REPOSITORY / "docs" / name, "python")
    assert "assert " in example
    (tmp_path / "example.py").write_text(example)
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)
