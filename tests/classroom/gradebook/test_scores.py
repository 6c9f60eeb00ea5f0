"""Scores as an instructor meets them: by hand, late, rescaled, and through nbgrader's commands."""

import csv
import html
import shutil
import subprocess
import sys
from datetime import timedelta

import filelock
import nbformat
import pytest
from nbgrader.apps import NbGraderAPI

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.gradebook.lateness import in_words
from tests.classroom.mishaps import feedback, gradebook, results
from tests.classroom.rosters import released_course
from tests.classroom.tiny_course import (
    LESSON,
    MASTER,
    RIGHT,
    configure,
    ddpgrade,
    exported,
    hand_in,
    save,
    snapshot,
)
from tests.compatibility.released import text_of

WRONG = RIGHT | {"double": "def double(x):\n    return x"}
DUE = "2020-01-01 12:00 UTC"
ZERO = 'c.LateSubmissionPlugin.penalty_method = "zero"'
HOURLY = """\
from nbgrader.plugins import BasePlugin

class Hourly(BasePlugin):
    def late_submission_penalty(self, student_id, score, total_seconds_late):
        return total_seconds_late / 3600
"""
slow = pytest.mark.slow


@pytest.fixture
def course(tmp_path, tmp_path_factory):
    return released_course(tmp_path, tmp_path_factory)


def run(course, *arguments, exit_code=0):
    done = ddpgrade(course, *arguments)
    assert done.exit_code == exit_code, done.output
    return done.output


def submit(course, student, answers, time=""):
    folder = hand_in(course, student, answers).parent
    (folder / "timestamp.txt").write_text(time)
    (folder / "submission_secret.txt").write_text(student)


def by_hand(course, test, score, comment=None):
    with gradebook(course) as book:
        book.find_grade(test, LESSON, LESSON, "ada").manual_score = score
        book.find_comment("double", LESSON, LESSON, "ada").manual_comment = comment
        book.db.commit()


def score(course, student="ada"):
    return exported(course)[student, LESSON][0]


def report(course):
    run(course, "report")
    return text_of((course / "report.html").read_text("utf-8").replace("<td", " <td"))


def formgrader(course):
    """What Formgrader's buttons and lists call."""
    (course.parent / "exchange").mkdir(exist_ok=True)
    config = Course.open(course).config
    config.Exchange.root = str(course.parent / "exchange")
    return NbGraderAPI(config=config)


def test_formgrader_lists_the_class_whatever_a_timestamp_holds(course):
    times = {"ada": "", "ben": "soon", "cy": "2024-03-14 23:59 UTC"}
    for student, time in times.items():
        submit(course, student, RIGHT, time)
    run(course, "grade", LESSON, exit_code=1)
    rows = formgrader(course).get_submissions(LESSON)
    assert {row["student"]: row["score"] for row in rows} == {"ada": 6.5, "ben": 0, "cy": 6.5}


def test_a_manual_grade_is_set_aside_for_a_new_answer_and_returns_with_the_old(course):
    submit(course, "ada", WRONG)
    run(course, "grade", LESSON)
    by_hand(course, "double_visible", 1.5, "Nearly.")
    assert score(course) == "3"

    submit(course, "ada", RIGHT)
    shown = 'set aside: 1.5 for double_visible, the comment "Nearly."'
    assert shown in run(course, "grade", LESSON) and shown in report(course)
    assert score(course) == "6.5" and "Nearly." not in feedback(course, "ada")
    with gradebook(course) as book:
        assert shown in book.find_comment("double", LESSON, LESSON, "ada").auto_comment
        assert book.find_submission_notebook(LESSON, LESSON, "ada").flagged

    submit(course, "ada", {"double": WRONG["double"] + "  \n\n", "q_fruit": "q_fruit = 'fig'"})
    assert "set aside" not in run(course, "grade", LESSON)
    assert score(course) == "1.5" and "Nearly." in feedback(course, "ada")


@slow
@pytest.mark.parametrize("through_nbgrader", [False, True])
def test_a_manual_grade_from_the_last_release_follows_its_answer_too(course, through_nbgrader):
    submit(course, "ada", WRONG)
    run(course, "grade", LESSON)
    by_hand(course, "double_visible", 1.5)
    with gradebook(course) as book:
        book.db.connection().exec_driver_sql("DROP TABLE ddpgrade_manual_grades")
        book.db.commit()

    for answers, expected in (({"double": "double = abs"}, "1.5"), (WRONG, "3")):
        submit(course, "ada", WRONG | answers)
        if through_nbgrader:
            assert formgrader(course).autograde(LESSON, "ada")["success"]
        else:
            run(course, "grade", LESSON)
        assert score(course) == expected


@slow
def test_a_manual_grade_outlasts_a_damaged_upload_and_a_mended_test(course):
    submit(course, "ada", WRONG)
    run(course, "grade", LESSON)
    by_hand(course, "double_visible", 1.5)
    hand_in(course, "ada", WRONG).write_text("{")
    run(course, "grade", LESSON, exit_code=1)
    submit(course, "ada", WRONG)
    save(course, MASTER.replace("double(2) == 4", "double(0) == 0"))
    assert "ada: 3/6.5" in run(course, "grade", LESSON)


@slow
def test_late_work_earns_nothing_by_hand_either_until_it_has_an_extension(course):
    configure(course, ZERO)
    run(course, "due", LESSON, DUE)
    submit(course, "ada", WRONG, "2020-01-02 15:00:00 +01:00")
    lines = run(course, "grade", LESSON)
    assert f"is due {DUE}" in lines and "ada: 0/6.5, 1 day 2 hours late" in lines
    times = f"Due {DUE}. Handed in 2020-01-02 14:00 UTC, 1 day 2 hours late."
    assert times in text_of(feedback(course, "ada"))
    by_hand(course, "double_hidden", 3)
    assert score(course) == "0"

    run(course, "due", LESSON, "2020-01-03 12:00 UTC", "--student=ada")
    assert "Score: 4.5 / 6.5" in feedback(course, "ada")
    assert score(course) == "4.5" and "the mean is 4.5" in report(course)
    assert "ada: 4.5/6.5, extended to 2020-01-03 12:00 UTC" in run(course, "grade", LESSON)


@slow
def test_archived_work_follows_the_points_and_has_no_score_under_a_new_test(course):
    submit(course, "ada", RIGHT)
    run(course, "grade", LESSON)
    by_hand(course, "double_visible", 1.5)
    shutil.rmtree(course / "submitted")
    lowered = MASTER.replace("points=2", "points=1").replace("points=3", "points=2")
    save(course, lowered)
    run(course, "release")
    assert exported(course)["ada", LESSON] == ("4.5", "4.5", "graded")
    assert "Score: 4.5 / 4.5" in feedback(course, "ada")
    assert formgrader(course).get_student("ada")["score"] == 4.5

    save(course, lowered.replace("double(2) == 4", "double(2) == 5"))
    run(course, "release")
    assert "put the submission back" in results(course)["ada"].reason


@slow
def test_a_failed_test_worth_nothing_is_shown_as_failed(course):
    save(course, MASTER.replace("points=1.5", "points=0"))
    submit(course, "ada", {"double": RIGHT["double"]})
    run(course, "grade", LESSON)
    page = feedback(course, "ada")
    assert 'class="test fail" data-cell="q_fruit_test"' in page and "No response" not in page
    assert "q_fruit 0% 0 / 0 / 1" in report(course)


@slow
def test_a_written_answer_waits_for_its_grade_and_is_shown_as_written(course):
    file = course / "source" / LESSON / f"{LESSON}.ipynb"
    master = nbformat.read(file, 4)
    settings = {"grade": True, "solution": True, "locked": False, "task": False, "points": 2}
    why = {"nbgrader": settings | {"grade_id": "why", "schema_version": 3}}
    master.cells.append(nbformat.v4.new_markdown_cell("Because.", metadata=why))
    nbformat.write(master, file)
    run(course, "release")
    submit(course, "ada", RIGHT | {"why": "As 1 < 2 <b>"})
    assert "need a manual grade: why" in run(course, "grade", LESSON, exit_code=1)
    page = feedback(course, "ada")
    assert "No score yet" in page and html.escape("As 1 < 2 <b>") in page
    by_hand(course, "why", 2)
    assert score(course) == "8.5"


@slow
def test_a_late_rule_in_the_course_folder_works_beside_the_terms(course, monkeypatch):
    monkeypatch.delitem(sys.modules, "hourly", raising=False)
    (course / "hourly.py").write_text(HOURLY)
    configure(course, 'c.AssignLatePenalties.plugin_class = "hourly.Hourly"')
    (course / "term.toml").write_text("[late]\npercent_per_day = 20\n")
    run(course, "due", LESSON, DUE)
    for student, time in {"ada": "13:00", "ben": "15:00"}.items():
        submit(course, student, RIGHT, f"2020-01-01 {time} UTC")
    submit(course, "cy", RIGHT)
    assert "the submission has no time" in run(course, "grade", LESSON, exit_code=1)
    assert [score(course, student) for student in ("ada", "ben", "cy")] == ["5.2", "3.5", ""]

    configure(course, 'c.AssignLatePenalties.plugin_class = "hourly.Daily"')
    assert "late rule in nbgrader_config.py" in run(course, "export", "grades.csv", exit_code=1)


def test_nothing_is_missing_before_it_is_due_or_in_a_lesson_that_is_not_taught(course):
    for other in ("02_dropped", "03_deleted"):
        save(course, MASTER, other)
    with gradebook(course) as book:
        book.add_student("ada")
        book.add_student("ben")
        book.add_assignment("02_dropped")
        book.add_assignment("03_deleted")
    shutil.rmtree(course / "source" / "03_deleted")
    (course / "term.toml").write_text(f'taught = ["{LESSON}"]\n')
    not_due, missing = ("", "6.5", "not due"), ("0", "6.5", "missing")
    assert exported(course) == {("ada", LESSON): not_due, ("ben", LESSON): not_due}
    run(course, "due", LESSON, DUE)
    run(course, "due", LESSON, "2999-01-01 12:00 UTC", "--student=ben")
    assert exported(course) == {("ada", LESSON): missing, ("ben", LESSON): not_due}


@slow
def test_work_that_collect_could_not_match_is_never_a_zero(course):
    with gradebook(course) as book:
        book.add_student("ada")
    run(course, "due", LESSON, DUE)
    shutil.copytree(course / "notebooks" / LESSON, course.parent / "uploads" / "someone")
    run(course, "collect", LESSON, "../uploads", exit_code=1)
    assert exported(course)["ada", LESSON] == ("", "6.5", "not graded")


@slow
def test_nbgrader_and_formgrader_give_the_same_scores_and_no_false_zero(course):
    (course / "term.toml").write_text("[late]\npercent_per_day = 20\n")
    run(course, "due", LESSON, DUE)
    submit(course, "ada", RIGHT, "2020-01-01 08:00:00 -0500")
    submit(course, "ben", RIGHT, "2020-01-01 08:00:00 UTC")
    api = formgrader(course)
    assert api.autograde(LESSON, "ada")["success"]
    with gradebook(course) as book:
        assert book.find_submission(LESSON, "ada").late_submission_penalty == pytest.approx(1.3)
        book.add_student("cy", last_name="=1+1, jr")

    shown = [
        api.get_submissions(LESSON)[0],
        api.get_submission(LESSON, "ada"),
        api.get_student_submissions("ada")[0],
        api.get_notebook_submissions(LESSON, LESSON)[0],
        api.get_student_notebook_submissions("ada", LESSON)[0],
        api.get_student("ada"),
        next(student for student in api.get_students() if student["id"] == "ada"),
    ]
    assert [row["score"] for row in shown] == pytest.approx([5.2] * 7)

    subprocess.run(["nbgrader", "export"], cwd=course, check=True)
    with (course / "grades.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(r["student_id"], r["raw_score"], r["score"], r["status"]) for r in rows] == [
        ("ada", "6.5", "5.2", "graded"),
        ("ben", "", "", "not graded"),
        ("cy", "0.0", "0.0", "missing"),
    ]
    assert rows[2]["last_name"] == "'=1+1, jr"


@slow
def test_released_feedback_is_never_out_of_date(course):
    for student in ("ada", "ben"):
        submit(course, student, WRONG, "2020-01-01 08:00:00 UTC")
    run(course, "grade", LESSON)
    by_hand(course, "double_hidden", 2, "Close.")
    submit(course, "ben", RIGHT, "2020-01-02 08:00:00 UTC")
    assert formgrader(course).release_feedback(LESSON)["success"]
    (page,) = course.parent.glob("exchange/ddplab/feedback/*.html")
    assert "Score: 3.5 / 6.5" in page.read_text("utf-8") and "Close." in page.read_text("utf-8")


@slow
def test_nbgrader_autograde_touches_nothing_while_another_grader_runs(course):
    submit(course, "ada", RIGHT)
    run(course, "grade", LESSON)
    before = snapshot(course / "autograded" / "ada")
    with filelock.FileLock(course / "autograded" / ".lock"):
        done = formgrader(course).autograde(LESSON, "ada")
    assert not done["success"] and "is running in this course" in done["log"]
    assert snapshot(course / "autograded" / "ada") == before
    assert formgrader(course).autograde(LESSON, "ada")["success"]


@pytest.mark.parametrize(
    ("seconds", "words"), [(1, "1 minute"), (7200, "2 hours"), (86_461, "1 day 2 minutes")]
)
def test_lateness_in_words(seconds, words):
    assert in_words(timedelta(seconds=seconds)) == words
