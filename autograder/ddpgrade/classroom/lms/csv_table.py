"""Reading a table: an .xlsx sheet, or a CSV file in any usual encoding and separator."""

import contextlib
import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.lms.workbook import sheets_as_csv

_MAX_BYTES = 50_000_000
_MAX_TITLE_LINES = 50
_MAX_SHOWN = 10
# Best first: bytes that are valid Unicode are hardly ever meant as Windows-1252.
_ENCODINGS = ["utf_32", "utf_16", "utf_16_le", "utf_16_be", "utf_8", "cp1252"]
# A table is blank, or has two ASCII characters in a row, which text misread as UTF-16 has not.
# It doesn't begin with a byte order mark that was misread as Windows-1252.
_TABLE_LIKE = re.compile(r"(?s)(?!ï»¿|ÿþ|þÿ)(\s*$|.*?[\t-~]{2})")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Terminal colours, padding and direction marks, which come along with pasted text.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\ufeff\u200b\u200e\u200f\u2060]")


@dataclass(frozen=True)
class Row:
    number: int  # As a spreadsheet counts.
    cells: tuple[str, ...]

    def get(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """The header and the data rows of a file, with notes for the instructor."""

    file: Path
    header: Row
    rows: list[Row]
    notes: list[str]

    def column(self, *names: str) -> int | None:
        """The column of the first of these names that is there and isn't empty throughout."""
        for name in names:
            named = [
                i
                for i, title in enumerate(self.header.cells)
                if title_key(title) == title_key(name)
            ]
            filled = {tuple(row.get(i) for row in self.rows): i for i in named}
            found = [index for values, index in filled.items() if any(values)]
            if len(found) > 1:
                title = self.header.get(found[0])
                raise refusal(self.file, [f"row {self.header.number}: two columns are {title!r}"])
            if found:
                return found[0]
        return None


def title_key(title: str) -> str:
    """A column's title for comparing: `SIS Login ID` and `sis_login_id` give the same."""
    return re.sub(r"[\W_]", "", title).casefold()


def refusal(file: Path, problems: list[str]) -> CourseError:
    """The error that rejects a file, listing its first few problems."""
    more = [f"and {len(problems) - _MAX_SHOWN} more"] if len(problems) > _MAX_SHOWN else []
    lines = [f"Nothing was imported from {file}:", *problems[:_MAX_SHOWN], *more]
    return CourseError("\n  ".join(lines))


def read_table(
    file: Path, keys: Collection[str], others: Collection[str], encoding: str | None = None
) -> Table:
    """Read the file. Its header is the line with one of `keys` and most of `keys` and `others`."""
    with file.open("rb") as stream:
        content = stream.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise CourseError(f"{file} is over {_MAX_BYTES // 10**6} MB, so it is no class list.")
    if not content.startswith(_WORKBOOKS):
        return _parse(file, *_decode(file, content, encoding), keys, others)

    sheets = sheets_as_csv(file, content)
    headed = []
    for name, text in sheets.items():
        with contextlib.suppress(CourseError):
            _find_header(file, _lines(text), keys, others)
            headed.append(name)
    if len(headed) > 1:
        raise CourseError(
            f"{file} has students on several sheets: {', '.join(headed)}. "
            "Save each one that you need as a file of its own."
        )
    text = sheets[headed[0]] if headed else "".join(sheets.values())
    return _parse(file, text, [], keys, others)


def _lines(text: str) -> list[str]:
    return io.StringIO(_INVISIBLE.sub("", text), newline=None).readlines()


def _parse(
    file: Path, text: str, notes: list[str], keys: Collection[str], others: Collection[str]
) -> Table:
    lines = _lines(text)
    start, separator = _find_header(file, lines, keys, others)

    rows: list[Row] = []
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            rows.append(Row(start + len(rows) + 1, tuple(map(_clean, cells))))
    except csv.Error as error:
        problem = f"row {start + len(rows) + 1}: a quotation mark is out of place ({error})"
        raise refusal(file, [problem]) from error

    # A header comes again where the lists of several sections were pasted together.
    header = rows[0]
    rows = [row for row in rows[1:] if any(row.cells) and row.cells != header.cells]
    if not rows:
        raise CourseError(f"{file} has a header and no students.")
    if overlong := [row for row in rows if any(row.cells[len(header.cells) :])]:
        cause = f"more cells than the header has. Put quotes around a value with {separator!r}"
        raise refusal(file, [f"row {row.number}: {cause}" for row in overlong])
    return Table(file, header, rows, notes)


def _decode(file: Path, content: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """The file's text, and a note if its encoding is a guess."""
    # The library's own ranking misreads short files, so it only lists the possible readings.
    readings = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    if encoding and not any(reading.bom for reading in readings):
        try:
            return content.decode(encoding), []
        except LookupError as error:
            raise CourseError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from error
        except UnicodeError as error:
            raise CourseError(f"{file} is not in {encoding}: {error}") from error

    texts = {r.encoding: str(r) for r in readings if _TABLE_LIKE.match(str(r))}
    advice = "name its encoding with --encoding, such as mac-roman, cp1250 or shift-jis"
    if not texts:
        raise CourseError(f"{file} is neither Unicode nor Windows-1252: {advice}.")
    best = min(texts, key=_ENCODINGS.index)
    text = texts[best]
    if best != "cp1252":
        return text, []
    # Nothing in the bytes tells one 8-bit encoding from another, so the guess is shown.
    word = next(word for word in re.split(r'[\t\n\r ,;"]', text) if not word.isascii())
    return text, [f"{file} was read as Windows-1252. If {word!r} looks wrong, {advice}."]


def _find_header(
    file: Path, lines: list[str], keys: Collection[str], others: Collection[str]
) -> tuple[int, str]:
    """The header's line number, from 0, and the separator."""
    wanted, known = set(map(title_key, keys)), set(map(title_key, [*keys, *others]))
    candidates = {}
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            if (titles := set(map(title_key, cells))) & wanted:
                candidates[index, separator] = (len(titles & known), -index, len(cells))
    if not candidates:
        first = next((line.strip() for line in lines if line.strip()), None)
        if first is None:
            raise CourseError(f"{file} is empty.")
        raise CourseError(
            f"{file} has no header row with any of these columns: {', '.join(keys)}. "
            f"It begins {first[:80]!r}. Add a header, or rename the column."
        )
    return max(candidates, key=candidates.__getitem__)


def _clean(cell: str) -> str:
    cell = " ".join(unicodedata.normalize("NFC", cell).split())
    # The two ways to make a spreadsheet keep leading zeros: ="007" and '007.
    guarded = re.fullmatch(r"=\"(.*)\"|'([-+=@\d].*)", cell)
    return (guarded[1] or guarded[2] or "") if guarded else cell
