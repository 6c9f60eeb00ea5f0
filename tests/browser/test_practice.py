"""The practice widget, used with a mouse and a keyboard in real JupyterLab."""

import re
import shutil

import nbformat
import pytest
from playwright.sync_api import expect

from ddplab.course import progress_file
from tests.masters.lessons import REPOSITORY
from tests.quiz.samples import HOSTILE, write_questions

IMPORT = "from ddplab.quiz import practice"


def open_questions(lab, lesson, *ids):
    """A notebook whose cell n shows the nth question; and those widgets."""
    folder = lab.new_folder()
    shutil.copy(REPOSITORY / "source" / lesson / "questions.toml", folder)
    notebook = lab.open(lab.new_notebook([IMPORT, *(f'practice("{id}")' for id in ids)], folder))
    notebook.run(0)
    return notebook, *(widget(notebook.run(n + 1)) for n in range(len(ids)))


def widget(output):
    return output.get_by_role("region", name="Practice question")


def blank(question, number):
    return question.get_by_role("button", name=f"Blank {number} of")


def option(question, text):
    return question.get_by_role("button", name=re.compile(f"^Option .: {re.escape(text)}$"))


def press(question, name):
    question.get_by_role("button", name=name, exact=True).click()


def saved_state(notebook, id):
    entry = progress_file.read(notebook.path.parent).sections["questions"].get(id)
    return entry and (entry["solved"], entry["attempts"])


@pytest.mark.slow
def test_three_misses_open_the_solution_and_last_through_a_reload_and_a_restart(lab):
    notebook, question = open_questions(lab, "01_process_groups", "backend")
    page, static = notebook.page, notebook.output(1).locator(".ddp-q-static")
    expect(question).to_contain_text("easy")
    expect(question).to_contain_text("3 of 3 attempts left")
    expect(static).to_be_hidden()
    press(question, "Run it")
    expect(question).to_contain_text("Fill every blank first.")
    question.get_by_text("Hint", exact=True).click()
    expect(question.get_by_text("A backend is a communication library")).to_be_visible()
    question.get_by_text("Common mistakes").click()
    expect(question.get_by_text("Copying the backend from a tutorial")).to_be_visible()

    option(question, '"cuda"').drag_to(blank(question, 1))
    press(question, "Run it")
    expect(question).to_contain_text(re.compile("Unknown backend type cuda.*not a backend", re.S))
    expect(question).to_contain_text("2 of 3 attempts left")
    expect(blank(question, 1)).to_have_accessible_name('Blank 1 of 1: "cuda", wrong')

    notebook.reload()
    expect(question).to_contain_text("2 of 3 attempts left")
    expect(question).to_contain_text("Unknown backend type cuda")
    option(question, '"nccl"').click()
    expect(blank(question, 1)).to_have_accessible_name('Blank 1 of 1: "nccl"')
    press(question, "Run it")
    expect(question).to_contain_text("1 of 3 attempts left")
    assert "part of every PyTorch build" not in page.content()
    assert "gloo" not in question.locator(".ddp-q-result").inner_text()

    notebook.restart_kernel()
    expect(question.get_by_role("alert")).to_contain_text("Run this cell again")
    notebook.reload()
    dead = page.get_by_text("Error displaying widget")
    expect(dead).to_be_attached()
    expect(dead).to_be_hidden()
    expect(static).to_be_visible()

    notebook.run(0)
    notebook.run(1)
    expect(question).to_contain_text("1 of 3 attempts left")
    option(question, '"mpi"').click()
    press(question, "Run it")
    expect(question).to_contain_text("No attempts left")
    expect(question.get_by_text("part of every PyTorch build")).to_be_visible()
    assert saved_state(notebook, "backend") == (False, 3)

    press(question, "Start over")
    expect(question).to_contain_text("3 of 3 attempts left")
    expect(question).not_to_contain_text("Worked solution")
    expect(blank(question, 1)).to_have_accessible_name("Blank 1 of 1: empty")
    assert saved_state(notebook, "backend") is None
    press(question, "Undo start over")
    expect(question).to_contain_text("No attempts left")
    assert saved_state(notebook, "backend") == (False, 3)


@pytest.mark.lessons
def test_drag_click_and_keyboard_all_answer(lab):
    notebook, sampler, choice = open_questions(lab, "03_samplers", "sampler", "first_batch")
    keyboard = notebook.page.keyboard

    option(sampler, "SequentialSampler").drag_to(sampler.get_by_text("not graded"))
    expect(blank(sampler, 1)).to_have_accessible_name("Blank 1 of 2: empty")
    option(sampler, "SequentialSampler").drag_to(blank(sampler, 2))
    expect(blank(sampler, 1)).to_have_accessible_name("Blank 1 of 2: empty")
    blank(sampler, 1).click()
    option(sampler, "SequentialSampler").click()
    press(sampler, "Run it")
    for rank in (0, 1):
        expect(sampler).to_contain_text(f"[rank {rank}] reads 8 samples: [[0, 1], [2, 3],")
    expect(sampler).to_contain_text("it runs, with the wrong result")

    # From the cell itself, without the mouse. To the notebook, b and d d are commands.
    notebook.cell(1).locator(".cm-content").click()
    keyboard.press("Escape")
    for _ in range(12):
        keyboard.press("Tab")
        if blank(sampler, 1).evaluate("blank => blank === document.activeElement"):
            break
    expect(blank(sampler, 1)).to_be_focused()
    for key in ["b", "x", "Delete"]:
        keyboard.press(key)
    expect(blank(sampler, 2)).to_have_accessible_name("Blank 2 of 2: empty")
    for key in ["Enter", "ArrowRight", "Space", "Enter"]:
        keyboard.press(key)
    expect(sampler).to_contain_text("Solved on attempt 2 of 3")
    expect(sampler.get_by_text("Only DistributedSampler knows")).to_be_visible()
    expect(notebook.page.locator(".jp-Cell")).to_have_count(3)

    choice.get_by_role("radio", name="[6, 7, 8]").click()
    press(choice, "Check")
    expect(choice).to_contain_text("The ranks don't take turns at batches.")
    expect(choice).not_to_contain_text("[rank 2]")
    choice.get_by_role("radio", name="[6, 7, 8]").focus()
    keyboard.press("ArrowUp")
    keyboard.press("Enter")
    expect(choice).to_contain_text("[rank 2] [2, 5, 8] [11, 14, 17]")
    assert saved_state(notebook, "sampler") == saved_state(notebook, "first_batch") == (True, 2)


@pytest.mark.lessons
def test_a_typed_letter_answers_and_never_reaches_the_notebook(lab):
    notebook, sampler, choice = open_questions(lab, "03_samplers", "sampler", "first_batch")
    keyboard, cells = notebook.page.keyboard, notebook.page.locator(".jp-Cell")

    def letters():
        names = [blank(sampler, n).get_attribute("aria-label").split(": ")[1] for n in (1, 2)]
        return "".join(option(sampler, name).inner_text()[0] for name in names)

    notebook.cell(1).locator(".cm-content").click()
    keyboard.press("Shift+Enter")  # which selects the next cell
    expect(notebook.cell(1).locator(".jp-InputPrompt")).to_have_text("[4]:")
    expect(sampler).to_be_visible()
    keyboard.type("ab")
    assert letters() == "AB"
    sampler.get_by_text("not graded").click()
    keyboard.type("ba")
    assert letters() == "BA"

    choice.get_by_text("not graded").click()
    keyboard.type("bdd")
    expect(choice.get_by_role("radio").nth(3)).to_be_checked()
    notebook.cell(2).locator(".jp-InputPrompt").click()
    keyboard.type("A")
    keyboard.press("Enter")
    expect(choice).to_contain_text("Solved on attempt 1")
    expect(cells).to_have_count(3)

    notebook.cell(0).locator(".jp-InputPrompt").click()  # elsewhere, B is still a command
    keyboard.type("b")
    expect(cells).to_have_count(4)


@pytest.mark.lessons
def test_an_answer_given_while_a_cell_runs_is_kept(lab):
    folder = write_questions(lab.new_folder())
    busy = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n1 / 0"
    notebook = lab.open(lab.new_notebook([f'{IMPORT}; practice("pick")', busy], folder))
    question = widget(notebook.run(0))
    notebook.start(1)
    question.get_by_role("radio").last.click()
    press(question, "Check")
    expect(question.get_by_role("alert")).to_contain_text("Your answer is waiting")
    (folder / "go").touch()
    expect(question).to_contain_text("Solved on attempt 1")
    expect(question.get_by_role("alert")).to_be_hidden()


@pytest.mark.slow
def test_text_stays_text_and_a_long_run_leaves_the_notebook_alone(lab):
    folder = write_questions(lab.new_folder())
    (folder / progress_file.FILE_NAME).write_text("{")
    cells = [IMPORT, 'practice("hostile")', 'practice("held")', 'print("meanwhile")']
    notebook = lab.open(lab.new_notebook(cells, folder))
    notebook.run(0)
    hostile, held = widget(notebook.run(1)), widget(notebook.run(2))

    expect(hostile.get_by_role("alert")).to_contain_text("was damaged")
    hostile.get_by_role("button", name="Option A").click()
    press(hostile, "Run it")
    expect(hostile).to_contain_text(f"[rank 0] {HOSTILE}")
    expect(
        notebook.output(1).locator(".ddp-q, .ddp-q-static").locator("img, script, a")
    ).to_have_count(0)
    assert notebook.page.evaluate("window.broken") is None

    option(held, "True").click()
    press(held, "Run it")
    expect(held).to_contain_text("Running…")
    expect(notebook.run(3)).to_contain_text("meanwhile")
    expect(held).to_contain_text("Running…")
    (folder / "go").touch()
    expect(held).to_contain_text("Solved on attempt 1")
    notebook.save()
    assert [len(cell.outputs) for cell in nbformat.read(notebook.path, 4).cells] == [0, 2, 2, 1]


# The lowest contrast between any visible text and the first opaque background behind it.
WORST_CONTRAST = """root => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (...colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(value => value / 255)
      .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const found = [...root.querySelectorAll(":not(style)")]
    .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.data?.trim()))
    .map(element => {
      const behind = [];
      for (let e = element; e; e = e.parentElement) {
        behind.unshift(getComputedStyle(e).backgroundColor);
      }
      const ratio = light(...behind, getComputedStyle(element).color) / light(...behind);
      return [Math.max(ratio, 1 / ratio), element.outerHTML];
    });
  return found.sort((a, b) => a[0] - b[0])[0];
}"""


@pytest.mark.slow
def test_it_is_legible_in_both_themes(lab, tmp_path):
    """The pictures are left in `tmp_path`, for a person to look at."""
    notebook, *questions = open_questions(lab, "04_training_step", "training_step", "never_synced")
    step, choice = questions
    for text in ("backward", "step", "clone"):
        option(step, text).click()
    press(step, "Run it")
    expect(step).to_contain_text("grad_fn")
    choice.get_by_role("radio", name="2 on rank 0").click()
    press(choice, "Check")
    expect(choice).to_contain_text("Worked solution")
    marks = [blank(step, number).inner_text()[-1] for number in (1, 2, 3)]
    assert marks == ["✓", "✓", "✗"], "right and wrong must differ by more than colour"

    backgrounds = set()
    for theme in ("light", "dark"):
        notebook.set_theme(theme)
        backgrounds.add(step.evaluate("root => getComputedStyle(root).backgroundColor"))
        for number, question in enumerate(questions):
            question.screenshot(path=tmp_path / f"{theme}-{number}.png")
            contrast, element = question.evaluate(WORST_CONTRAST)
            assert contrast >= 4.5, f"in the {theme} theme: {element}"
    assert len(backgrounds) == 2
