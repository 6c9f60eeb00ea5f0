"""The welcome notebook, and how notes look where Jupyter trusts nothing."""

import nbformat
import pytest
from playwright.sync_api import expect

from ddplab.course import lessons_folder, was_opened
from ddplab.course.copying import copy_lessons
from ddplab.display.views import note_html
from tests.masters.lessons import LESSONS

WORDS = "Between $1 and $2 <img src=x>"


@pytest.mark.slow
def test_an_untrusted_note_keeps_its_look_and_progress_leads_to_the_next_lesson(lab):
    folder = lab.new_folder()
    copy_lessons(lessons_folder(), folder)
    path = folder / "Welcome.ipynb"
    stored = nbformat.read(path, 4)
    last = len(stored.cells) - 1
    note = nbformat.v4.new_output("display_data", {"text/html": note_html(WORDS, "caution")})
    stored.cells[last].outputs = [note]
    nbformat.write(stored, path)

    assert not was_opened(folder)
    notebook = lab.open(path)
    card = notebook.output(last).locator(".ddplab-caution")
    expect(card).to_have_css("border-left-width", "4px")
    expect(card).to_have_text(f"!{WORDS}")

    progress = notebook.run(last)
    expect(progress).to_contain_text("Next: exercise")
    progress.get_by_role("link").first.click()
    expect(notebook.page.get_by_role("tab", name=f"{LESSONS[0]}.ipynb")).to_be_visible()
    assert was_opened(folder)
