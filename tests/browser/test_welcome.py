"""What `ddplab start` opens: Welcome, the panels and the terminal."""

import re
import shutil
import subprocess

import nbformat
import pytest
from playwright.sync_api import expect

from ddplab.course import progress_file
from ddplab.course.lab import was_opened
from ddplab.display.views import note_html
from tests.masters.lessons import LESSONS
from tests.waiting import wait_until

pytestmark = pytest.mark.lessons
WORDS = "Between $1 and $2 <img src=x>"


def test_welcome_starts_the_course_and_later_continues_it(lab):
    course = lab.new_course()
    assert not was_opened(course)
    page = lab.open(course / "Welcome.ipynb").page
    expect(page.locator(".ddplab-done")).to_have_count(len(LESSONS))
    page.get_by_role("link", name="Start", exact=True).click()
    expect(page.get_by_role("heading", name="1. Process groups")).to_be_in_viewport()
    wait_until(lambda: was_opened(course))  # JupyterLab shows a notebook before its checkpoint
    lab.close_notebooks()

    second = course / LESSONS[1]
    progress_file.write(second, "exercises", "pick_device", {"passed": True})
    (course / LESSONS[2] / "questions.toml").unlink()
    done = subprocess.run(["ddplab", "start", "--no-lab"], cwd=second, capture_output=True)
    assert re.findall(rb"Added (.*)", done.stdout) == [f"{LESSONS[2]}/questions.toml".encode()]

    page = lab.open(course / "Welcome.ipynb").page
    expect(page.get_by_role("link", name="Continue")).to_be_visible()
    expect(page.locator(".ddplab-done").nth(1)).to_be_visible()
    widths = [bar.bounding_box()["width"] for bar in page.locator(".ddplab-done").all()]
    assert [width > 0 for width in widths] == [name == second.name for name in LESSONS]
    page.get_by_role("link", name="Continue").click()
    expect(page.get_by_role("heading", name="Exercise 2")).to_be_in_viewport()


def test_a_student_has_no_instructors_panels_and_a_terminal_with_ddplab(lab):
    notebook = lab.open(lab.new_notebook(["pass"]))
    page, found = notebook.page, lab.root / "found.txt"
    expect(page.get_by_role("menuitem", name="Kernel")).to_be_visible()
    expect(page.get_by_text(re.compile("Create Assignment|Nbgrader"))).to_have_count(0)
    commands = page.evaluate("window.jupyterapp.commands.listCommands()")
    assert [name for name in commands if name.startswith("nbgrader:open")] == []

    notebook.command("terminal:create-new")
    page.locator(".xterm").click()
    page.keyboard.type("command -v ddplab > draft.txt; mv draft.txt found.txt; exit\n")
    wait_until(found.exists)
    assert found.read_text().strip() == shutil.which("ddplab")


def test_an_untrusted_note_keeps_its_look(lab):
    path = lab.new_notebook(["pass"])
    stored = nbformat.read(path, 4)
    note = nbformat.v4.new_output("display_data", {"text/html": note_html(WORDS, "caution")})
    stored.cells[0].outputs = [note]
    nbformat.write(stored, path)

    card = lab.open(path).output(0).locator(".ddplab-caution")
    expect(card).to_have_css("border-left-width", "4px")
    expect(card).to_have_text(f"!{WORDS}")
