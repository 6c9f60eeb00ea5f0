"""The guards on the masters do complain."""

import nbformat
import pytest
from nbformat.v4 import new_output

from tests.classroom.tiny_course import LESSON, empty_course, save
from tests.masters import rules
from tests.masters.lessons import code_cells, leaked

SOUND = """\
# %%
print(4)

# %% solution="double"
def double(x):
    ### BEGIN SOLUTION
    y = x + x  # Adding is enough.
    return y
    ### END SOLUTION

# %% test="double_visible" points=2
from ddpgrade import check

check("double", double)

# %% test="double_hidden" points=1
# The same, on other numbers.
### BEGIN HIDDEN TESTS
from ddpgrade import check

check("double", double, seed=91, world_sizes=(4, 5))
### END HIDDEN TESTS

# %% solution="q_sum"
q_sum = None
### BEGIN SOLUTION
q_sum = "b"
### END SOLUTION

# %% test="q_sum_test" points=1
from ddpgrade import check_answer

check_answer("q_sum", q_sum, among="abc")
### BEGIN HIDDEN TESTS
check_answer("q_sum", q_sum, key="b")
### END HIDDEN TESTS
"""


@pytest.fixture
def build(tmp_path):
    def build(text=SOUND):
        save(empty_course(tmp_path / "course"), text)
        notebook = nbformat.read(tmp_path / "course" / "source" / LESSON / f"{LESSON}.ipynb", 4)
        for count, cell in enumerate(code_cells(notebook), start=1):
            cell.execution_count = count
        return notebook

    return build


def complaints(notebook):
    return "\n".join(complaint for rule in rules.RULES for complaint in rule(notebook))


def test_a_sound_master_draws_no_complaint(build):
    assert complaints(build()) == ""


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"execution_count": None}, "never ran"),
        ({"execution_count": 9}, "out of order"),
        ({"outputs": [new_output("stream", name="stderr", text="careful")]}, "stderr"),
        ({"outputs": [new_output("error", ename="E", evalue="", traceback=[])]}, "an error"),
        ({"outputs": [new_output("stream", text="Saved /home/ada/x.pt")]}, "/home/"),
        ({"outputs": [new_output("display_data", {"text/html": "<b>/tmp/a</b>"})]}, "/tmp/"),
        ({"metadata": {"execution": {}}}, "timings"),
        ({"metadata": {"tags": ["nbval-skip"]}}, "skipped"),
        ({"metadata": {"tags": ["nbval-ignore-output"]}}, "ignored"),
        ({"source": "# NBVAL_IGNORE_OUTPUT\nprint(4)"}, "ignored"),
        ({"source": "# NBVAL_RAISES_EXCEPTION\n1 / 0"}, "allowed to fail"),
    ],
)
def test_a_badly_stored_cell_is_caught(build, change, complaint):
    notebook = build()
    notebook.cells[0].update(change)
    assert complaint in complaints(notebook)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('test="double_hidden"', 'test="double_secret"', "should be"),
        ("points=2", "points=0", "no points"),
        ('check("double", double)', 'check("triple", double)', "public part of double_visible"),
        (", seed=91", "", "secret part of double_hidden"),
        ('q_sum = "b"', "q_sum = double(2)", "literal"),
        ('among="abc"', 'key="b"', "public part of q_sum_test"),
        ('"q_sum_test" points=1', '"q_sum_test" points=1 tags=["nbval-ignore-output"]', "ignored"),
    ],
)
def test_a_broken_convention_is_caught(build, old, new, complaint):
    assert complaint in complaints(build(SOUND.replace(old, new)))


@pytest.mark.parametrize(
    ("tests", "complaint"),
    [
        (["test_times", "test_sizes"], None),
        (["test_times", "test_renamed"], "test_renamed, which is no test"),
        (["test_commented_out"], "no test"),
        (["helper"], "no test"),
        (["test_times", "test_times"], "a test of its own"),
    ],
)
def test_a_timing_cell_names_a_test_of_its_own(build, tmp_path, monkeypatch, tests, complaint):
    definitions = ["def test_times", "def test_sizes", "# def test_commented_out", "def helper"]
    (tmp_path / "test_tiny.py").write_text("".join(f"{line}(): ...\n" for line in definitions))
    monkeypatch.setattr(rules, "LESSON_TESTS", tmp_path)
    timing = '# %% tags=["nbval-ignore-output"] checked_by="{}"\nprint(0.1)\n\n'

    found = complaints(build("".join(map(timing.format, tests)) + SOUND))

    assert complaint in found if complaint else found == ""


def test_an_answer_may_be_graded_by_requirement(build):
    tests = SOUND[SOUND.index('# %% test="double_visible"') : SOUND.index('# %% solution="q_sum"')]
    even, large = (tests.replace('"double', f'"double_{name}') for name in ("even", "large"))

    assert complaints(build(SOUND.replace(tests, even + large))) == ""


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"double_even_hidden"', '"double_odd_hidden"', "should be"),
        ('"double_even_', '"even_', "should be"),
        ('check("double_even", double)', 'check("double", double)', "double_even_visible"),
    ],
)
def test_a_requirement_keeps_the_conventions_too(build, old, new, complaint):
    by_requirement = SOUND.replace('test="double', 'test="double_even')
    by_requirement = by_requirement.replace('check("double', 'check("double_even')
    assert complaint in complaints(build(by_requirement.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("y = x + x\nreturn y", ["double"]),
        ("return y", []),
        ('check("double", double, seed=91, world_sizes=(4, 5))', ["double_hidden"]),
        ('from ddpgrade import check\ncheck("double", double)', []),
        ('q_sum = "b"', ["q_sum"]),
        ('check_answer("q_sum", q_sum, key="b")', ["q_sum_test"]),
    ],
)
def test_a_leak_is_found(build, text, cells):
    assert leaked(build(), text) == cells
