import contextlib

import pytest
from nbgrader.apps.api import NbGraderAPI

from ddpgrade.classroom.course import Course
from tests.classroom.downloads import (
    NOTEBOOK,
    handed_in,
    in_doubt,
    set_due_date,
    solved,
    untouched,
    use_exchange,
)
from tests.classroom.rosters import zipped
from tests.classroom.tiny_course import LESSON, RIGHT, configure, ddpgrade


@pytest.fixture
def submit(course, tmp_path):
    inbound = use_exchange(course, tmp_path).folder / "shared" / "ddplab" / "inbound"

    def submit(student, time, text, end="+AbC-_12"):
        folder = inbound / f"{student}+{LESSON}+{time}{end}"
        folder.mkdir(parents=True)
        (folder / NOTEBOOK).write_text(text, "utf-8")
        return folder

    return submit


@pytest.mark.slow
def test_the_exchange_gives_the_same_files_as_to_stock_nbgrader(course, tmp_path):
    config = (course / "nbgrader_config.py").read_text()
    configure(course, 'c.ExchangeFactory.collect = "nbgrader.exchange.default.ExchangeCollect"')
    use_exchange(course, tmp_path).run_class(LESSON, {"student01": RIGHT})
    stock = handed_in(course, "student01")
    (course / "submitted").rename(course / "stock")

    assert ddpgrade(course, "collect", LESSON).exit_code == 0
    assert handed_in(course, "student01") == stock

    ddpgrade(course, "collect", LESSON, "--undo")
    (course / "nbgrader_config.py").write_text(config)
    use_exchange(course, tmp_path).nbgrader("collect", LESSON)
    assert handed_in(course, "student01") == stock
    assert (course / "submitted/student01/.history").is_dir()


def test_the_latest_is_taken_or_the_last_by_the_students_own_date(course, submit):
    assert "no exchange at" in ddpgrade(course, "collect", LESSON).stderr
    set_due_date(course)
    for day in ("01", "16", "30"):
        submit("Student01", f"2026-03-{day} 00:00:00.0 UTC", day)

    assert "student01: new, late" in ddpgrade(course, "collect", LESSON).stdout
    assert handed_in(course, "student01")[NOTEBOOK] == "30"
    ddpgrade(course, "collect", LESSON, "--before-due")
    assert handed_in(course, "student01")[NOTEBOOK] == "01"
    set_due_date(course, "2026-03-20 00:00 UTC", "student01")
    assert ", late" not in ddpgrade(course, "collect", LESSON, "--before-due").stdout
    assert handed_in(course, "student01")[NOTEBOOK] == "16"


@pytest.mark.parametrize(
    ("zone", "time", "end"),
    [
        ("Europe/Berlin", "2026-07-01 14:00:00.0 CEST", "+AbC-_12"),
        ("America/Chicago", "2026-07-01 07:00:00.0 CDT", ""),
        ("Europe/Istanbul", "2026-07-01 15:00:00.0 +03", "+AbC-_12"),
        ("Asia/Kathmandu", "2026-07-01 17:45:00.0 +0545", ""),
        ("America/Sao_Paulo", "2026-07-01 09:00:00", "+AbC-_12"),
    ],
)
def test_an_exchange_in_another_zone_gives_the_true_time(course, submit, zone, time, end):
    configure(course, f"c.Exchange.timezone = {zone!r}")
    submit("student01", time, "a", end)
    assert ddpgrade(course, "collect", LESSON).exit_code == 0
    assert handed_in(course, "student01")["timestamp.txt"] == "2026-07-01 12:00:00.000000 UTC"


def test_an_unknown_zone_is_not_read_as_utc(course, submit):
    submit("student01", "2026-07-01 14:00:00.0 CEST", "a")
    done = ddpgrade(course, "collect", LESSON)
    assert done.exit_code == 1 and "c.Exchange.timezone" in done.stdout
    assert in_doubt(course) == ["student01"]
    configure(course, 'c.Exchange.timezone = "Europe/Berlin"')
    assert ddpgrade(course, "collect", LESSON).exit_code == 0 and not in_doubt(course)


def test_a_zip_in_the_exchange_is_unpacked_and_the_secret_is_kept(course, submit):
    folder = submit("student01", "2026-03-01 00:00:00.0 UTC", untouched(course))
    zipped(folder / "work.zip", {NOTEBOOK: solved(course)})
    (folder / "submission_secret.txt").write_text("theirs")
    ddpgrade(course, "collect", LESSON)
    assert handed_in(course, "student01")[f"work/{NOTEBOOK}"] == solved(course)
    assert (
        course / "submitted/student01" / LESSON / "submission_secret.txt"
    ).read_text() == "theirs"


def test_formgraders_collect_follows_no_link_has_a_limit_and_keeps_what_it_replaces(course, submit):
    def formgrader(update):
        with contextlib.chdir(course):
            return NbGraderAPI(config=Course.open(course).config).collect(LESSON, update)

    configure(course, "c.Collect.max_mb = 0.001")
    submit("student01", "2026-03-01 00:00:00.0 UTC", "first")
    assert formgrader(update=True)["success"]

    submit("student01", "2026-03-02 00:00:00.0 UTC", "second")
    submit("student03", "2026-03-02 00:00:00.0 UTC", "x" * 2000)
    linked = submit("student02", "2026-03-02 00:00:00.0 UTC", "")
    (linked / "key.ipynb").symlink_to(course / "source" / LESSON / NOTEBOOK)
    assert not formgrader(update=False)["success"]
    assert handed_in(course, "student01")[NOTEBOOK] == "first"
    assert "is a link" in handed_in(course, "student02")["REFUSED.txt"]
    assert "limit of 0.001 MB" in handed_in(course, "student03")["REFUSED.txt"]

    assert "is a link" in formgrader(update=True)["log"]
    assert handed_in(course, "student01")[NOTEBOOK] == "second"
    assert (
        course / "submitted/student01/.history" / LESSON / "1" / NOTEBOOK
    ).read_text() == "first"
