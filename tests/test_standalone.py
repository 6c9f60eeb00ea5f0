"""A notebook's functions, taken out as a script."""

import shutil
import subprocess
import sys

import pytest

from ddplab.standalone import keep, source_of
from tests.kernels import kernel_in
from tests.masters.lessons import REPOSITORY

CELLS = [
    "import functools, os, sys\nimport xml.dom, xml.sax",
    "from dataclasses import dataclass as plain",
    "def scaled(x):\n    return x * FACTOR",
    "def scaled(x):\n    return 'an edit that was taken back'",
    "def scaled(x):\n    return x * FACTOR",
    "FACTOR = 1\nunused = os.getcwd()",
    "FACTOR = len(xml.dom.__name__ + xml.sax.__name__)",
    "@plain\nclass Box:\n    size: int = 2",
    "@functools.cache\ndef total(box=Box):\n    sys = [scaled(n) for n in range(box().size)]\n"
    "    return sum(sys)  # a comment",
    "def broken(:",
    "for late in range(3):\n    pass\n\ndef uses_late():\n    return late",
]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with kernel_in(tmp_path_factory.mktemp("notebook")) as kernel:
        for cell in ["from ddplab.standalone import source_of", *CELLS]:
            kernel.run(cell)
        yield kernel


def test_the_script_has_what_the_function_uses_now_and_nothing_else(notebook):
    script = notebook.run("print(source_of(total))").text
    done = subprocess.run([sys.executable, "-c", f"{script}print(total())"], capture_output=True)

    assert done.stdout.strip() == b"14", done.stderr
    assert "# a comment" in script
    assert not [word for word in ("unused", "import os", "import sys", "edit") if word in script]


def test_a_name_that_no_statement_defines_is_named(notebook):
    assert "The script would need `late`" in notebook.run("source_of(uses_late)").error


def test_it_needs_a_notebook():
    with pytest.raises(RuntimeError, match="only in a notebook"):
        source_of(print)


def test_keeping_never_overwrites_and_never_copies_twice(tmp_path, monkeypatch):
    file, lesson = tmp_path / "train.py", tmp_path / "lesson"
    lesson.mkdir()
    monkeypatch.chdir(lesson)
    for content in ("first", "second", "second", "first"):
        file.write_text(content)
        keep(file)
    kept = {path.name: path.read_text() for path in lesson.iterdir()}
    assert kept == {"train.py": "first", "train_2.py": "second"}


def test_nothing_is_kept_beside_a_master(tmp_path, monkeypatch, capsys):
    shutil.copy(REPOSITORY / "nbgrader_config.py", tmp_path)
    (master := tmp_path / "source" / "lesson").mkdir(parents=True)
    (tmp_path / "train.py").write_text("the solution")
    monkeypatch.chdir(master)
    keep(tmp_path / "train.py")
    assert not list(master.iterdir())
    assert "isn't kept" in capsys.readouterr().out
