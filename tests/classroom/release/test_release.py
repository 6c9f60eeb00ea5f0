import shutil
from pathlib import Path

import pytest
from nbgrader.api import Gradebook
from nbgrader.preprocessors import SaveCells

from tests.classroom.exchange import Exchange
from tests.classroom.rosters import released_course
from tests.classroom.tiny_course import (
    HIDDEN_VALUE,
    KEY,
    LESSON,
    MASTER,
    ddpgrade,
    empty_course,
    save,
    snapshot,
)


@pytest.fixture
def course(tmp_path, tmp_path_factory):
    return released_course(tmp_path, tmp_path_factory)


def recorded(course):
    with Gradebook(f"sqlite:///{course / 'gradebook.db'}") as book:
        hidden = book.find_source_cell("double_hidden", LESSON, LESSON).source
        return book.find_assignment(LESSON).max_score, hidden


def test_secrets_go_to_the_gradebook_and_not_to_students(course):
    shutil.rmtree(course / "notebooks")
    with Gradebook(f"sqlite:///{course / 'gradebook.db'}") as book:
        book.remove_assignment(LESSON)

    assert ddpgrade(course, "release", f"source/{LESSON}/").exit_code == 0

    text = (course / "notebooks" / LESSON / f"{LESSON}.ipynb").read_text()
    assert "YOUR CODE HERE" in text
    assert not [secret for secret in ("x + x", HIDDEN_VALUE, KEY) if secret in text]
    points, hidden = recorded(course)
    assert points == 6.5
    assert HIDDEN_VALUE in hidden


def test_stock_nbgrader_generates_the_same_files(course, tmp_path):
    ours = snapshot(course / "notebooks")
    Exchange(course, tmp_path).nbgrader("generate_assignment", LESSON, "--force")
    assert snapshot(course / "notebooks") == ours


def test_a_release_mirrors_its_own_lesson_and_touches_no_other(course):
    save(course, MASTER, "02_more")
    (course / "source" / LESSON / "data").mkdir()
    (course / "source" / LESSON / "data" / "new.txt").write_text("new")
    (course / "notebooks" / LESSON / "gone").mkdir()
    (course / "notebooks" / LESSON / "gone" / "old.txt").write_text("old")
    (course / "notebooks" / f".{LESSON}.killed.tmp").mkdir()

    ddpgrade(course, "release", LESSON)

    released = (course / "notebooks").rglob("*")
    assert {path.name for path in released} == {LESSON, f"{LESSON}.ipynb", "data", "new.txt"}


def test_a_refused_master_changes_neither_the_release_nor_the_gradebook(course):
    before = snapshot(course / "notebooks"), recorded(course)
    save(course, MASTER.replace("points=3", "points=9").replace("### END HIDDEN TESTS", ""))

    done = ddpgrade(course, "release")

    assert done.exit_code == 1
    assert "No end hidden tests statement" in done.stderr
    assert (snapshot(course / "notebooks"), recorded(course)) == before


@pytest.mark.parametrize("command", ["release", "grade"])
@pytest.mark.parametrize("name", ["01_sum", "*"])
def test_an_unknown_lesson_lists_the_known_ones(course, command, name):
    done = ddpgrade(course, command, name)
    assert done.exit_code == 1
    assert f"no lesson {name!r}" in done.stderr
    assert f"The lessons are: {LESSON}." in done.stderr


@pytest.mark.parametrize("command", [["release"], ["grade", LESSON], ["export", "grades.csv"]])
def test_the_wrong_folder_names_the_right_one(course, command):
    before = snapshot(course)
    done = ddpgrade(course / "source", *command)
    assert done.exit_code == 1
    assert f"Go to {course}." in done.stderr
    assert snapshot(course) == before


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("nbgrader_config.py", "c.Execute.timeout = oops", "NameError"),
        ("gradebook.db", "not a database at all", "can't use the gradebook"),
        (f"source/{LESSON}/{LESSON}.ipynb", "<<<<<<< HEAD", "does not appear to be JSON"),
    ],
)
def test_a_damaged_file_is_explained(course, file, content, cause):
    (course / file).write_text(content)
    done = ddpgrade(course, "release")
    assert done.exit_code == 1
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("folder", "cause"), [("empty", "no LESSON/LESSON.ipynb"), ("term [2]", "wildcards")]
)
def test_a_course_that_nbgrader_would_find_nothing_in_is_refused(tmp_path, folder, cause):
    done = ddpgrade(empty_course(tmp_path / folder), "release")
    assert done.exit_code == 1
    assert cause in done.stderr


def test_a_release_that_fails_while_writing_leaves_the_old_one_whole(course, monkeypatch):
    before = snapshot(course / "notebooks")
    save(course, MASTER.replace("Sums", "More sums"))
    for name in ("a.txt", "z.txt"):
        (course / "source" / LESSON / name).write_text("new")
    write, written = Path.write_bytes, []

    def until_the_disk_is_full(path, content):
        written.append(path)
        if len(written) == 3:
            raise OSError("No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", until_the_disk_is_full)
    assert "No space left" in ddpgrade(course, "release").stderr
    assert snapshot(course / "notebooks") == before


def test_one_refused_master_stops_the_release_of_all(course):
    before = snapshot(course / "notebooks")
    save(course, MASTER.replace("Sums", "More sums"))
    save(course, MASTER.replace("### END HIDDEN TESTS", ""), "02_more")
    assert "02_more" in ddpgrade(course, "release").stderr
    assert snapshot(course / "notebooks") == before


def test_an_nbgrader_without_the_private_name_that_we_use_is_named(course, monkeypatch):
    monkeypatch.delattr(SaveCells, "_create_notebook")
    done = ddpgrade(course, "release")
    assert done.exit_code == 1
    assert "needs SaveCells._create_notebook" in done.output
