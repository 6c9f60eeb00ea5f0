import itertools
import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.doubts import late_mark
from tests.classroom.downloads import (
    FIRST,
    NOTEBOOK,
    SECOND,
    collect,
    handed_in,
    in_doubt,
    set_due_date,
    solved,
    untouched,
)
from tests.classroom.rosters import MOODLE, enrol, students, zipped
from tests.classroom.tiny_course import LESSON, MASTER, ddpgrade, exported, save, snapshot


def mark(course, student="student01"):
    return late_mark(Course.open(course), LESSON, student)


def test_the_later_attachment_and_its_mark_win_in_any_order(course):
    set_due_date(course)
    downloads = [
        {f"x_101_9001_{NOTEBOOK}": "a"},
        {f"x_101_9003_{LESSON}-1.ipynb": "b"},
        {f"x_LATE_101_10005_{LESSON}-2.ipynb": "a"},
    ]
    for order in itertools.permutations(downloads):
        for members in order:
            assert collect(course, members).exit_code == 0
        assert (handed_in(course, "student01")[NOTEBOOK], mark(course)) == ("a", True)
        shutil.rmtree(course / "submitted")

    collect(course, downloads[1])
    assert "student01: older" in collect(course, downloads[0]).stdout
    assert "student01: replaced" in collect(course, downloads[0], "--replace").stdout
    assert (handed_in(course, "student01"), mark(course)) == ({NOTEBOOK: "a"}, False)


def test_moodles_later_zip_wins_without_times(empty):
    enrol(empty, MOODLE)
    for day in (2, 3, 1):
        name = f"Student 01_71_assignsubmission_file/{NOTEBOOK}"
        collect(empty, {zipfile.ZipInfo(name, (2026, 3, day, 0, 0, 0)): str(day)})
    assert handed_in(empty, "000451") == {NOTEBOOK: "3"}


def test_a_folders_timestamp_is_read_in_the_terms_zone_and_orders_it(course):
    (course / "term.toml").write_text('timezone = "Europe/Berlin"\n')
    for text, time in [("b", "2026-03-02 10:00"), ("a", "2026-03-02 10:30 +0200")]:
        collect(course, {f"student01/{LESSON}/{NOTEBOOK}": text, "student01/timestamp.txt": time})
    stamp = "2026-03-02 09:00:00.000000 UTC"
    assert handed_in(course, "student01") == {NOTEBOOK: "b", "timestamp.txt": stamp}


def test_a_true_time_replaces_the_mark_until_the_work_is_handed_in_again(course):
    set_due_date(course)
    late = {FIRST.replace("_101", "_LATE_101"): "a"}
    assert "from --times: student01" in collect(course, late).stdout
    (course / "times.csv").write_text("id,submitted_at\nstudent01,2026-03-16 10:00 +0100\n")
    collect(course, late, "--times=times.csv")
    assert "student01: unchanged, late" in collect(course, late).stdout
    assert mark(course) is None
    assert handed_in(course, "student01")["timestamp.txt"] == "2026-03-16 09:00:00.000000 UTC"

    collect(course, {f"x_LATE_101_9005_{NOTEBOOK}": "b"})
    shutil.rmtree(course / "submitted")
    assert mark(course) is True


def test_a_log_of_version_1_keeps_its_order_and_its_late_mark(course):
    set_due_date(course)
    late = {f"x_LATE_101_9005_{NOTEBOOK}": "b"}
    collect(course, {FIRST: "a"})
    collect(course, late)
    log = course / "submitted/student01/.history" / LESSON / "collected.json"
    digests = [one["digest"] for one in json.loads(log.read_text())["submissions"]]
    log.write_text(json.dumps({"version": 1, "digests": digests}))
    shutil.rmtree(course / ".lms")

    assert mark(course) is True
    assert "student01: older" in collect(course, {FIRST: "a"}).stdout
    assert "student01: unchanged" in collect(course, late).stdout
    assert [one["digest"] for one in json.loads(log.read_text())["submissions"]] == digests
    assert "student01: older" in collect(course, {f"x_101_9002_{NOTEBOOK}": "c"}).stdout
    assert mark(course) is True


def test_another_lessons_notebooks_are_refused_whatever_their_name(course):
    save(course, MASTER.replace("double", "twice").replace("q_fruit", "q_tree"), "02_more")
    other = (course / "source/02_more/02_more.ipynb").read_text("utf-8")
    wrong = collect(course, {f"x_101_9900_{NOTEBOOK}": other, "x_102_9901_02_more.ipynb": "?"})
    assert wrong.exit_code == 1 and f"from 02_more, not {LESSON}" in wrong.stderr
    assert not (course / "submitted").exists()

    one_wrong = collect(course, {FIRST: untouched(course), SECOND: other})
    assert "student01: new" in one_wrong.stdout
    assert "student02: refused, its notebook is from 02_more" in one_wrong.stdout


def test_each_collect_can_be_undone_in_turn(course):
    set_due_date(course)
    steps = [
        {FIRST: "a", f"who_555_1_{NOTEBOOK}": "?"},
        {f"x_LATE_101_9005_{NOTEBOOK}": "b", "x_102_1_a.zip": "no zip"},
        {f"x_101_9005_{NOTEBOOK}": "b", SECOND: "c"},
    ]
    states = []
    for members in steps:
        states.append((snapshot(course / "submitted"), mark(course)))
        collect(course, members)
        collect(course, members)
    for state in reversed(states):
        assert ddpgrade(course, "collect", LESSON, "--undo").exit_code == 0
        assert (snapshot(course / "submitted"), mark(course)) == state
    assert "no collect" in ddpgrade(course, "collect", LESSON, "--undo").stderr
    kept = (course / ".lms" / LESSON / "undone").rglob(NOTEBOOK)
    assert sorted(file.read_text() for file in kept) == ["a", "b", "c"]


def test_undoing_leaves_no_student_who_was_only_a_folder(empty):
    collect(empty, {"stranger.ipynb": "a"})
    ddpgrade(empty, "collect", LESSON, "--undo")
    assert students(empty) == []


@pytest.mark.slow
def test_an_undone_submission_keeps_no_score_and_an_archived_one_keeps_its_own(course):
    collect(course, {SECOND: solved(course)})
    ddpgrade(course, "grade", LESSON)
    shutil.rmtree(course / "submitted")
    collect(course, {FIRST: solved(course), SECOND: untouched(course)})
    ddpgrade(course, "grade", LESSON, "--student=student01")
    assert exported(course)["student01", LESSON][0] == "6.5"

    ddpgrade(course, "collect", LESSON, "--undo")
    assert exported(course)["student01", LESSON][2] in ("missing", "not due")
    assert exported(course)["student02", LESSON] == ("6.5", "6.5", "graded")
    assert not (course / "feedback/student01" / LESSON).exists()


KILLED_AT_THE_SWAP = """
import os, pathlib, sys
from ddpgrade.cli import app
rename = pathlib.Path.rename
pathlib.Path.rename = lambda old, new: os._exit(9) if old.parent.name == "new" else rename(old, new)
app(sys.argv[1:])
"""


def test_the_next_collect_clears_up_after_a_killed_one(course, tmp_path):
    collect(course, {FIRST: "a"})
    before = snapshot(course / "submitted")
    newer = {f"x_101_9005_{NOTEBOOK}": "b", SECOND: "c"}
    command = ["collect", LESSON, zipped(tmp_path / "b.zip", newer)]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_SWAP, *command], cwd=course)
    assert killed.returncode == 9 and list(course.glob("submitted/student01/.*.tmp"))
    assert in_doubt(course) == ["student01", "student02"]

    assert "student01: unchanged" in collect(course, {FIRST: "a"}).stdout
    assert snapshot(course / "submitted") == before
    assert in_doubt(course) == ["student02"]
    collect(course, newer)
    assert handed_in(course, "student01") == {NOTEBOOK: "b"} and not in_doubt(course)
