import contextlib
import re
import subprocess
import sys

import nbformat
import pytest

from ddpgrade.classroom.course import CourseError
from tests.classroom.tiny_course import (
    LESSON,
    MASTER,
    REPOSITORY,
    empty_course,
    refresh,
    save,
    snapshot,
)
from tools import lesson as lesson_tool


@pytest.fixture
def course(tmp_path):
    root = empty_course(tmp_path / "my course")
    save(root, MASTER)
    return root


def master(course):
    return nbformat.read(course / "source" / LESSON / f"{LESSON}.ipynb", 4)


def edit(course, file=None):
    file = file or course.parent / "edited.py"
    with contextlib.chdir(course):
        lesson_tool.edit(LESSON, file)
    return file.read_text()


def test_short_markers_become_nbgrader_cells_and_come_back(course):
    text = MASTER.replace("points=2", 'points=2 tags=["nbval-ignore-output"]')
    save(course, text)
    cells = {cell.id: cell.metadata for cell in master(course).cells}

    answer, test = cells["double"].nbgrader, cells["double_visible"].nbgrader
    assert (answer.solution, answer.grade, answer.locked) == (True, False, False)
    assert (test.solution, test.grade, test.locked, test.points) == (False, True, True, 2)
    assert cells["double_visible"].tags == ["nbval-ignore-output"]
    assert edit(course) == text


def test_saving_fills_in_hints_and_folds_only_a_test_that_is_all_hidden(course):
    (course / "source" / LESSON / "checks.py").write_text(
        "from ddpgrade.kit import exercise\n"
        "@exercise(hints=['Add `x` to itself.'])\ndef twice(trial): pass\n"
    )
    text = edit(course) + '\n# %% [markdown] hints="twice"\n'
    save(course, text)
    cells = master(course).cells
    assert "Add <code>x</code> to itself." in cells[-1].source
    assert [cell.id for cell in cells if "jupyter" in cell.metadata] == ["double_hidden"]
    assert "itself" not in edit(course) and "source_hidden" not in edit(course)
    with pytest.raises(CourseError, match="has hints for 'thrice'"):
        save(course, text.replace("twice", "thrice"))


def test_cells_keep_their_ids_when_edited_moved_or_joined_by_a_look_alike(course):
    title, demonstration = (cell.id for cell in master(course).cells[:2])
    text = MASTER.replace("# %% [markdown]\n# # Sums\n", '# %%\nprint("two and three", 2 + 3)\n')
    save(course, text + "\n# %% [markdown]\n# # Sums, again\n")

    ids = [cell.id for cell in master(course).cells]
    assert (ids[1], ids[-1]) == (demonstration, title)
    assert len(set(ids)) == len(ids)


def test_refresh_stores_lasting_outputs_and_touches_only_its_lesson(course):
    extra = """
# %%
import sys, time, ipywidgets
open("stray.txt", "w").close()
for part in "ab":
    print(part, flush=True)
    time.sleep(0.3)
ipywidgets.IntProgress()
"""
    save(course, MASTER + extra)
    save(course, MASTER, "02_more")
    refresh(course, LESSON)
    first = snapshot(course)

    assert {path.as_posix() for path in first} == {
        "nbgrader_config.py",
        "source/02_more/02_more.ipynb",
        f"source/{LESSON}/{LESSON}.ipynb",
        f"notebooks/{LESSON}/{LESSON}.ipynb",
    }
    stream, widget = master(course).cells[-1].outputs
    assert stream.text == "a\nb\n"
    assert list(widget.data) == ["text/plain"]
    assert master(course).metadata.language_info == {"name": "python"}

    # Any timing, widget id or reshuffled cell id would show as a difference.
    save(course, edit(course))
    assert snapshot(course) == first
    refresh(course, LESSON)
    assert snapshot(course) == first

    save(course, edit(course).replace("2 + 2", "2 * 2"))
    assert [cell.execution_count for cell in master(course).cells[1:3]] == [None, 2]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import warnings; warnings.warn('careful')", "wrote to stderr"),
        ("### BEGIN SOLUTION\nx = 1\n### END SOLUTION", "non-solution cell"),
    ],
)
def test_a_failed_refresh_changes_nothing(course, code, cause):
    save(course, f"{MASTER}\n# %%\n{code}\n")
    before = snapshot(course)
    with pytest.raises(CourseError, match=cause):
        refresh(course)
    assert snapshot(course) == before


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1", "has no cells"),
        ('# %% test="a"\nx = 1', "needs its points"),
        ('# %% solution="a" points=1\nx = 1', "is an answer"),
        ('# %% solution="a b"\nx = 1', "unlike 'a b'"),
        ("# %% solution=a\nx = 1", "Can't read the marker"),
        ('# %% solution="a"\nx = 1\n\n# %% solution="a"\nx = 2', "More than one cell is named a"),
    ],
)
def test_a_bad_file_is_not_saved(course, text, cause):
    before = snapshot(course)
    with pytest.raises(CourseError, match=re.escape(cause)):
        save(course, text)
    assert snapshot(course) == before


def test_the_percent_file_may_not_sit_where_students_would_get_it(course):
    with pytest.raises(CourseError, match="would go to students"):
        edit(course, course / "source" / LESSON / "lesson.py")


@pytest.mark.slow
def test_the_script_reports_a_mistake_without_a_traceback(course):
    command = [sys.executable, REPOSITORY / "tools" / "lesson.py", "refresh", "99_none"]
    done = subprocess.run(command, cwd=course, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("There is no lesson '99_none'")


def test_stored_outputs_keep_the_order_in_which_they_appeared(course):
    save(course, "# %%\nprint(1, flush=True)\nprint(2)\ndisplay(3)\nprint(4)\n")
    refresh(course)
    outputs = master(course).cells[0].outputs
    assert [o.get("text") or o.data["text/plain"] for o in outputs] == ["1\n2\n", "3", "4\n"]
