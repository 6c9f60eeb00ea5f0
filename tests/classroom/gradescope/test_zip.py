"""`ddpgrade gradescope`, and the results of the course that its zip holds."""

import io
import zipfile

import pytest

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.gradescope import container
from ddpgrade.classroom.gradescope.grade import grade_submission
from tests.classroom.gradescope.stand_in import scores, seen_by_student
from tests.classroom.mishaps import add, edit
from tests.classroom.tiny_course import (
    CHECKED,
    HIDDEN_VALUE,
    LESSON,
    configure,
    ddpgrade,
    hand_in,
    ready_course,
)

ESSAY = "\n# %% [markdown]\n# Why?\n"
TERM = f"""\
out_of = 19
[late]
rule = "zero"
[lessons.{LESSON}]
due = "2001-01-01 00:00 UTC"
points = {{ double_visible = 4 }}
"""


def add_essay(cells):
    marks = {"grade": True, "solution": True, "locked": False, "points": 1, "grade_id": "why"}
    cells[-1]["metadata"]["nbgrader"] = marks | {"schema_version": 3, "task": False}
    cells[-1]["id"] = "why"


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    root = ready_course(tmp_path_factory.mktemp("gradescope") / "course", CHECKED + ESSAY)
    for step in ("source", "notebooks"):
        edit(root / step / LESSON / f"{LESSON}.ipynb", add_essay)
    (root / "source" / LESSON / "table.csv").write_text("1,2\n")
    (root / "term.toml").write_text(TERM)
    configure(root, f"c.CourseDirectory.db_url = 'sqlite:///{root}/gradebook.db'")
    hand_in(root, "ada", {})
    return root


@pytest.fixture(scope="module")
def written(course):
    done = ddpgrade(course, "gradescope", LESSON, "--minutes=20", "--require=pandas>=2")
    assert done.exit_code == 0, done.output
    with zipfile.ZipFile(course / f"{LESSON}-gradescope.zip") as archive:
        yield done.stdout, archive


def test_the_zip_has_the_scripts_the_lesson_and_ddplab_and_no_students(written):
    _, archive = written
    for script in ("setup.sh", "run_autograder"):
        assert archive.getinfo(script).external_attr >> 16 == 0o100755
    assert b"minutes=20 " in archive.read("run_autograder")
    assert archive.read("requirements.txt") == b"pandas>=2\n"
    assert b"\nnbgrader==" in archive.read("constraints.txt")
    assert b"+" not in archive.read("constraints.txt")
    assert {name for name in archive.namelist() if name.startswith("course/")} == {
        *("course/nbgrader_config.py", "course/term.toml"),
        *(f"course/source/{LESSON}/{name}" for name in (f"{LESSON}.ipynb", "table.csv")),
    }
    (wheel,) = (name for name in archive.namelist() if name.endswith(".whl"))
    names = zipfile.ZipFile(io.BytesIO(archive.read(wheel))).namelist()
    assert {"ddplab/__init__.py", "ddpgrade/classroom/feedback.html.j2"} <= set(names)


def test_the_instructor_is_told_the_settings_and_what_differs(written):
    said, _ = written
    assert "Autograder Points: 17\n" in said and "why (2)\n" in said and "20 minutes" in said
    assert "late rule is not applied" in said
    assert "visible test's error: double_hidden. " in said  # and not the question, which is safe


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([f"source/{LESSON}/a.zip"], "holds the solutions"),
        (["term.toml"], "takes a .zip"),
        (["a.zip", "--require=-r other.txt"], "no requirement"),
    ],
)
def test_a_mistake_writes_nothing(course, arguments, cause):
    done = ddpgrade(course, "gradescope", LESSON, *arguments)
    assert done.exit_code == 1 and cause in done.stderr
    assert not list(course.rglob("a.zip")) and (course / "term.toml").read_text() == TERM


def test_the_zips_course_scales_waits_for_no_essay_and_hides_what_is_hidden(
    course, written, tmp_path
):
    written[1].extractall(tmp_path)
    before = (course / "gradebook.db").read_bytes()
    (tmp_path / "course" / "gradebook.db").write_bytes(before)  # to save making one
    ends = f"import os\ndef double(x):\n    return os._exit(1) if x == {HIDDEN_VALUE} else 4"
    answers = {"double": ends, "q_fruit": "q_fruit = 'quince'", "why": "Because."}
    notebook = edit(hand_in(course, "bob", answers), add("exit()"))
    notebook.rename(notebook.with_name("<b>mine\x1b.ipynb"))
    notebook.with_name("timestamp.txt").write_text("no time at all")

    results = grade_submission(Course.open(tmp_path / "course"), LESSON, notebook.parent)

    assert scores(results) == {"double_visible": 4, "double_hidden": 0, "q_fruit_test": 1.5}
    assert results["score"] == 11
    seen = seen_by_student(results)
    assert seen.startswith("[null") and "4 of 4 points" in seen and "by hand: why" in seen
    assert "<b>mine?.ipynb was graded" in seen and "calls exit()" in seen
    assert "double_hidden" not in seen and "q_fruit" not in seen
    assert "double_hidden ended the kernel" in results["tests"][-1]["output"]
    assert {value for name, value in results.items() if name.endswith("_format")} == {"text"}
    assert (course / "gradebook.db").read_bytes() == before


@pytest.mark.parametrize(
    ("files", "limit", "kills"),
    [
        ({"memory.max": "805306368\n", "memory.events": "oom 3\noom_kill 2\n"}, 805306368, 2),
        ({"memory.max": "max\n", "memory.events": "oom_kill 0\noom_group_kill 1\n"}, None, 0),
        ({"memory/memory.limit_in_bytes": "4096\n"}, 4096, 0),
        ({"memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n"}, None, 1),
    ],
)
def test_both_versions_of_cgroups_are_read(tmp_path, files, limit, kills):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert (container.memory_limit(tmp_path), container.memory_kills(tmp_path)) == (limit, kills)
