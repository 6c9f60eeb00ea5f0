"""The first lesson as a student gets it."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.masters.lessons import LESSONS, REPOSITORY, answers, master

LESSON = LESSONS[0]


def test_a_student_solves_an_exercise_and_practises(lab):
    notebook = lab.open_lesson(LESSON)
    answer, check = notebook.index("def init_group"), notebook.index('check("init_group"')
    notebook.run(notebook.index("import torch"))

    notebook.run(answer)
    expect(notebook.run(check)).to_contain_text("not written yet")
    passed = notebook.answer(answer, answers(master(LESSON))["init_group"])
    expect(passed).to_contain_text(re.compile(r"passed on .* ranks"))
    expect(notebook.output(check)).not_to_contain_text("not written yet")

    question = notebook.run(notebook.index('practice("backend")')).get_by_role("region")
    question.get_by_role("button", name='"gloo"').click()
    question.get_by_role("button", name="Run it").click()
    expect(question).to_contain_text("[rank 1] joined on gloo")
    expect(question).to_contain_text("Solved on attempt 1 of 3")


@pytest.mark.slow
def test_a_master_opens_with_its_questions_readable(lab):
    folder = shutil.copytree(REPOSITORY / "source" / LESSON, lab.new_folder() / LESSON)
    notebook = lab.open(folder / f"{LESSON}.ipynb")
    output = notebook.output(notebook.index('practice("backend")'))

    expect(output).to_contain_text("backend=______")
    output.get_by_text("Hint").click()
    expect(output.get_by_text("A backend is a communication library")).to_be_visible()
    expect(output).not_to_contain_text("widget")
