"""A check's cards, in a student's lesson."""

import re

import pytest
from playwright.sync_api import expect

from ddplab.course import progress_file
from tests.masters.lessons import LESSONS, answers, master
from tests.waiting import wait_until

pytestmark = pytest.mark.lessons
LESSON = LESSONS[0]
RIGHT = answers(master(LESSON))["global_mean"]
HANGS = """\
def global_mean(values):
    if dist.get_rank() == 0:
        dist.all_reduce(values)
    return 0.0"""
LOOPS = """\
import pathlib
def global_mean(values):
    while True: pathlib.Path({folder!r}, f"looping-{{dist.get_rank()}}").touch()"""
# The widest part of an output, against the room that there is for it.
OVERFLOW = """output => Math.max(...[...output.querySelectorAll("div")]
    .map(part => part.scrollWidth - part.clientWidth))"""


@pytest.fixture
def notebook(lab):
    return lab.open_lesson(LESSON)


def saved(notebook, task):
    return progress_file.read(notebook.path.parent).sections["exercises"][task]


def test_a_hang_is_a_card_that_fits_a_narrow_window_and_a_pass_leads_on(notebook):
    answer = notebook.index("def global_mean")
    todo = 'def global_mean(values):\n    raise NotImplementedError("TODO")'
    expect(notebook.answer(answer, todo)).to_contain_text("not written yet")

    output = notebook.answer(answer, HANGS)
    card = output.locator(".ddplab-fail")
    expect(card).to_contain_text(
        re.compile(r"would hang.*line 3\s+dist.all_reduce\(values\)", re.S)
    )
    error = output.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    expect(error).to_have_text("global_mean: it would hang on 2 ranks.")
    expect(error).to_be_hidden()
    card.locator(".lane .stuck").hover()
    expect(card.get_by_role("status")).to_contain_text("never finished")
    for button, words in (("Hint 1", "A mean is a total"), ("Worked solution", "dtype")):
        expect(card.get_by_text(words).first).to_be_hidden()
        card.get_by_text(button).click()
        expect(card.get_by_text(words).first).to_be_visible()

    card.get_by_text("Worked solution").click()  # its code may scroll
    notebook.page.set_viewport_size({"width": 683, "height": 900})
    assert card.evaluate(OVERFLOW) == 0
    notebook.page.set_viewport_size({"width": 1280, "height": 600})

    passed = notebook.answer(answer, RIGHT)
    expect(passed.locator("pre")).to_be_visible()
    passed.get_by_role("link", name="exercise share_seed").click()
    expect(notebook.page.get_by_role("heading", name="Exercise 4")).to_be_in_viewport()


def test_an_old_definition_and_an_interrupted_check_are_not_passes(notebook):
    answer, folder = notebook.index("def global_mean"), notebook.path.parent
    expect(notebook.answer(answer, RIGHT)).to_contain_text("passed on")
    assert saved(notebook, "global_mean") == {"passed": True}
    expect(notebook.answer(answer, RIGHT + "\n)")).to_contain_text("only your old definition")
    assert saved(notebook, "global_mean") == {"passed": False}

    expect(notebook.answer(answer, RIGHT)).to_contain_text("passed on")
    notebook.type(answer, LOOPS.format(folder=str(folder)))
    notebook.run(answer)
    # The check, and then a `%%ranks` cell with a comment above it, in the next exercise's place.
    script = notebook.index("def share_seed")
    notebook.type(script, "# my experiment\n%%ranks 2\nglobal_mean(None)")
    for cell in (answer + 1, script):
        output = notebook.start(cell)
        wait_until(lambda: len(list(folder.glob("looping-*"))) == 2)
        notebook.command("kernelmenu:interrupt")
        expect(output).to_contain_text(re.compile(r"Interrupted.*ranks 0 and 1.*line 3", re.S))
        assert output.inner_text().count("\n") < 8
        for file in folder.glob("looping-*"):
            file.unlink()
    assert saved(notebook, "global_mean") == {"passed": False}


def test_studying_alone_a_graded_question_is_marked_and_explained(notebook):
    answer = notebook.index("q_swapped_order = None")
    wrong = notebook.answer(answer, 'q_swapped_order = "b"')
    expect(wrong.locator(".ddplab-fail")).to_contain_text(re.compile("not the right.*order", re.S))
    assert saved(notebook, "q_swapped_order") == {"answered": False}
    right = notebook.answer(answer, 'q_swapped_order = "d"')
    expect(right.locator(".ddplab-pass")).to_contain_text(re.compile("is right.*order", re.S))
    assert saved(notebook, "q_swapped_order") == {"answered": True}
    expect(notebook.answer(answer, 'q_swapped_order = "a')).to_contain_text("old definition")
