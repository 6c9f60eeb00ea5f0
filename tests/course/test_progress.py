"""What checks remember, and `ddplab progress`."""

import os
import re
import subprocess

import pytest
from typer.testing import CliRunner

from ddplab.cli import app
from ddplab.course import lessons_folder, progress_file
from ddplab.course.copying import copy_lessons
from ddplab.course.folders import is_instructors
from ddplab.course.progress import lesson_progress
from ddplab.quiz import question_ids
from tests.masters.lessons import LESSONS, REPOSITORY, master, tasks

FIRST = LESSONS[0]
RIGHT = "check('global_mean', mean_by_objects)"


@pytest.fixture
def lesson(course):
    (course / FIRST / progress_file.FILE_NAME).unlink(missing_ok=True)
    return course / FIRST


@pytest.fixture
def copy(tmp_path):
    copy_lessons(lessons_folder(), tmp_path)
    return tmp_path


def report(*arguments):
    return CliRunner().invoke(app, ["progress", *map(str, arguments)], catch_exceptions=False)


def test_the_latest_visible_check_is_what_counts(kernel, lesson):
    kernel.run(f"{RIGHT}\ncheck_answer('q_local_rank', 1, among=int)", watched=True)
    shown = kernel.run("progress()").text
    assert re.search(rf"{FIRST} +1 of \d+ +1 of \d", shown)
    assert shown == report(lesson.parent).stdout

    kernel.run("check('global_mean', mean_of_means)", watched=True)
    assert progress_file.read(lesson).sections["exercises"]["global_mean"] == {"passed": False}


def test_hidden_tests_batch_runners_and_nbgrader_leave_nothing(kernel, lesson):
    replies = [
        kernel.run("check('global_mean', mean_by_objects, seed=3, world_sizes=[2])", watched=True),
        kernel.run("check_answer('q', 1, key=1)", watched=True),
        kernel.run("check_answer('q', 1, among=int)"),
        kernel.run(
            "from unittest.mock import patch\n"
            "with patch.dict(os.environ, NBGRADER_EXECUTION='validate'):\n"
            "    check_answer('q', 1, among=int)",
            watched=True,
        ),
    ]
    assert [reply.error for reply in replies] == [""] * 4
    assert not (lesson / progress_file.FILE_NAME).exists()


def test_a_check_works_where_progress_cannot_be_saved(kernel, lesson):
    (lesson / progress_file.FILE_NAME).mkdir()  # unlike a read-only folder, this stops root too
    reply = kernel.run(RIGHT, watched=True)
    (lesson / progress_file.FILE_NAME).rmdir()
    assert reply.error == "" and "isn't saved" in reply.text and "passed on" in reply.text


def test_a_master_is_no_students_lesson():
    assert is_instructors(REPOSITORY / "source" / FIRST)
    assert is_instructors(REPOSITORY / "notebooks" / FIRST)
    assert not is_instructors(REPOSITORY / "ddp-course" / FIRST)


def test_next_goes_through_the_whole_course_in_order(copy):
    for name in LESSONS:
        graded = [("exercises", task) for task in tasks(master(name))]
        for section, key in [*graded, *(("questions", q) for q in question_ids(copy / name))]:
            assert f"`{key}`" in str(
                lesson_progress(copy / name, lessons_folder() / name).waiting[0]
            )
            done = {"passed": True, "answered": True, "solved": True, "attempts": 1}
            progress_file.write(copy / name, section, key, done)
        assert f"in {name}/" not in report(copy).stdout
    shown = report(copy).stdout
    assert "Every exercise has passed" in shown and " 0 of" not in shown


def test_next_stays_in_the_lesson_that_was_last_worked_on(copy):
    for seconds, name in enumerate([LESSONS[4], LESSONS[2]], 1):
        first, second, *_ = tasks(master(name))
        progress_file.write(copy / name, "exercises", first, {"passed": True})
        os.utime(copy / name / progress_file.FILE_NAME, (seconds, seconds))
        assert f"Next: exercise `{second}` in {name}/" in report(copy).stdout


def test_it_finds_the_course_from_within_a_lesson_and_needs_no_torch(copy):
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(
        ["ddplab", "progress"], cwd=copy / FIRST, env=profiled, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert f"in {FIRST}/{FIRST}.ipynb" in done.stdout
    assert "ddplab.course.progress" in imported and not imported & {"torch", "ddpgrade"}


def test_what_is_broken_is_named_and_the_rest_is_shown(copy):
    first, second, third = (copy / name for name in LESSONS[:3])
    (first / f"{first.name}.ipynb").write_text("{")
    progress_file.write(first, "exercises", "global_mean", {"passed": True})
    progress_file.write(first, "exercises", "init_group", "nonsense")
    (second / progress_file.FILE_NAME).write_text("{")
    (second / "questions.toml").write_text("[[")
    (third / f"{third.name}.ipynb").unlink()
    shown = report(copy).stdout
    assert re.search(rf"{FIRST} +1 of", shown)
    for words in ("can't be read", "was damaged", "questions.toml", "is missing"):
        assert words in shown


def test_a_folder_without_lessons_is_refused(tmp_path):
    done = report(tmp_path)
    assert done.exit_code == 1 and "ddplab start" in done.stderr
