from datetime import UTC, date, datetime

import openpyxl
import pytest

from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.lms.roster import read_roster
from ddpgrade.classroom.lms.students import Student, StudentIndex
from ddpgrade.classroom.lms.timestamps import read_timestamps


def workbook(folder, formats=(), **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, shown_as in formats:
            sheet[cell].number_format = shown_as
    book.save(folder / "table.xlsx")
    return folder / "table.xlsx"


def test_a_roster_is_read_as_the_sheet_shows_it(tmp_path):
    rows = [["Spring\nterm"], [], ["id", "Name"], [451, "Ash, Ann"], [452.0, 'B "b"'], ["007"]]
    file = workbook(tmp_path, [("A4", "000000")], notes=[["Ask the office"]], students=rows)
    assert read_roster(file).students == {
        4: Student("000451", "Ann", "Ash"),
        5: Student("452", 'B "b"'),
        6: Student("007"),
    }


@pytest.mark.parametrize(
    ("sheets", "cause"),
    [
        ({"a": [["id"], [1]], "b": [["id"], [2]]}, "several sheets: a, b"),
        ({"a": [["id"], [12345678901234567]]}, "rewritten the id"),
        ({"a": [["id", "name"], ["=B2", "Ann"], [2, "Bo"]]}, "row 2: 'Ann' has no id"),
        ({"a": [["who"], [1]]}, "no header row"),
    ],
)
def test_an_unclear_workbook_is_refused(tmp_path, sheets, cause):
    with pytest.raises(CourseError, match=cause):
        read_roster(workbook(tmp_path, **sheets))


def test_a_cell_with_a_time_is_read_and_one_with_only_a_day_is_refused(tmp_path):
    def read(value):
        file = workbook(tmp_path, times=[["id", "submitted_at"], ["a", value]])
        return read_timestamps(file, StudentIndex([Student("a")]), UTC, None).by_student

    assert read(datetime(2026, 3, 4, 0, 0)) == {"a": datetime(2026, 3, 4, tzinfo=UTC)}
    with pytest.raises(CourseError, match="incomplete"):
        read(date(2026, 3, 4))
