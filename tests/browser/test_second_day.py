"""Coming back to a lesson: after a restart, after reopening it, and with `ddplab fresh`."""

import re
import subprocess

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser.lab import PANEL
from tests.browser.test_practice import option, press, widget
from tests.masters.lessons import LESSONS, answers, master

pytestmark = pytest.mark.lessons
LESSON = LESSONS[0]
RIGHT = answers(master(LESSON))["global_mean"]


def test_questions_hints_and_checks_run_on_their_own_after_a_restart(lab):
    notebook = lab.open_lesson(LESSON)
    answer, asking = notebook.index("def global_mean"), notebook.index('practice("backend")')
    graded = notebook.index("q_local_rank = None")
    notebook.type(answer, RIGHT)
    notebook.type(graded, "q_local_rank = 1")
    notebook.save()
    question = widget(notebook.run(asking))
    expect(question).to_be_visible()

    notebook.restart_kernel()
    expect(question.get_by_role("alert")).to_contain_text("Run this cell again")
    hints = notebook.cell(answer + 3).locator("summary")
    expect(hints.nth(1)).to_be_hidden()
    hints.first.click()
    expect(hints.nth(1)).to_be_visible()
    expect(hints.nth(2)).to_be_hidden()
    expect(notebook.cell(answer + 2).locator(".cm-content")).to_be_hidden()

    checked = notebook.run(answer + 1)
    expect(checked).to_contain_text("as it was last saved")
    expect(checked).to_contain_text("passed on 2 and 3 ranks")
    expect(notebook.run(graded + 1)).to_contain_text("1 is right")
    notebook.run(asking)
    option(question, '"gloo"').click()
    press(question, "Run it")
    expect(question).to_contain_text("Solved on attempt 1")


def test_a_reopened_notebook_shows_what_was_solved(lab):
    notebook = lab.open_lesson(LESSON)
    first, second = (notebook.index(f'practice("{id}")') for id in ("backend", "two_machines"))
    blank, choice = widget(notebook.run(first)), widget(notebook.run(second))
    option(blank, '"gloo"').click()
    press(blank, "Run it")
    expect(blank).to_contain_text("Solved on attempt 1")
    notebook.reload()  # from here on, the kernel can't change the saved copies
    choice.get_by_role("radio").first.click()
    press(choice, "Check")
    expect(choice).to_contain_text("2 of 3 attempts left")
    lab.close_notebooks()

    reopened = lab.open(notebook.path)
    solved, tried = (reopened.output(n).locator(".ddp-q-static") for n in (first, second))
    expect(solved).to_contain_text("✓ Solved on attempt 1 of 3")
    expect(solved.locator("pre").first).to_contain_text('backend="gloo"')
    expect(tried).to_contain_text("2 of 3 attempts left")
    expect(tried).to_contain_text("Your last answer: One process")
    lab.close_notebooks()

    # Edited elsewhere, the notebook is no longer trusted, and runs no script.
    stored = nbformat.read(notebook.path, 4)
    stored.cells[0].source += " "
    nbformat.write(stored, notebook.path)
    untrusted = lab.open(notebook.path).output(first)
    expect(untrusted).to_contain_text("✓ Solved on attempt 1 of 3")
    untrusted.get_by_text("Worked solution").click()
    expect(untrusted.get_by_text("part of every PyTorch build")).to_be_visible()
    assert not re.search("customElements|display: none|Error", untrusted.inner_text())


def test_a_fresh_copy_waits_until_the_open_lesson_is_saved_and_shut_down(lab):
    course = lab.new_course()
    notebook = lab.open_lesson(LESSON, course)
    answer = notebook.index("def global_mean")
    notebook.type(answer, "unsaved = 'work'")

    def fresh():
        return subprocess.run(["ddplab", "fresh", "1"], cwd=course, capture_output=True, text=True)

    refused = fresh()
    assert refused.returncode == 1 and "Close and Shut Down Notebook" in refused.stderr
    assert not list(course.glob("*-old-*"))
    notebook.page.get_by_role("menuitem", name="File").click()
    expect(notebook.page.get_by_text("Close and Shut Down Notebook")).to_be_visible()
    notebook.page.keyboard.press("Escape")

    notebook.save()
    notebook.page.evaluate(f"() => {PANEL}.sessionContext.shutdown()")
    assert fresh().returncode == 0
    kept = nbformat.read(course / f"{LESSON}-old-1" / notebook.path.name, 4)
    assert kept.cells[answer].source == "unsaved = 'work'"
    expect(lab.open(notebook.path).run(answer + 1)).to_contain_text("not written yet")
