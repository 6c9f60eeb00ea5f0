"""A release follows the term's lessons and points, and those of the masters."""

import copy
import shutil

import nbformat
import pytest

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.release.points import points_in_force, show_points
from tests.classroom.rosters import enrol, released_course
from tests.classroom.tiny_course import LESSON, MASTER, ddpgrade, exported, save, snapshot
from tests.masters.lessons import LESSONS, master

HEADED = MASTER.replace(
    '# %% solution="double"',
    "# %% [markdown]\n# > **Exercise 1 · easy · 5 points.** Worth 2 points more than nothing.\n\n"
    '# %% solution="double"',
)


@pytest.fixture
def course(tmp_path, tmp_path_factory):
    return released_course(tmp_path, tmp_path_factory)


@pytest.mark.parametrize(
    ("text", "points", "tests", "heading"),
    [
        (HEADED.replace("points=3", "points=0.5"), "", [2, 0.5, 1.5], "2.5 points"),
        (HEADED, "double = 1\nq_fruit_test = 0", [0.4, 0.6, 0], "1 point"),
    ],
    ids=["master", "term"],
)
def test_points_reach_the_notebook_its_heading_and_the_gradebook(
    course, text, points, tests, heading
):
    save(course, text)
    (course / "term.toml").write_text(f"[lessons.{LESSON}.points]\n{points}")
    before = snapshot(course / "source")

    assert f"{LESSON} has no due date." in ddpgrade(course, "release").stdout

    cells = nbformat.read(course / "notebooks" / LESSON / f"{LESSON}.ipynb", 4).cells
    marks = [cell.metadata.get("nbgrader", {}) for cell in cells]
    assert [each["points"] for each in marks if each.get("grade")] == tests
    assert (
        cells[2].source == f"> **Exercise 1 · easy · {heading}.** Worth 2 points more than nothing."
    )
    with Course.open(course).gradebook() as book:
        assert book.find_assignment(LESSON).max_score == pytest.approx(sum(tests))
    assert snapshot(course / "source") == before


@pytest.mark.parametrize(
    ("points", "cause"),
    [("doubel = 1", "Did you mean double?"), ("double = 1\ndouble_hidden = 1", "sets both")],
)
def test_points_for_no_one_test_stop_every_command(course, points, cause):
    (course / "term.toml").write_text(f"[lessons.{LESSON}.points]\n{points}")
    done = ddpgrade(course, "export", "grades.csv")
    assert done.exit_code == 1 and cause in done.stderr


def test_an_export_follows_the_lessons_and_points_without_a_release(course):
    enrol(course, "id\nada\n")
    with Course.open(course).gradebook() as book:
        book.add_assignment("02_deleted")
    (course / "term.toml").write_text(f"lessons.{LESSON}.points.double = 1")
    assert {key: row[1] for key, row in exported(course).items()} == {("ada", LESSON): "2.5"}


def test_two_notebooks_may_give_one_grade_id_different_points(course):
    first = course / "source" / LESSON / f"{LESSON}.ipynb"
    shutil.copy(first, first.with_name("second.ipynb"))
    save(course, MASTER.replace("points=3", "points=7"))
    opened = Course.open(course)
    points = [points_in_force(opened, LESSON, name) for name in (LESSON, "second")]
    assert [each["double_hidden"] for each in points] == [7, 3]


@pytest.mark.parametrize("lesson", LESSONS)
def test_every_heading_of_the_course_is_right_and_follows_its_tests(lesson):
    written = master(lesson)
    renewed = copy.deepcopy(written)
    show_points(renewed)
    assert renewed == written

    for cell in renewed.cells:
        if cell.metadata.get("nbgrader", {}).get("grade"):
            cell.metadata.nbgrader.points = 0
    show_points(renewed)
    lines = [line for cell in renewed.cells for line in cell.source.splitlines()]
    headings = [line for line in lines if line.startswith(("### Exercise", "### Question"))]
    assert headings and all(" · 0 points" in line for line in headings)
    assert all("` | 0 |" in line for line in lines if line.startswith("> | ") and "`main_" in line)


def test_lessons_that_are_deleted_or_not_taught_are_withdrawn_whole(course):
    for name in ("02_deleted", "03_untaught"):
        shutil.copytree(course / "notebooks" / LESSON, course / "notebooks" / name)
        (course / "notebooks" / name / f"{LESSON}.ipynb").rename(
            course / "notebooks" / name / f"{name}.ipynb"
        )
    save(course, MASTER, "03_untaught")
    (course / "term.toml").write_text(f"taught = ['{LESSON}']")
    (course / "withdrawn" / "02_deleted").mkdir(parents=True)
    work = snapshot(course / "notebooks" / "02_deleted")

    assert ddpgrade(course, "release").exit_code == 0

    assert [folder.name for folder in (course / "notebooks").iterdir()] == [LESSON]
    assert snapshot(course / "withdrawn" / "02_deleted.2") == work
    assert "isn't taught this term" in ddpgrade(course, "release", "03_untaught").stderr
