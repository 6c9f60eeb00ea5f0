"""Leaving out a lesson's demonstrations never changes a score, up or down."""

import contextlib
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.autograde.demonstrations import plan
from tests.classroom.mishaps import add, edit, printed, results, update
from tests.classroom.tiny_course import LESSON, MASTER, RIGHT, ddpgrade, hand_in, ready_course
from tests.masters.lessons import code_cells, grade_id, master

SETUP = "import os\nimport torch\nfrom ddplab import launch\nfrom ddplab.plots.x import draw_x"
DISPLAY = "def visit():\n    torch.manual_seed(0)\nrun = launch(visit, world_size=2)\nprint(run)"
ANSWER = "def answer(model):\n    run = model.eval()  # a local name\n    return os.environ, run"


def is_left_out(demonstration, students_cell, setup=SETUP):
    return 1 in plan([setup, demonstration, students_cell], {0, 1}).skippable


@pytest.mark.parametrize(
    "demonstration",
    [DISPLAY, "%%ranks 2 --as run\ntorch.manual_seed(0)", "def f(): pass\ndraw_x(launch(f))"],
)
def test_a_cell_that_only_displays_is_left_out(demonstration):
    assert is_left_out(demonstration, ANSWER)


@pytest.mark.parametrize(
    "cell",
    [
        "del run",
        "run.results.clear()",
        "run += 1",
        "def visit(): pass",
        "def answer():\n    global run\n    run = 1",
        "class Answer:\n    kept = run",
        "def print(*_): pass",
        "torch = None",
        "globals()['run']",
        "eval('run')",
        "import __main__",
        "from sys import modules as all_of_them",
        "get_ipython().user_ns",
        "last = _",
        "open('made.txt')",
        "os.path.exists('made.txt')",
        "from os import listdir as ls",
        "def answer():\n    return torch.load('made.pt')",
        "import my_module",
        "from math import *",
        "%%ranks 2\nprint(run)",
        "%time answer = 1",
        "answer = (",
    ],
)
def test_it_runs_if_a_cell_of_the_students_could_tell(cell):
    assert not is_left_out(DISPLAY, cell)


@pytest.mark.parametrize(
    "demonstration",
    [
        "torch.manual_seed(0)",
        "os.environ['A'] = '1'",
        "import torch.distributed",
        "def f(): torch.manual_seed(0)\nf()",
        "def f(): torch.manual_seed(0)\ndraw_x(f)",
        "def f(x=torch.rand(1)): pass",
        "@print\ndef f(): pass",
        "print(*batches)",
        "%%writefile mine.py\nx = 1",
    ],
)
def test_a_cell_that_may_do_more_than_display_runs(demonstration):
    assert not is_left_out(demonstration, ANSWER, f"{SETUP}\nbatches = iter([1])")


def test_closing_cells_start_below_a_helper_that_an_answer_uses():
    cells = ["def answer(): return helper()", "import os\ndef helper(): pass", "open('f', 'w')"]
    planned = plan(cells, {1, 2})
    assert (planned.closing, planned.skippable) == (2, {2})


def test_of_the_first_lesson_only_the_imports_are_needed():
    cells = code_cells(master("01_process_groups"))
    unchanged = {index for index, cell in enumerate(cells) if not grade_id(cell)}
    assert unchanged - plan([cell.source for cell in cells], unchanged).skippable == {0}


STATEMENTS = [
    *("A = [1]", "A = B", "A = B + [2]", "A += [3]", "del A", "A[0] = len(B)", "print(A)"),
    *("A.append(len(B))", "A = iter([4, 5])", "print(*A)", "for A in B:\n    pass"),
    *("A = [7]; B = [8, 9]", "A = [F()]", "F()", "print = F", "len = F"),
    "def F(*_):\n    return len(A)",
    "def F(*_):\n    A.append(5)\n    return 0",
    "def F(*_):\n    global A\n    A = [6]\n    return 0",
    "def F(first=len(A)):\n    return first",
    "random.seed(len(A))",
    "A = [random.random()]",
    "Path('made').write_text('1')",
]
ENDINGS = ["a", "f()", "globals()['a']", "eval('a')", "random.random()", "Path('made').exists()"]
IMPORTS = "import random\nfrom pathlib import Path"
START = ["a = [0]", "b = [0]", "c = [0]", "def f(*_):\n    return 0", "def g(*_):\n    return 0"]


@st.composite
def statements(draw):
    text = draw(st.sampled_from(STATEMENTS))
    for blank, names in (("A", "abc"), ("B", "abc"), ("F", "fg")):
        text = text.replace(blank, draw(st.sampled_from(names)))
    return text


def outcome(cells, watched, skipped):
    """The errors of the watched cells, and the last cell's result. An error stops no other cell."""
    random.seed(0)
    Path("made").unlink(missing_ok=True)
    names, errors = {}, {}
    for index, cell in enumerate(cells):
        try:
            exec("" if index in skipped else cell, names)
        except Exception as error:
            errors[index] = type(error)
    result = names.get("result")
    shown = list(result) if hasattr(result, "__next__") else result
    return [errors.get(index) for index in watched], shown


def test_random_notebooks_end_the_same_with_and_without_what_is_left_out(tmp_path):
    left_out = []

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(statements(), st.booleans()), max_size=7), st.sampled_from(ENDINGS))
    def agree(middle, ending):
        cells = [IMPORTS, *START, *(text for text, _ in middle), f"result = {ending}"]
        students = [n for n, (_, own) in enumerate(middle, 1 + len(START)) if own]
        students.append(len(cells) - 1)
        skipped = plan(cells, set(range(len(cells))) - set(students)).skippable
        left_out.append(len(skipped))
        assert outcome(cells, students, skipped) == outcome(cells, students, ())

    with contextlib.chdir(tmp_path):
        agree()
    assert sum(map(bool, left_out)) > 50


DEMONSTRATIONS = """
# %%
import random

random.seed(7)

# %%
run = [2]
print("shown:", run)

# %%
factor = 3

# %%
def module_name():
    return "".join(reversed("__niam__"))

"""
CLOSING = '\n# %%\nrandom.seed(8)\nprint("the end")\n'
SEEDED = random.Random(7).random()
# By a route that no reading of the code finds, so only the second run gets it right.
DISGUISED = "getattr(getattr(random, '_o' + 's'), 's' + 'ys').modules[module_name()].run[0]"


def returning(value):
    return update("double", source=f"def double(x):\n    return {value}")


# Each student's edits, and the score with every cell.
STUDENTS = {
    "ordinary": (
        [add("mine = random.random()", "double"), returning(f"(mine == {SEEDED}) * 2 * x")],
        6.5,
    ),
    "deletes": ([update("double", source=f"del run\n{RIGHT['double']}")], 6.5),
    # The demonstration replaces this student's variable, so skipping it would raise the score.
    "overwritten": (
        [lambda cells: add("factor = 2", cells[0]["id"])(cells), returning("factor * x")],
        1.5,
    ),
    "disguised": ([returning(f"{DISGUISED} * x")], 6.5),
}


@pytest.mark.parametrize("options", [[], pytest.param(["--every-cell"], marks=pytest.mark.slow)])
def test_scores_are_those_of_running_every_cell(tmp_path, options):
    text = MASTER.replace('\n# %% solution="double"', DEMONSTRATIONS + '# %% solution="double"')
    course = ready_course(tmp_path / "course", text + CLOSING)
    for student, (changes, _) in STUDENTS.items():
        edit(hand_in(course, student, RIGHT), *changes)

    assert ddpgrade(course, "grade", LESSON, *options).exit_code == 0

    scores = {student: result.score for student, result in results(course).items()}
    assert scores == {student: score for student, (_, score) in STUDENTS.items()}
    assert printed(course, "ordinary").count("shown") == len(options)
    assert printed(course, "ordinary").count("the end") == len(options)
    assert "the end" in printed(course, "disguised")


@pytest.mark.slow
def test_every_cell_grades_again_once_and_holds_for_a_plain_grading(tmp_path):
    course = ready_course(tmp_path / "course", MASTER + '\n# %%\nprint("the end")\n')
    hand_in(course, "ada", RIGHT)
    notebook = course / "autograded" / "ada" / LESSON / f"{LESSON}.ipynb"
    ddpgrade(course, "grade", LESSON)
    assert "the end" not in printed(course, "ada")
    ddpgrade(course, "grade", LESSON, "--every-cell")
    assert "the end" in printed(course, "ada")
    written = notebook.stat().st_mtime_ns
    for options in (["--every-cell"], []):
        ddpgrade(course, "grade", LESSON, *options)
        assert notebook.stat().st_mtime_ns == written
