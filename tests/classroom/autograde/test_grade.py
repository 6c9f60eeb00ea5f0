"""Grading again, being killed, lateness, and sharing the gradebook with nbgrader's commands."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import filelock
import psutil
import pytest

from ddpgrade.classroom.autograde import autograder
from ddpgrade.classroom.autograde.grade import default_jobs
from ddpgrade.classroom.autograde.sandbox import Sandbox
from ddplab.launcher import capacity
from tests.classroom.exchange import Exchange
from tests.classroom.mishaps import (
    add,
    autograded,
    edit,
    feedback,
    gradebook,
    paste,
    printed,
    results,
    tag,
)
from tests.classroom.tiny_course import (
    HIDDEN_VALUE,
    KEY,
    LESSON,
    MASTER,
    RIGHT,
    configure,
    ddpgrade,
    exported,
    hand_in,
    ready_course,
    save,
)

HARD_CODED = {"double": "def double(x):\n    return 4", "q_fruit": "q_fruit = 'pear'"}
FULL_MARKS = ("6.5", "6.5", "graded")
NOT_GRADED = ("", "6.5", "not graded")


@pytest.fixture
def course(tmp_path):
    return ready_course(tmp_path / "my course")


def was_run(course, *options):
    done = ddpgrade(course, "grade", LESSON, *options)
    assert done.exit_code == 0, done.output
    return "unchanged" not in done.stdout


def test_only_a_change_makes_work_run_again(course, tmp_path, monkeypatch):
    # The package as grading's digest sees it, so that a check can be mended here.
    check = tmp_path / "package" / "check.py"
    check.parent.mkdir()
    check.write_text("# a check")
    monkeypatch.setattr(autograder, "PACKAGES", [check.parent])
    student = 'zoë, "jr."'
    hand_in(course, student, RIGHT)

    assert was_run(course)
    assert "two and two" not in printed(course, student)
    save(course, MASTER.replace("# # Sums", "# # Sums, reworded"))
    assert not was_run(course)
    check.write_text("# a mended check")
    assert was_run(course)
    assert was_run(course, "--force", "--every-cell")
    assert "two and two make 4" in printed(course, student)

    (course / "gradebook.db").unlink()
    assert not was_run(course)
    assert exported(course) == {(student, LESSON): FULL_MARKS}


CHECKS = """\
from ddpgrade.kit import Wrong, exercise


@exercise(world_sizes=(1,))
def double(trial):
    if trial.call(3) != [{}]:
        raise Wrong("it doesn't double.")
"""


@pytest.mark.slow
def test_the_masters_checks_decide_and_an_edit_to_them_regrades(course):
    test = '# %% test="own" points=1\nfrom ddpgrade import check\n\ncheck("double", double)\n'
    save(course, f"{MASTER}\n{test}")
    configure(course, f"c.Autograde.exclude_overwriting = {{{LESSON!r}: ['checks.py']}}")
    hand_in(course, "ada", RIGHT).with_name("checks.py").write_text(CHECKS.format(6))
    for expected, score in ((7, 6.5), (6, 7.5)):
        (course / "source" / LESSON / "checks.py").write_text(CHECKS.format(expected))
        assert was_run(course)
        assert results(course)["ada"].score == score


def test_a_score_is_exported_only_while_it_belongs_to_the_submission(course):
    submitted = hand_in(course, "ada", RIGHT)
    assert exported(course) == {("ada", LESSON): NOT_GRADED}
    assert was_run(course)
    assert exported(course) == {("ada", LESSON): FULL_MARKS}

    submitted.write_text("{")
    assert exported(course) == {("ada", LESSON): NOT_GRADED}
    ddpgrade(course, "grade", LESSON)
    assert exported(course) == {("ada", LESSON): NOT_GRADED}
    assert not (course / "feedback" / "ada" / LESSON).exists()
    with gradebook(course) as book:
        assert book.find_grade("double_hidden", LESSON, LESSON, "ada").auto_score is None


@pytest.mark.slow
def test_a_mended_and_a_new_test_are_regraded_and_manual_work_survives(course):
    hand_in(course, "ada", HARD_CODED)
    assert was_run(course)
    with gradebook(course) as book:
        book.find_grade("double_hidden", LESSON, LESSON, "ada").manual_score = 1
        book.find_comment("double", LESSON, LESSON, "ada").manual_comment = "Try <b>x</b>."
        book.db.commit()

    mended = MASTER.replace(f'q_fruit == "{KEY}"', f'q_fruit in ("{KEY}", "pear")')
    save(course, mended + '\n# %% test="extra" points=1\nassert double(2) > 0\n')
    assert ddpgrade(course, "release", LESSON).exit_code == 0
    assert results(course)["ada"].reason == "the tests have changed since it was graded"

    assert was_run(course)
    assert "Try &lt;b&gt;x" in feedback(course, "ada")
    shutil.rmtree(course / "submitted")
    assert exported(course) == {("ada", LESSON): ("5.5", "7.5", "graded")}

    save(course, mended)
    assert "grades or comments for extra" in ddpgrade(course, "release", LESSON).stderr


@pytest.mark.slow
def test_a_killed_run_leaves_no_process_and_the_next_finishes_it(course):
    hand_in(course, "first", RIGHT)
    edit(hand_in(course, "second", RIGHT), add("import time\ntime.sleep(600)"))
    command = ["ddpgrade", "grade", LESSON, "--jobs=2"]
    with subprocess.Popen(command, cwd=course, stdout=subprocess.PIPE, text=True) as grader:
        try:
            assert "no due date" in grader.stdout.readline()
            assert "first: 6.5/6.5" in grader.stdout.readline()
            kernels = psutil.Process(grader.pid).children(recursive=True)
        finally:
            grader.kill()
    assert kernels
    alive = psutil.wait_procs(kernels, timeout=30)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert exported(course) == {("first", LESSON): FULL_MARKS, ("second", LESSON): NOT_GRADED}

    hand_in(course, "second", RIGHT)
    assert "first: 6.5/6.5 (unchanged)" in ddpgrade(course, "grade", LESSON).stdout
    assert exported(course) == {("first", LESSON): FULL_MARKS, ("second", LESSON): FULL_MARKS}


def test_a_second_grader_is_turned_away(course):
    hand_in(course, "ada", RIGHT)
    (course / "autograded").mkdir()
    with filelock.FileLock(course / "autograded" / ".lock"):
        assert "is running in this course" in ddpgrade(course, "grade", LESSON).stderr


def test_lateness_follows_nbgraders_due_date_and_extensions_without_a_rerun(course):
    configure(course, 'c.LateSubmissionPlugin.penalty_method = "zero"')
    with gradebook(course) as book:
        book.add_assignment(LESSON, duedate="2020-01-01 00:00:00 UTC")
    hand_in(course, "ada", RIGHT).with_name("timestamp.txt").write_text("2020-01-02 00:00:00 UTC")
    assert was_run(course)
    assert exported(course) == {("ada", LESSON): ("0", "6.5", "graded")}
    assert "late penalty of 6.5" in feedback(course, "ada")

    with gradebook(course) as book:
        book.grant_extension(LESSON, "ada", days=2)
    ddpgrade(course, "grade", LESSON)
    assert exported(course) == {("ada", LESSON): FULL_MARKS}


@pytest.mark.slow
def test_nbgraders_own_commands_grade_by_the_same_rules_in_the_same_gradebook(course, tmp_path):
    exchange = Exchange(course, tmp_path / "exchange")
    exchange.nbgrader("generate_assignment", LESSON, "--force")
    exchange.run_class(LESSON, {"ada": HARD_CODED})
    submitted = course / "submitted" / "ada" / LESSON / f"{LESSON}.ipynb"
    submitted.chmod(0o644)
    edit(submitted, paste("double"), tag("double_hidden", "skip-execution"))
    exchange.nbgrader("autograde", LESSON)
    exchange.nbgrader("generate_feedback", LESSON)
    with gradebook(course) as book:
        book.add_student("absent")

    assert exported(course) == {
        ("ada", LESSON): ("2", "6.5", "graded"),
        ("absent", LESSON): ("0", "6.5", "missing"),
    }
    page = feedback(course, "ada")
    assert HIDDEN_VALUE in str(autograded(course, "ada")) and HIDDEN_VALUE not in page

    assert was_run(course, "--force")
    assert feedback(course, "ada") == page
    exchange.nbgrader("release_feedback", LESSON)
    (returned,) = (tmp_path / "exchange").glob("shared/ddplab/feedback/*.html")
    assert returned.read_text(encoding="utf-8") == page


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["grade", LESSON], f"ddpgrade collect {LESSON}"),
        (["export", "grades.csv"], "no students yet"),
        (["export", "nbgrader_config.py"], "is no .csv file"),
        (["export", "source"], "is no .csv file"),
    ],
)
def test_a_command_that_has_nothing_to_work_on_says_so(course, command, cause):
    done = ddpgrade(course, *command)
    assert done.exit_code == 1
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("limits", "jobs"),
    [({}, 64), ({"cpu.max": "250000 100000"}, 3), ({"memory.max": str(8 * 2**30)}, 2)],
)
def test_by_default_no_more_is_graded_at_once_than_a_container_holds(
    tmp_path, monkeypatch, limits, jobs
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**40))
    monkeypatch.setattr(capacity, "CGROUP", tmp_path)
    for file, limit in ({"cpu.max": "max 100000", "memory.max": "max"} | limits).items():
        (tmp_path / file).write_text(limit)
    assert default_jobs(Sandbox(memory_mb=4096)) == jobs
