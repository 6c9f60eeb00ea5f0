"""The real lessons, graded: the master once, and the unsolved notebook once."""

import html
import re
import shutil

import pytest
from nbgrader.utils import is_grade

from tests.classroom.mishaps import autograded, feedback, printed, results
from tests.classroom.tiny_course import answer, ddpgrade, empty_course
from tests.masters.lessons import (
    LESSONS,
    REPOSITORY,
    answers,
    code_cells,
    grade_id,
    leaked,
    master,
    points,
)

pytestmark = pytest.mark.slow

# nbval runs each master whole. Only this one does so here too, for real torchrun in the sandbox.
WHOLE = "04_training_step"
RIGHT_ON_FEW_RANKS = """\
def global_mean(values):
    totals = torch.tensor([values.sum(), len(values)], dtype=torch.float64)
    if dist.get_rank() < 3:
        dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()
"""


def hand_in(course, lesson, student, solved):
    folder = shutil.copytree(course / "notebooks" / lesson, course / "submitted" / student / lesson)
    answer(folder / f"{lesson}.ipynb", solved)


def grade(course, lesson, student, *options):
    done = ddpgrade(course, "grade", lesson, f"--student={student}", *options)
    assert done.exit_code == 0, done.output


def released(folder, lesson):
    course = empty_course(folder / "course")
    shutil.copytree(REPOSITORY / "source" / lesson, course / "source" / lesson)
    assert ddpgrade(course, "release", lesson).exit_code == 0
    return course


def text_of(page):
    return html.unescape(re.sub(r"<[^>]*>", "", page))


# tests/compatibility grades the first lesson in `make validate`.
@pytest.fixture(scope="module", params=LESSONS)
def graded(request, tmp_path_factory):
    lesson = request.param
    course = released(tmp_path_factory.mktemp("class"), lesson)
    hand_in(course, lesson, "master", answers(master(lesson)))
    hand_in(course, lesson, "untouched", {})
    grade(course, lesson, "master", *["--every-cell"] * (lesson == WHOLE))
    grade(course, lesson, "untouched", "--every-cell")
    return course, lesson


def failures(cell):
    errors = (o for o in cell.outputs if o.output_type == "error" or o.get("name") == "stderr")
    return [output.get("ename", "stderr") for output in errors]


def test_the_master_earns_everything_and_the_unsolved_notebook_nothing(graded):
    course, lesson = graded
    cells = code_cells(autograded(course, "master", lesson))
    assert [cell.outputs for cell in cells if failures(cell)] == []
    found = results(course, lesson)
    assert (found["master"].score, found["master"].notes) == (
        sum(points(master(lesson)).values()),
        (),
    )
    assert (found["untouched"].score, found["untouched"].notes) == (0, ())
    if lesson == WHOLE:
        assert "It is waiting for" not in printed(course, "master", lesson)
        assert "It is waiting for" in printed(course, "untouched", lesson)


def test_unsolved_only_the_exercises_fail_and_each_says_why(graded):
    course, lesson = graded
    for cell in code_cells(autograded(course, "untouched", lesson)):
        assert cell.execution_count, f"never ran:\n{cell.source}"
        if is_grade(cell):
            expected = ["CheckFailed"]
        elif (grade_id(cell) or "").startswith("q_"):
            expected = ["NotImplementedError"]  # nbgrader's stub stands outside any function.
        else:
            expected = []
        assert failures(cell) == expected, f"{cell.source}\n{cell.outputs}"


def test_feedback_shows_no_hidden_test_or_key(graded):
    course, lesson = graded
    for student, kinds in (("master", []), ("untouched", ["SOLUTION"])):
        page = feedback(course, student, lesson)
        assert all(test in page for test in points(master(lesson)))
        assert leaked(master(lesson), text_of(page), kinds=["HIDDEN TESTS", *kinds]) == []


def test_deleting_a_demonstrations_variable_above_an_answer_costs_nothing(tmp_path):
    lesson = "01_process_groups"
    course = released(tmp_path, lesson)
    solved = answers(master(lesson))
    hand_in(course, lesson, "ada", solved | {"global_mean": f"del run\n{solved['global_mean']}"})
    grade(course, lesson, "ada")
    assert results(course, lesson)["ada"].score == 22


def test_a_failed_hidden_test_gives_its_headline_without_its_sizes(tmp_path):
    lesson = "01_process_groups"
    course = released(tmp_path, lesson)
    hand_in(course, lesson, "ada", {"global_mean": RIGHT_ON_FEW_RANKS})
    grade(course, lesson, "ada")

    (exercise,) = (e for e in results(course, lesson)["ada"].exercises if e.id == "global_mean")
    assert (exercise.score, exercise.diagnosis) == (
        points(master(lesson))["global_mean_visible"],
        "it would hang.",
    )
    text = text_of(feedback(course, "ada", lesson))
    assert "it would hang." in text
    assert not re.search(r"[4-9] ranks|rank [3-9]", text)
