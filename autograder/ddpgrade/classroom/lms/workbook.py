"""Reading the sheets of an .xlsx workbook as text."""

import csv
import io
import re
import warnings
import zipfile
from datetime import datetime
from pathlib import Path
from typing import Any

import openpyxl

from ddpgrade.classroom.course import CourseError

_MAX_UNPACKED_MB = 50


def sheets_as_csv(file: Path, content: bytes) -> dict[str, str]:
    """Each visible sheet by its name, with a line for each row. A formula gives its last value."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_MB * 10**6:
                raise ValueError(f"it unpacks to over {_MAX_UNPACKED_MB} MB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles, which aren't read.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            return {s.title: _as_csv(s) for s in book.worksheets if s.sheet_state == "visible"}
    except Exception as error:  # openpyxl passes on the errors of its zip and XML parsers.
        raise CourseError(
            f"{file} can't be read as an .xlsx workbook ({error}). Save the sheet as CSV UTF-8."
        ) from error


def _as_csv(sheet: Any) -> str:
    sheet.reset_dimensions()  # Some programs state a wrong size.
    text = io.StringIO()
    csv.writer(text).writerows([" ".join(_shown(c).split()) for c in row] for row in sheet.rows)
    return text.getvalue()


def _shown(cell: Any) -> str:
    """A cell's value, with the leading zeros that its format shows."""
    value = cell.value
    if isinstance(value, datetime):
        # A cell that shows only a day holds midnight, which nobody meant.
        return str(value if "h" in cell.number_format.lower() else value.date())
    if isinstance(value, int | float) and abs(value) >= 1e15:
        return f"{value:E}"  # A spreadsheet keeps only 15 digits.
    if isinstance(value, int | float) and value == int(value):
        zeros = re.fullmatch(r"0+", cell.number_format)
        return str(int(value)).zfill(len(zeros[0]) if zeros else 0)
    return "" if value is None else str(value)
