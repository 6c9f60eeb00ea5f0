import html
import re

import pytest

from ddpgrade.classroom.gradebook.read_grades import ExerciseResult, Result
from ddpgrade.classroom.report.page import render
from ddpgrade.classroom.report.summary import CommonMistake, summarize
from tests.classroom.rosters import CANVAS, enrol, released_course
from tests.classroom.tiny_course import LESSON, RIGHT, ddpgrade, hand_in


def graded(score, diagnosis="", kind="wrong"):
    exercises = (ExerciseResult("mean", score, 10, diagnosis, kind if diagnosis else "passed"),)
    return Result("s", "01", "graded", score, 10, exercises=exercises)


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_only_graded_submissions_count_and_one_mistake_is_one_row():
    summary = summarize(
        [
            graded(10),
            graded(11),
            graded(3, "rank 1 got 4.5 as float32."),
            graded(0, "rank 2 got -1e-3 as float32."),
            graded(0, "2 ranks hang."),
            graded(0, "not written yet.", "unwritten"),
            Result("gone", "01", "missing", 0, 10),
            Result("broken", "01", "not graded", None, 10, "corrupt"),
        ]
    )
    assert (summary.mean, summary.median) == (4, 1.5)
    assert summary.histogram == [3, 0, 0, 1, 0, 0, 0, 0, 0, 2]
    (mean,) = summary.exercises
    assert (mean.passed, mean.partly, mean.failed, mean.untouched) == (2, 1, 3, 1)
    assert mean.pass_rate == pytest.approx(1 / 3)
    assert mean.diagnoses == (
        CommonMistake("mean", "rank N got N as float32.", 2),
        CommonMistake("mean", "2 ranks hang.", 1),
    )


def test_students_text_stays_text_and_the_page_needs_no_other_file():
    markup = "<img src=x> {{ 7 * 7 }}"
    page = render([summarize([graded(0, markup), Result(markup, markup, "not graded", None, 1)])])
    assert words(page).count(markup) == 2
    assert not re.search(r"<(img|script|link)|url\(", page)


def test_a_lesson_that_is_not_graded_yet_has_no_figures():
    text = words(render([summarize([Result("s", "01", "not graded", None, 10, "not run")])]))
    assert "0 graded, 1 not graded, 0 missing" in text and "median" not in text


def test_the_command_reports_a_graded_class_and_overwrites_only_a_report(
    tmp_path, tmp_path_factory
):
    course = released_course(tmp_path, tmp_path_factory)
    enrol(course, CANVAS)
    hand_in(course, "student01", RIGHT | {"double": "def double(x):\n    return x"})
    ddpgrade(course, "grade", LESSON)

    assert [ddpgrade(course, "report").exit_code for _ in range(2)] == [0, 0]
    text = words((course / "report.html").read_text("utf-8"))
    assert "1 graded, 0 not graded, 1 missing" in text and "the mean is 1.5" in text
    assert "double 0% 0 / 0 / 1 0 0 of 5 q_fruit 100% 1 / 0 / 0 0 1.5 of 1.5" in text
    assert "double(2) should be four" in text
    assert "is no class report" in ddpgrade(course, "report", "gradebook.db").stderr
