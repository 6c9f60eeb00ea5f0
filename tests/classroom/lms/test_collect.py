import json
import stat
import zipfile

import pytest

from tests.classroom.downloads import FIRST, NOTEBOOK, SECOND, collect, handed_in, set_due_date
from tests.classroom.exchange import Exchange
from tests.classroom.rosters import MOODLE, enrol, zipped
from tests.classroom.tiny_course import LESSON, RIGHT, answer, ddpgrade, exported


def test_canvas_files_get_their_own_names_back(course):
    done = collect(
        course,
        {
            f"submissions/student01_101_9001_{LESSON}-2.ipynb": "one",
            "submissions/student01_101_9003_data_1_2_x.txt": "data",
            "submissions/student01_101_9004_timestamp.txt": "2000-01-01 00:00:00 UTC",
            f"submissions/stüdent02_LATE_102_9002_{NOTEBOOK}": "two",
            f"__MACOSX/submissions/._{FIRST}": "litter",
        },
    )
    assert done.exit_code == 0 and "has no due date" in done.stdout
    assert handed_in(course, "student01") == {NOTEBOOK: "one", "data_1_2_x.txt": "data"}
    assert handed_in(course, "student02") == {NOTEBOOK: "two"}


@pytest.mark.parametrize("joint", ["/", "_/", "_"])
def test_moodle_files_are_matched_by_name(empty, joint):
    enrol(empty, MOODLE)
    members = {
        f"Student 01_71_assignsubmission_file{joint}{NOTEBOOK}": "one",
        f"02 Stu\u0308dent_72_assignsubmission_file{joint}{NOTEBOOK}": "two",
    }
    assert collect(empty, members).exit_code == 0
    assert handed_in(empty, "000451") == {NOTEBOOK: "one"}
    assert handed_in(empty, "000452") == {NOTEBOOK: "two"}


def test_namesakes_wait_for_moodles_worksheet_which_also_gives_the_times(empty):
    enrol(empty, MOODLE.replace("Stüdent,02", "Student,01"))
    members = {f"Student 01_{n}_assignsubmission_file/{NOTEBOOK}": str(n) for n in (71, 72)}
    done = collect(empty, members)
    assert done.exit_code == 1 and "fits 000451 and 000452" in done.stdout
    assert not (empty / "submitted").exists()

    (empty / "sheet.csv").write_text(
        'Identifier,"Full name","Email address","Last modified (submission)"\n'
        'Participant 72,Student 01,student01@example.edu,"Sunday, 15 March 2026, 12:10 AM"\n'
        "Participant 71,Student 01,student02@example.edu,-\n"
    )
    assert "--timezone" in collect(empty, members, "--times=sheet.csv").stderr
    assert collect(empty, members, "--times=sheet.csv", "--timezone=Europe/Berlin").exit_code == 0
    stamp = "2026-03-14 23:10:00.000000 UTC"
    assert handed_in(empty, "000451") == {NOTEBOOK: "72", "timestamp.txt": stamp}
    assert handed_in(empty, "000452") == {NOTEBOOK: "71"}


def test_a_folder_may_hold_a_notebook_a_folder_or_a_zip_for_each_student(empty, tmp_path):
    (tmp_path / "in" / "b" / LESSON).mkdir(parents=True)
    (tmp_path / "in" / "a.ipynb").write_text("one")
    (tmp_path / "in" / "b" / LESSON / NOTEBOOK).write_text("two")
    (tmp_path / "in" / "c").mkdir()
    whole_course = {f"ddp\\{LESSON}\\{NOTEBOOK}": "three", "ddp\\02_more\\02_more.ipynb": ""}
    zipped(tmp_path / "in" / "c" / "work.zip", whole_course)
    assert ddpgrade(empty, "collect", LESSON, str(tmp_path / "in")).exit_code == 0
    assert [handed_in(empty, s) for s in "abc"] == [{NOTEBOOK: n} for n in ("one", "two", "three")]


def test_a_stranger_is_named_and_stops_nobody(course):
    done = collect(course, {FIRST: "one", f"who_555_1_{NOTEBOOK}": "", "\x1b[2J.ipynb": ""})
    assert done.exit_code == 1
    assert "'who_555' fits nobody" in done.stdout and "\x1b" not in done.stdout
    assert [folder.name for folder in (course / "submitted").iterdir()] == ["student01"]


@pytest.mark.parametrize("name", ["../x", "student02/../../../x", "..\\x", "C:\\x", "{tmp}/x"])
def test_a_zip_with_a_path_that_leads_out_is_refused_whole(course, tmp_path, name):
    done = collect(course, {FIRST: "one", name.format(tmp=tmp_path): "x"})
    assert done.exit_code == 1 and "leads out of the zip" in done.stderr
    assert not (course / "submitted").exists() and not list(tmp_path.rglob("x"))


def test_a_name_that_leads_out_once_its_prefix_is_off_goes_nowhere(empty, tmp_path):
    enrol(empty, MOODLE)
    assert collect(empty, {"Student 01_71_assignsubmission_file_../x": "x"}).exit_code == 1
    assert not list(tmp_path.rglob("x"))


def link():
    member = zipfile.ZipInfo(SECOND)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (lambda tmp: {SECOND: "x" * 1_000_001}, "limit of 1 MB"),
        (lambda tmp: {f"s_102_{n}_{n}.txt": "" for n in range(1001)}, "the limit is 1000"),
        (lambda tmp: {link(): "elsewhere"}, "is a link"),
        (lambda tmp: {"s_102_1_a.txt": "", "s_102_2_a.txt": ""}, "twice"),
        (lambda tmp: {"s_102_1_a.zip": "no zip"}, "damaged"),
        (lambda tmp: {"s_102_1_a.zip": zipped(tmp, {"../x": ""}).read_bytes()}, "leads out"),
        (lambda tmp: {"s_102_1_a.zip": zipped(tmp, {"x": "x" * 10**7}).read_bytes()}, "1 MB"),
        (lambda tmp: {"s_102_1_a.zip": zipped(tmp, {"x": "", "x/y": ""}).read_bytes()}, "both"),
    ],
)
def test_a_refused_submission_is_not_graded_and_stops_nobody(course, tmp_path, members, cause):
    done = collect(course, {FIRST: "one", **members(tmp_path / "own.zip")}, "--max-mb=1")
    assert done.exit_code == 1 and cause in done.stdout
    assert handed_in(course, "student01") == {NOTEBOOK: "one"}
    assert list(handed_in(course, "student02")) == ["REFUSED.txt"]
    assert exported(course)["student02", LESSON] == ("", "6.5", "not graded")

    assert "student02: new" in collect(course, {SECOND: "two"}).stdout
    assert handed_in(course, "student02") == {NOTEBOOK: "two"}


def test_no_later_download_loses_a_submission_or_the_instructors_mending(course):
    collect(course, {FIRST: "first", SECOND: "two"})
    (course / "submitted" / "student01" / LESSON / NOTEBOOK).write_text("mended")
    assert "student01: unchanged" in collect(course, {FIRST: "first"}).stdout
    assert (
        "earlier submission stays" in collect(course, {FIRST: "x" * 2000}, "--max-mb=.001").stdout
    )
    assert handed_in(course, "student01") == {NOTEBOOK: "mended"}

    assert "student01: replaced" in collect(course, {FIRST: "second"}).stdout
    assert "student01: older" in collect(course, {FIRST: "first"}).stdout
    assert handed_in(course, "student01") == {NOTEBOOK: "second"}
    assert handed_in(course, "student02") == {NOTEBOOK: "two"}
    kept = course / "submitted" / "student01" / ".history" / LESSON / "1" / NOTEBOOK
    assert kept.read_text() == "mended"


@pytest.mark.parametrize("damage", ["", "[]", '{"version": 1}', '{"version": 1, "digests": 7}'])
def test_a_damaged_log_only_keeps_a_submission_twice(course, damage):
    collect(course, {FIRST: "first"})
    (course / "submitted/student01/.history" / LESSON / "collected.json").write_text(damage)
    assert "student01: replaced" in collect(course, {FIRST: "first"}).stdout
    assert "student01: unchanged" in collect(course, {FIRST: "first"}).stdout


def test_a_log_from_a_newer_version_is_left_alone(course):
    collect(course, {FIRST: "first"})
    log = course / "submitted/student01/.history" / LESSON / "collected.json"
    assert json.loads(log.read_text())["version"] == 2
    log.write_text('{"version": 3}')
    assert "from a newer ddpgrade" in collect(course, {FIRST: "second"}).stderr
    assert handed_in(course, "student01") == {NOTEBOOK: "first"}
    assert log.read_text() == '{"version": 3}'


def test_canvas_late_mark_costs_nbgraders_penalty_until_canvas_lifts_it(course, tmp_path):
    with (course / "nbgrader_config.py").open("a") as config:
        config.write('c.LateSubmissionPlugin.penalty_method = "zero"\n')
    set_due_date(course)
    solved = tmp_path / NOTEBOOK
    solved.write_bytes((course / "notebooks" / LESSON / NOTEBOOK).read_bytes())
    answer(solved, RIGHT)

    for name, score in [(FIRST.replace("_101", "_LATE_101"), "0"), (FIRST, "6.5")]:
        collect(course, {name: solved.read_bytes()})
        ddpgrade(course, "grade", LESSON)
        assert exported(course)["student01", LESSON] == (score, "6.5", "graded")


@pytest.mark.slow
def test_work_from_an_lms_does_not_stop_the_exchanges_feedback(course, tmp_path):
    collect(course, {FIRST: (course / "notebooks" / LESSON / NOTEBOOK).read_bytes()})
    assert ddpgrade(course, "grade", LESSON).exit_code == 0
    Exchange(course, tmp_path).nbgrader("release_feedback", LESSON)
    assert len(list(tmp_path.glob("shared/ddplab/feedback/*.html"))) == 1


def test_a_table_of_times_outranks_the_mark_and_orders_submissions(course):
    set_due_date(course)
    (course / "times.csv").write_text("student_id;submitted_at\nSTUDENT01;2026-03-16T10:00Z\n")
    assert "student01: new, late" in collect(course, {FIRST: "new"}, "--times=times.csv").stdout
    (course / "times.csv").write_text("student_id;submitted_at\nstudent01;2026-03-01T10:00Z\n")
    assert "student01: older" in collect(course, {FIRST: "old"}, "--times=times.csv").stdout
    assert handed_in(course, "student01")[NOTEBOOK] == "new"
