import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.gradebook.read_grades import Result
from ddpgrade.classroom.lms.export import lms_csv, plain_csv
from ddpgrade.classroom.lms.lms_columns import lms_column
from ddpgrade.classroom.lms.lms_grades import Exported, LmsGrades
from ddpgrade.classroom.lms.students import Student
from tests.classroom.downloads import collect, lms_export, set_due_date
from tests.classroom.rosters import CANVAS, PEOPLE, WORKSHEET, enrol
from tests.classroom.tiny_course import LESSON, MASTER, ddpgrade, hand_in, save

RESULTS = [
    Result("s1", "01", "graded", 0.1 + 0.2, 10),
    Result("s1", "02", "missing", 0, 6.5),
    Result("=1+1", "01", "not graded", None, 10, "corrupt"),
    Result("=1+1", "02", "graded", 6.5, 6.5),
]
STUDENTS = [Student("s1", "Student", "01, Jr.", "s1@example.edu", "101")]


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
    assert cells(to_csv(RESULTS, "canvas", STUDENTS)) == [
        ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", "01", "02"],
        ["Points Possible", "", "", "", "", "10", "6.5"],
        ["'=1+1", "", "", "'=1+1", "", "", "6.5"],
        ["01, Jr., Student", "101", "", "s1", "", "0.3", "0"],
    ]


def test_moodle_has_a_dash_for_no_grade():
    assert cells(to_csv(RESULTS, "moodle", STUDENTS)) == [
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


def test_an_lms_gets_no_score_before_the_due_date(course):
    set_due_date(course, "2999-01-01 00:00 UTC")
    hand_in(course, "student01", {})
    said, rows = lms_export(course, "moodle")
    assert "is due 2999-01-01 00:00 UTC" in said and "not yet due" in said
    assert rows == [["First name", "Last name", "Student ID", "Email address"]]


def column(shown, *, exported=(), score=11, maximum=100, overwrite=False):
    results = [Result("s1", "01", "not graded" if score is None else "graded", score, 22)]
    known = LmsGrades(maximum=maximum, grades={"s1": shown} if shown else {})
    made = lms_column(results, known, Exported(scores={"s1": set(exported)}), overwrite=overwrite)
    return [row[-1] for row in cells(lms_csv([made], "canvas"))[2:]]


def test_a_score_is_scaled_and_replaces_only_our_own():
    assert column("") == ["50"]
    assert column("", maximum=None) == ["11"]
    assert column("", score=None) == []
    assert column("33.33", exported=[33.3333, 40]) == ["50"]
    assert column("75,50") == column("75.50", score=None) == ["75.5"]
    assert column("75.50", overwrite=True) == ["50"]
    assert column("EX", score=0) == column("EX", overwrite=True) == ["EX"]
    assert column("=1+1") == ["'=1+1"]


def test_canvas_gradebook_gives_the_maximum_and_the_grades_to_keep(course):
    def gradebook(first, second):
        text = CANVAS.replace("Quiz", f"Lab {LESSON}").replace("20.50", first)
        enrol(course, text.replace("student02,DDP 1,", f"student02,DDP 1,{second}"))

    def grades(*options):
        return [row[-1] for row in lms_export(course, "canvas", f"--lesson={LESSON}", *options)[1]]

    set_due_date(course)
    gradebook("20.50", "EX")
    said, _ = lms_export(course, "canvas", f"--lesson={LESSON}")
    assert "scaled from 6.5 to the LMS's 24" in said and "kept 'EX'" in said
    assert grades() == [f"Lab {LESSON} (5501)", "24", "20.5", "EX"]
    assert grades("--overwrite")[2:] == grades()[2:] == ["0", "EX"]

    gradebook("0.00", "")
    hand_in(course, "student01", {})
    assert grades()[2:] == ["0"]  # student01's 0 was ours, and is not repeated as a typed grade.


def test_moodles_worksheet_gives_the_maximum_and_the_grades_to_keep(empty):
    enrol(empty, PEOPLE)
    set_due_date(empty)
    (empty / "sheet.csv").write_text(WORKSHEET)
    members = {f"Wei Li_71_assignsubmission_file/{LESSON}.ipynb": ""}
    collect(empty, members, "--times=sheet.csv", "--timezone=UTC")
    said, rows = lms_export(empty, "moodle")
    assert "to the LMS's 100" in said
    assert {row[2]: row[4] for row in rows[1:]} == {"cy": "80", "li": "0"}
