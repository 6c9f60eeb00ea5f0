"""A line that fails costs its cell nothing else. The replies are a real IPython kernel's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jupyter_client.manager import run_kernel

from ddpgrade.classroom.autograde.failing_lines import rest_of_cell

FAILING = [
    "from google.colab import drive\ndrive.mount('/content/drive')",
    "%tensorflow_version 2.x",
    "%load_ext absent",
    "pip install absent",
    "del absent",
    "with open('/content/data.csv') as file:\n    file.read()",
    "def fail():\n    try:\n        1 / 0\n    except ArithmeticError:\n        {}[0]\nfail()",
    "@absent\ndef decorated():\n    pass",
    "def broken(:\n    pass",
]
HARMLESS = ["", "# a comment", "%config \\\n  Completer.greedy=False", "text = '''\nraise\n'''"]


@pytest.fixture(scope="module")
def run():
    """Runs a cell to its end, and gives the list `seen` as text and the lines that failed."""
    with run_kernel() as client:

        def execute(code, **options):
            return client.execute(code, reply=True, stop_on_error=False, **options)["content"]

        def run(code, answers=()):
            execute("seen = []")
            lines = []
            while (reply := execute(code))["status"] != "ok":
                if not (rest := rest_of_cell(code, reply, answers)):
                    break
                code, lines = rest.code, [*lines, rest.line]
            shown = execute("", user_expressions={"seen": "str(seen)"})["user_expressions"]
            return shown["seen"]["data"]["text/plain"].strip("'"), lines

        yield run


@pytest.mark.parametrize("failing", FAILING)
def test_every_other_line_runs_once(run, failing):
    assert run(f"seen.append(1)\n{failing}\nseen.append(2)")[0] == "[1, 2]"


@pytest.mark.slow
def test_so_it_does_among_any_failing_lines(run):
    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(FAILING + HARMLESS), max_size=4))
    def holds(lines):
        cell = "".join(f"{line}\nseen.append({n})\n" for n, line in enumerate(lines))
        assert run(cell)[0] == str(list(range(len(lines))))

    holds()


def test_lines_are_numbered_as_the_student_sees_them(run):
    assert run("\n\nabsent\nseen.append(1)\nabsent\nseen.append(2)") == ("[1, 2]", [3, 5])


def test_what_shares_the_line_runs_too(run):
    assert run("import os, absent, math as m; seen.append(m.floor(1.5))")[0] == "[1]"


@pytest.mark.parametrize("end", ["raise NotImplementedError()", "import sys; sys.exit(1)"])
def test_a_line_that_is_meant_to_end_the_cell_still_does(run, end):
    assert run(f"{end}\nseen.append(1)") == ("[]", [])


def test_the_rest_replaces_no_answer(run):
    cell = "answer = 1\nabsent\nanswer = 2\nseen.append(answer)"
    assert (run(cell, {"answer"})[0], run(cell)[0]) == ("[1]", "[2]")
