import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.lms.roster import read_roster
from ddpgrade.classroom.lms.students import Student
from tests.classroom.rosters import CANVAS, MOODLE, enrol, released_course, students
from tests.classroom.tiny_course import LESSON, RIGHT, ddpgrade, exported, hand_in

PLAIN = "id,first_name,last_name,email\n007,Stüdent,01,a@example.edu\nok,Student,02,\n"
PEOPLE = [Student("007", "Stüdent", "01", "a@example.edu"), Student("ok", "Student", "02")]
ROWS = PLAIN.splitlines(keepends=True)
SAVED = {
    "as it is": PLAIN,
    "BOM": PLAIN.encode("utf-8-sig"),
    "Latin-1": PLAIN.encode("latin-1"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": PLAIN.encode("utf-16-be"),
    "accents apart": PLAIN.replace("ü", "u\u0308"),
    "semicolons": PLAIN.replace(",", ";"),
    "Excel's hint": "sep=;\n" + PLAIN.replace(",", ";"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "title rows": 'Class list; "autumn\nEmail,office@example.edu\n\n' + PLAIN,
    "empty rows": ",,,\n" + "\n,,,\n \n".join(ROWS),
    "other titles": "Student ID,FIRST NAME,Surname,E-mail\n" + "".join(ROWS[1:]),
    "padding": PLAIN.replace(",", " ,\u00a0"),
    "guarded zeros": PLAIN.replace("007", '="007"'),
    "an apostrophe": PLAIN.replace("007", "'007"),
    "pasted from a terminal": PLAIN.replace("Student", "\x1b[32mStudent\x1b[0m\0"),
    "two sections": ROWS[0] + ROWS[1] + ROWS[0] + ROWS[2],
    "one student in three spellings": PLAIN + "OK,Student,02,\n ok ,,,\n",
}


@pytest.fixture
def course(tmp_path, tmp_path_factory):
    return released_course(tmp_path, tmp_path_factory)


def read(folder, content, **options):
    file = folder / "roster.csv"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_roster(file, **options)


@pytest.mark.parametrize("form", SAVED)
def test_however_it_was_saved_the_class_is_the_same(tmp_path, form):
    assert list(read(tmp_path, SAVED[form]).students.values()) == PEOPLE


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    names=st.lists(st.text("aéß,;\"|' ", max_size=8), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, names, separator, encoding, quoting):
    rows = [[f"{number:04}", " ".join(name.split())] for number, name in enumerate(names)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([["id", "Surname"], *rows])
    roster = read(tmp_path_factory.getbasetemp(), text.getvalue().encode(encoding))
    assert [[person.id, person.last_name] for person in roster.students.values()] == rows


@pytest.mark.parametrize("content", [CANVAS, CANVAS.replace("\n", ",checked\n")])
def test_canvas_gives_logins_and_its_own_ids_and_no_row_that_is_no_student(course, content):
    done = enrol(course, content)
    assert "2 added" in done.stdout and "test student" in done.stdout
    assert students(course) == [
        Student("student01", "Student", "01", lms_user_id="101"),
        Student("student02", "Stüdent", "02", lms_user_id="102"),
    ]


@pytest.mark.parametrize(
    ("content", "options", "first"),
    [
        (MOODLE, {}, "000451"),
        (MOODLE, {"id_column": "email address"}, "student01@example.edu"),
        (MOODLE.replace("000451", "").replace("000452", ""), {}, "student01@example.edu"),
        (CANVAS, {"id_column": "SIS User ID"}, "000451"),
        ("Matrikel;Name\n0815;Student 01\n", {"id_column": "Matrikel"}, "0815"),
    ],
)
def test_the_ids_come_from_the_best_column_or_the_one_named(tmp_path, content, options, first):
    assert next(iter(read(tmp_path, content, **options).students.values())).id == first


def test_a_guessed_encoding_is_shown_and_can_be_overruled(tmp_path):
    content = PLAIN.encode("mac-roman")
    assert "'StŸdent' looks wrong" in read(tmp_path, content).notes[0]
    assert list(read(tmp_path, content, encoding="mac-roman").students.values()) == PEOPLE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PLAIN + "OK,Student,03,\n", "rows 3 and 4: both are 'OK', but one has '02'"),
        (PLAIN + ",Student,03,\n", "row 4: 'Student 03' has no id"),
        (PLAIN + "1.23457E+11,Student,03,\n", "row 4: a spreadsheet has rewritten"),
        (PLAIN + "s3,Student,03, Jr.,c@example.edu\n", "row 4: more cells"),
        (PLAIN + "s3,Student,03, Jr.\n", "row 4: 'Jr.' is no email"),
        (PLAIN + 's3,"Student,03,\ns4,Student,04,\n', "row 4: a quotation mark"),
        (PLAIN + "../source,,,\n", "row 4: '../source' starts with a dot"),
        (PLAIN + "a/b,,,\n", "row 4: 'a/b' has '/'"),
        (PLAIN + "a*,,,\n", "row 4: 'a*' has '*'"),
        (PLAIN + "Total,2,,\n", "row 4: 'Total' is no id"),
        (PLAIN + "```\n", "row 4: '```' is no id"),
        ("id,ID\na,b\n", "two columns"),
        ("student01,student02\n", "no header row"),
        (ROWS[0], "no students"),
        ("", "is empty"),
        (PLAIN + "a" * 256 + ",,,\n", "is too long"),
        (PLAIN.encode("utf-16")[:-1], "neither Unicode nor Windows-1252"),
        (PLAIN.encode("utf-8-sig") + b"s3,Jos\xe9,,\n", "neither Unicode nor Windows-1252"),
        ("id,name\n1,山田\u3000太郎\n".encode("shift-jis"), "--encoding"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_an_unclear_file_is_refused_with_its_row_and_cause(tmp_path, content, cause):
    with pytest.raises(CourseError) as refusal:
        read(tmp_path, content)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (",Student,03,", "has no id"),
        ("7,Stüdent,01,", "dropped leading zeros"),
        ("login01,,,A@example.edu", "is in the course as '007'"),
    ],
)
def test_one_bad_row_imports_nobody(course, row, cause):
    enrol(course, PLAIN)
    done = enrol(course, f"{ROWS[0]}new,Student,04,\nok,Changed,02,\n{row}\n")
    assert done.exit_code == 1
    assert "row 4" in done.stderr and cause in done.stderr
    assert students(course) == PEOPLE


def test_a_later_list_updates_and_removes_nothing_and_keeps_the_courses_spelling(course):
    enrol(course, PLAIN)
    hand_in(course, "early", {})
    done = enrol(course, "id,email\nOK,b@example.edu\nEARLY,c@example.edu\n")
    assert "1 added, 1 updated" in done.stdout and "still in the course: 007" in done.stdout
    assert students(course) == [
        PEOPLE[0],
        Student("early", email="c@example.edu"),
        Student("ok", "Student", "02", "b@example.edu"),
    ]


def test_an_id_that_can_name_a_folder_is_imported_collected_and_graded(course, tmp_path):
    odd = "é:\\<a>|" + "x" * 200
    assert enrol(course, f"id\n{odd}\n").exit_code == 0
    notebook = hand_in(course, "draft", RIGHT)
    (tmp_path / "in").mkdir()
    notebook.parents[1].rename(tmp_path / "in" / odd)
    assert ddpgrade(course, "collect", LESSON, str(tmp_path / "in")).exit_code == 0
    assert ddpgrade(course, "grade", LESSON).exit_code == 0
    assert exported(course) == {(odd, LESSON): ("6.5", "6.5", "graded")}


def test_a_dry_run_shows_the_class_and_imports_nobody(course):
    assert enrol(course, PLAIN, "--dry-run").stdout.startswith("007\tStüdent\t01\t")
    assert students(course) == []
