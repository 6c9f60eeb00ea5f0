import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.lms.csv_table import read_table

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WESTERN = ["É", "José", "Zoë", "MÜLLER", "ÅÄÖ", "O\u2019Brien", "Weiß", "Šimon", "Þór", "João"]
OTHERS = ["Łukasz", "Çağr\u0131", "Nguyễn", "Иванов", "Ελένη", "李明", "김민수", "محمد"]
LETTERS = "".join(WESTERN + OTHERS)


def read(folder, content, encoding=None):
    (folder / "table.csv").write_bytes(content)
    return read_table(folder / "table.csv", ["id"], ["name"], encoding)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    saved=st.tuples(st.sampled_from(WESTERN), st.just("cp1252"))
    | st.tuples(st.sampled_from(WESTERN + OTHERS), st.sampled_from(UNICODE))
    | st.tuples(st.text(LETTERS, min_size=1, max_size=12), st.sampled_from(UNICODE)),
    others=st.sampled_from([0, 1, 3, 400]),
    separator=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
# charset-normalizer's own first choice for these is UTF-16 and Windows-1252.
@example(saved=("É", "cp1252"), others=0, separator=",", newline="\n")
@example(saved=("Иванов", "utf-8"), others=3, separator=",", newline="\n")
def test_one_accented_name_survives_every_encoding(
    tmp_path_factory, saved, others, separator, newline
):
    name, encoding = saved
    rows = [("1", name), *((str(n + 2), "Ann") for n in range(others))]
    text = "".join(separator.join(row) + newline for row in [("id", "name"), *rows])
    table = read(tmp_path_factory.getbasetemp(), text.encode(encoding))
    assert [row.cells for row in table.rows] == rows
    assert bool(table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize("padding", range(1, 5))
def test_nul_bytes_at_the_end_do_not_make_a_file_utf_16(tmp_path, padding):
    table = read(tmp_path, "id,name\n1,José\n".encode() + bytes(padding))
    assert [row.cells for row in table.rows] == [("1", "José")]


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32", "cp1250"])
def test_a_named_encoding_gives_way_only_to_a_byte_order_mark(tmp_path, saved_as):
    table = read(tmp_path, "id,name\n1,Łukasz\n".encode(saved_as), "cp1250")
    assert (table.rows[0].cells, table.notes) == (("1", "Łukasz"), [])


@pytest.mark.parametrize(("named", "cause"), [("utf-9", "no encoding"), ("utf-8", "is not in")])
def test_a_wrong_encoding_is_named(tmp_path, named, cause):
    with pytest.raises(CourseError, match=cause):
        read(tmp_path, "id,name\n1,José\n".encode("cp1252"), named)
