import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.gradebook.read_grades import Result
from ddpgrade.classroom.lms.export import lms_csv, plain_csv
from ddpgrade.classroom.lms.lms_columns import lms_column
from ddpgrade.classroom.lms.lms_grades import Exported, LmsGrades
from ddpgrade.classroom.lms.students import Student
from tests.classroom.rosters import CANVAS, enrol, released_course
from tests.classroom.tiny_course import LESSON, MASTER, ddpgrade, hand_in, save

RESULTS = [
    Result("s1", "01", "graded", 0.1 + 0.2, 10),
    Result("s1", "02", "missing", 0, 6.5),
    Result("=1+1", "01", "not graded", None, 10, "corrupt"),
    Result("=1+1", "02", "graded", 6.5, 6.5),
]
PEOPLE = [Student("s1", "Student", "01, Jr.", "s1@example.edu", "101")]


@pytest.fixture
def course(tmp_path, tmp_path_factory):
    course = released_course(tmp_path, tmp_path_factory)
    enrol(course, CANVAS)
    return course


def cells(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


def to_csv(results, layout="plain", students=()):
    if layout == "plain":
        return plain_csv(results)
    lessons = sorted({result.lesson for result in results})
    by_lesson = ([result for result in results if result.lesson == name] for name in lessons)
    columns = [lms_column(each, LmsGrades(), Exported()) for each in by_lesson]
    return lms_csv(columns, layout, students)


def test_plain_has_a_row_for_each_result():
    assert cells(to_csv(RESULTS)) == [
        ["student_id", "assignment", "score", "max_score", "status"],
        ["s1", "01", "0.3", "10", "graded"],
        ["s1", "02", "0", "6.5", "missing"],
        ["'=1+1", "01", "", "10", "not graded"],
        ["'=1+1", "02", "6.5", "6.5", "graded"],
    ]


def test_canvas_has_its_five_columns_and_points_possible():
    assert cells(to_csv(RESULTS, "canvas", PEOPLE)) == [
        ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", "01", "02"],
        ["Points Possible", "", "", "", "", "10", "6.5"],
        ["'=1+1", "", "", "'=1+1", "", "", "6.5"],
        ["01, Jr., Student", "101", "", "s1", "", "0.3", "0"],
    ]


def test_moodle_has_a_dash_for_no_grade():
    assert cells(to_csv(RESULTS, "moodle", PEOPLE)) == [
        ["First name", "Last name", "Student ID", "Email address", "01", "02"],
        ["", "", "'=1+1", "", "-", "6.5"],
        ["Student", "01, Jr.", "s1", "s1@example.edu", "0.3", "0"],
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(st.text('=+-@\t\r\n ,;"a1', min_size=1), st.sampled_from(["plain", "canvas", "moodle"]))
def test_no_text_shifts_a_column_or_starts_a_formula(text, layout):
    rows = cells(to_csv([Result(text, text, "graded", 1, 2)], layout, [Student(*[text] * 5)]))
    assert len({len(row) for row in rows}) == 1
    assert text in rows[-1] or f"'{text}" in rows[-1]
    assert not [c for row in rows for c in row if c.lstrip().startswith(("=", "+", "-", "@"))]


def test_an_lms_gets_no_zeros_for_a_lesson_still_to_come(course):
    save(course, MASTER, "02_more")
    ddpgrade(course, "release", "02_more")
    assert "Nobody has submitted" in ddpgrade(course, "export", "a.csv", "--format=canvas").stderr
    hand_in(course, "student01", {})

    ddpgrade(course, "export", "a.csv", "--format=canvas")
    assert [row[1:2] + row[5:] for row in cells((course / "a.csv").read_text("utf-8"))] == [
        ["ID", LESSON],
        ["", "6.5"],
        ["102", "0"],
    ]
    done = ddpgrade(course, "export", "a.csv", "--format=moodle", "--lesson=02_more")
    assert "no email address" in done.stdout
    assert cells((course / "a.csv").read_text("utf-8"))[0][4:] == ["02_more"]


def test_one_student_under_two_spellings_never_reaches_an_lms(course):
    hand_in(course, "STUDENT01", {})
    done = ddpgrade(course, "export", "a.csv", "--format=canvas")
    assert done.exit_code == 1 and "differ only in case" in done.stderr
    assert "differ only in case" in ddpgrade(course, "export", "a.csv").stdout


def test_the_roster_is_not_overwritten(course):
    assert "is a class list" in ddpgrade(course, "export", "roster.csv").stderr
    assert (course / "roster.csv").read_text("utf-8") == CANVAS
