"""A class that the release graded opens whole, under the release's nbgrader_config.py."""

import shutil
import subprocess

import nbformat
import pytest

from tests.compatibility import released
from tests.compatibility.released import CONFIG, FIRST, FIXTURES, load, run

EXPECTED = load("expected.json")["class"]
GRADED = list(EXPECTED["auto_scores"])
# The release gave an LMS rows with no score, which cleared any grade that was typed there.
for lms in ("canvas", "moodle"):
    EXPECTED["exports"][lms] = [row for row in EXPECTED["exports"][lms] if row[-1] not in ",-"]


@pytest.fixture
def course(files, tmp_path):
    return released.restore_class(files, tmp_path)


def test_the_exports_are_the_same(course):
    assert released.exports(course) == EXPECTED["exports"]


def test_the_report_has_the_same_figures_diagnoses_and_reasons(course):
    assert released.report_rows(course) == EXPECTED["report"]


def test_feedback_from_the_stored_records_says_the_same(course):
    released.generate_feedback(course)
    for student, expected in EXPECTED["feedback"].items():
        page = released.feedback_page(course, student)
        assert released.table_rows(page) == expected["rows"]
        text = released.text_of(page)
        # nbgrader's own remark on an untouched answer passed for the instructor's comment.
        assert {passage for passage in expected["passages"] if passage not in text} <= {
            "No response."
        }


def test_releasing_todays_lesson_keeps_the_grades(course):
    run(course, "ddpgrade", "release", FIRST)
    assert (course / "notebooks" / FIRST / f"{FIRST}.ipynb").is_file()
    assert released.gradebook_entries(course) == EXPECTED["gradebook"]
    assert released.exports(course) == EXPECTED["exports"]


def submitted(course):
    paths = (path for path in (course / "submitted").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.name != "collected.json"}


def test_collect_knows_what_it_has_collected(course, files, tmp_path_factory):
    before = submitted(course)
    assert "ben: unchanged" in run(course, "ddpgrade", "collect", FIRST, files / "uploads/second")
    # ben's uploads have no times, so only collected.json tells that this one was replaced.
    output = run(course, "ddpgrade", "collect", FIRST, files / "uploads/first")
    assert "ben: older" in output
    assert "ada: unchanged" in output
    assert submitted(course) == before

    third = tmp_path_factory.mktemp("third")
    shutil.copytree(files / "notebooks" / FIRST, third / "ben")
    assert "ben: replaced" in run(course, "ddpgrade", "collect", FIRST, third)
    history = course / "submitted/ben/.history" / FIRST
    kept = sorted(path.relative_to(history).as_posix() for path in history.glob("*/*.ipynb"))
    assert kept == [f"1/{FIRST}.ipynb", "2/homework.ipynb"]


def was_run(course, student):
    """The fixture's notebooks have no execution counts."""
    notebook = nbformat.read(course / "autograded" / student / FIRST / f"{FIRST}.ipynb", 4)
    return any(cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.lessons
def test_regrading_a_right_and_a_partly_wrong_notebook_keeps_every_score_and_comment(course):
    output = run(course, "ddpgrade", "grade", FIRST, "--force", exit_code=1)  # cy's is damaged

    assert all(was_run(course, student) for student in GRADED), output
    scores = {student: released.auto_scores(course, FIRST, student) for student in GRADED}
    assert scores == EXPECTED["auto_scores"]
    assert released.gradebook_entries(course) == EXPECTED["gradebook"]
    assert released.exports(course) == EXPECTED["exports"]
    assert "Weigh each mean." in released.feedback_page(course, "ben")


@pytest.mark.slow
def test_nbgraders_own_commands_work_with_the_released_config(files, tmp_path):
    course = released.make_course(tmp_path, FIRST, FIXTURES / CONFIG)
    folder = course / "submitted/ben" / FIRST
    folder.mkdir(parents=True)
    shutil.copy(files / "uploads/second/ben/homework.ipynb", folder / f"{FIRST}.ipynb")

    for command in ("generate_assignment", "autograde", "generate_feedback"):
        subprocess.run(["nbgrader", command, FIRST], cwd=course, check=True)

    assert released.auto_scores(course, FIRST, "ben") == EXPECTED["auto_scores"]["ben"]
    assert "5 / 22" in released.text_of(released.feedback_page(course, "ben"))
