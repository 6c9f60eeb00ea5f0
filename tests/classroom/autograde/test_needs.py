"""Leaving out a lesson's statements never changes what the student's code computes."""

import ast
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.autograde.needs import prune
from ddpgrade.classroom.autograde.statements import definitions_only, parse

STATEMENTS = [
    "A = [1]",
    "A = B",
    "A = B + [2]",
    "A += [3]",
    "A.append(len(B))",
    "A[0] = len(B)",
    "list.append(A, 4)",
    "def F():\n    return len(A)",
    "def F():\n    A.append(5)\n    return 0",
    "def F():\n    global A\n    A = [6]\n    return 0",
    "def F(first=len(A)):\n    return first",
    "F()",
    "A = [F()]",
    "for item in B[:2]:\n    A = A + [item]",
    "A = [7]; B = [8, 9]",
]
START = "a = [0]\nb = [0]\nc = [0]\ndef f():\n    return 0\ndef g():\n    return 0"


@st.composite
def statements(draw):
    text = draw(st.sampled_from(STATEMENTS))
    for blank, names in (("A", "abc"), ("B", "abc"), ("F", "fg")):
        text = text.replace(blank, draw(st.sampled_from(names)))
    return text


def outcome(cells):
    names = {}
    for cell in cells:
        exec(cell, names)
    return names["result"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(statements(), st.booleans()), max_size=7),
    st.sampled_from(["a", "f()", "globals()['a']"]),
)
def test_the_result_is_the_same(middle, answer):
    cells = [START, *(text for text, _ in middle), f"result = {answer}"]
    optional = {0, *(index for index, (_, is_given) in enumerate(middle, 1) if is_given)}
    assert outcome(prune(cells, optional)) == outcome(cells)


def test_a_demonstration_is_left_out_and_its_helper_stays_on_its_line():
    demo = "import torch\nimport plots\n@torch.no_grad()\ndef helper():\n    pass\nplots.draw(go())"
    answer = "def answer(model):\n    model.eval()\n    return helper()"
    assert prune([demo, "%%ranks 2\nprint(helper())", answer], {0, 1}) == [
        "import torch\n\n@torch.no_grad()\ndef helper():\n    pass",
        "",
        answer,
    ]


@pytest.mark.parametrize("cell", ["%%writefile mine.py\nx = 1", "from math import *"])
def test_what_cannot_be_followed_is_run(cell):
    assert prune([cell, "result = 1"], {0})[0] == cell


def test_definitions_only():
    cell = "import os\nwhile True: pass\nsize = 3\nrun = launch(f)\ndef f(): pass"
    assert definitions_only(cell) == "import os\n\nsize = 3\n\ndef f(): pass"


def test_parsing_survives_another_thread_that_parses_during_a_garbage_collection():
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # it starts the thread, which mustn't happen in a collection

        def let_it_in(*_):
            other.submit(ast.parse, "1").result()

        gc.collect()
        gc.callbacks.append(let_it_in)
        try:
            tree = parse("x = [1, (2, f(3))]\n" * 1000)
        finally:
            gc.callbacks.remove(let_it_in)
    assert len(tree.body) == 1000
    assert gc.isenabled()
