"""What every lesson looks like to a student: its exercises, questions, predictions and links."""

import re

import nbformat
import pytest

from ddpgrade.checking.hints import hints_html
from tests.masters.lessons import LESSONS, REGION, REPOSITORY, answers, grade_id, master

pytestmark = pytest.mark.parametrize("lesson", LESSONS)
HEADING = r"### (Exercise \d+ · (easy|medium|hard)|Question \d+) · \d+ points?(: `\w+`)?\n"
FOLD = "<details><summary><b>Show the answer</b></summary>\n\n"


def released_cells(lesson):
    return nbformat.read(REPOSITORY / "notebooks" / lesson / f"{lesson}.ipynb", 4).cells


def test_each_answer_stands_under_a_heading_with_its_points(lesson):
    cells = released_cells(lesson)
    places = [n for n, cell in enumerate(cells) if grade_id(cell) in answers(master(lesson))]
    assert places
    assert [grade_id(cells[n]) for n in places if not re.match(HEADING, cells[n - 1].source)] == []


def test_each_hidden_test_is_folded_and_followed_by_the_checks_hints(lesson):
    from ddpgrade.checking.registry import find

    cells = released_cells(lesson)
    hidden = [n for n, cell in enumerate(cells) if (grade_id(cell) or "").endswith("_hidden")]
    assert hidden
    for n in hidden:
        assert cells[n].metadata.jupyter.source_hidden
        hints = find(grade_id(cells[n]).removesuffix("_hidden")).hints
        assert cells[n + 1].source == hints_html(hints), f"run `make refresh LESSON={lesson}`"


def test_each_practice_cell_has_its_own_import(lesson):
    sources = [c.source for c in released_cells(lesson) if re.search(r"(?m)^practice\(", c.source)]
    assert sources
    for source in sources:
        assert re.fullmatch(r'from ddplab.quiz import practice\n\npractice\("\w+"\)', source)


def test_each_predictions_answer_is_folded(lesson):
    texts = [cell.source for cell in released_cells(lesson) if cell.cell_type == "markdown"]
    after = [texts[n + 1] for n, text in enumerate(texts) if "**Predict.**" in text]
    assert after
    assert [text[:60] for text in after if not text.startswith(FOLD)] == []


def test_each_solution_opens_with_its_explanation(lesson):
    regions = {name: REGION.search(source)[2] for name, source in answers(master(lesson)).items()}
    assert [name for name, code in regions.items() if not code.lstrip().startswith("# ")] == []


def test_the_last_cell_links_to_the_next_lesson(lesson):
    following = [f"{name}/{name}" for name in LESSONS if name > lesson]
    assert f"](../{[*following, 'Welcome'][0]}.ipynb)" in released_cells(lesson)[-1].source
