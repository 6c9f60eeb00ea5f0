"""Due dates and extensions, whether they are set with our tools or with nbgrader's."""

import random
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from nbgrader.apps.api import NbGraderAPI

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.term.due import deadline, extensions, set_due
from tests.classroom.tiny_course import LESSON, REPOSITORY, configure, ddpgrade, ready_course

DUE, DAY = datetime(2027, 3, 14, 22, 59, tzinfo=UTC), timedelta(days=1)
SETTINGS = f"""\
version = 1
timezone = "Europe/Berlin"  # where we teach

# Agreed with the other course.
[lessons.{LESSON}]
due = "2027-03-14 23:59"  # a Sunday
"""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return ready_course(tmp_path_factory.mktemp("due") / "course")


@pytest.fixture
def course(template, tmp_path):
    root = shutil.copytree(template, tmp_path / "course")
    (root / "term.toml").write_text(SETTINGS)
    return Course.open(root)


def in_force(course, student=None):
    with course.gradebook() as book:
        return deadline(course, book, LESSON, student)


def set_in_gradebook(course, due):
    with course.gradebook() as book:
        book.update_or_create_assignment(LESSON, duedate=due)


def test_the_last_change_wins_and_both_sides_then_show_it(course):
    file = course.root / "term.toml"
    assert in_force(course) == DUE

    set_in_gradebook(course, DUE + DAY)
    assert in_force(course) == DUE + DAY
    assert file.read_text() == SETTINGS.replace("03-14 23:59", "03-15 23:59 Europe/Berlin")

    file.write_text(SETTINGS.replace("03-14", "03-16"))
    assert in_force(course) == DUE + 2 * DAY
    with course.gradebook() as book:
        assert book.find_assignment(LESSON).duedate == datetime(2027, 3, 16, 22, 59)

    file.write_text(SETTINGS.replace("03-14", "03-17"))
    set_in_gradebook(course, DUE + 4 * DAY)
    with pytest.raises(CourseError, match=r"two due dates.*03-17.*03-18"):
        in_force(course)
    set_due(course, LESSON, DUE)
    assert in_force(course) == DUE

    file.write_text("")
    assert in_force(course) is None
    set_in_gradebook(course, DUE)
    assert in_force(course) == DUE and file.read_text() == ""


def test_an_extension_holds_before_and_after_the_submission(course):
    set_due(course, LESSON, DUE + 2 * DAY, "ada")
    assert (in_force(course, "ada"), in_force(course, "bob")) == (DUE + 2 * DAY, DUE)
    assert "ada" not in (course.root / "term.toml").read_text()

    with course.gradebook() as book:
        book.add_student("ada")
        submission = book.add_submission(LESSON, "ada", timestamp=DUE + DAY)
        assert extensions(course, book, LESSON) == {"ada": DUE + 2 * DAY}
        assert submission.total_seconds_late == 0

    for days, hers in [(1, 2), (3, 3), (0, 2)]:
        set_due(course, LESSON, DUE + days * DAY)
        assert in_force(course, "ada") == DUE + hers * DAY

    with course.gradebook() as book:
        book.grant_extension(LESSON, "ada", days=5)
    assert in_force(course, "ada") == DUE + 5 * DAY
    set_due(course, LESSON, None, "ada")
    assert in_force(course, "ada") == DUE


def test_any_order_of_changes_leaves_the_last_in_force(course):
    rng, file = random.Random(0), course.root / "term.toml"
    lessons, hers = in_force(course), None  # Hers is a date, or a length of time from nbgrader.
    with course.gradebook() as book:
        book.add_student("ada")
    for step in range(50):
        days = rng.randrange(1, 6) * DAY
        way = rng.choice(["command", "file", "nbgrader", "extend", "remove", "grant"])
        if way == "command":
            set_due(course, LESSON, lessons := DUE + days)
        elif way == "file":
            file.write_text(f"lessons.{LESSON}.due = {(lessons := DUE + days).isoformat()}")
        elif way == "nbgrader":
            set_in_gradebook(course, lessons := DUE + days)
        elif way in ("extend", "remove"):
            set_due(course, LESSON, hers := lessons + days if way == "extend" else None, "ada")
        elif step > 15:
            with course.gradebook() as book:
                book.grant_extension(LESSON, "ada", days=days.days, hours=1)
            hers = days + timedelta(hours=1)
        expected = lessons + hers if isinstance(hers, timedelta) else max(hers or lessons, lessons)
        with course.gradebook() as book:
            if step == 15:
                book.add_submission(LESSON, "ada")
            assert deadline(course, book, LESSON, "ada") == expected
            assert deadline(course, book, LESSON) == course.term.due(LESSON) == lessons
            if step >= 15:
                assert book.find_submission(LESSON, "ada").duedate == expected.replace(tzinfo=None)


def test_the_command_sets_shows_and_removes(course):
    root, later = course.root, "2027-03-29 12:00"
    with course.gradebook() as book:
        book.add_student("ada", email="ada@example.edu")
    lessons = f"{LESSON} is due 2027-03-14 23:59 Europe/Berlin"

    extended = ddpgrade(root, "due", LESSON, later, "--student", "ADA").stdout
    assert extended == f"{lessons}, with 1 extension.\n  ada: {later} Europe/Berlin\n"
    assert ddpgrade(root, "due", LESSON).stdout == extended
    assert in_force(course, "ada") == datetime(2027, 3, 29, 10, tzinfo=UTC)

    for arguments, cause in [
        ([later, "--student", "adda"], "not on the roster"),
        (["2026-03-29 12:00", "--student", "ada"], "can't end before"),
        ([f"{later} Europe/Berln"], "Did you mean Europe/Berlin?"),
        ([later, "--remove"], "not both"),
        ([""], "is no time"),
    ]:
        done = ddpgrade(root, "due", LESSON, *arguments)
        assert done.exit_code == 1 and cause in done.stderr
    assert ddpgrade(root, "due", LESSON).stdout == extended

    ddpgrade(root, "due", LESSON, "--student", "ada", "--remove")
    assert ddpgrade(root, "due").stdout == f"{lessons}.\n"
    assert ddpgrade(root, "due", LESSON, "--remove").stdout == f"{LESSON} has no due date.\n"


@pytest.mark.parametrize(
    "before",
    [
        None,
        (REPOSITORY / "term.toml").read_text(),
        "out_of = 10 # no line end",
        f"lessons.{LESSON}.out_of = 10\n\n[late]\nrule = 'zero'\n",
        f"lessons = {{ {LESSON} = {{ out_of = 10 }} }}\n",
        f"[lessons.{LESSON}.points]\ndouble = 1\n",
    ],
)
def test_a_date_is_added_to_the_file_however_it_is_laid_out(course, before):
    file = course.root / "term.toml"
    file.unlink() if before is None else file.write_text(before)
    others = {"lessons": {LESSON: {"due"}}}
    expected = course.term.model_dump(exclude=others)
    expected["lessons"].setdefault(LESSON, {"out_of": None, "points": {}})

    set_due(course, LESSON, DUE)

    assert course.term.due(LESSON) == DUE and course.term.model_dump(exclude=others) == expected
    assert set(re.findall("#.*", before or "")) <= set(re.findall("#.*", file.read_text()))


def test_nbgraders_gradebook_and_formgrader_read_times_strictly(course):
    for text, hour in [("+01:00", 22), ("+0200", 21), ("CET", 22), ("", 22), ("UTC", 23)]:
        set_in_gradebook(course, f"2027-03-14 23:59:00 {text}")
        assert in_force(course) == DUE.replace(hour=hour)
    with pytest.raises(ValueError, match="Europe/Berln"):
        set_in_gradebook(course, "2027-03-14 23:59:00 Europe/Berln")

    (course.root / "term.toml").write_text(SETTINGS.replace("03-14 23:59", "03-28 03:30"))
    row = NbGraderAPI(course.directory(), config=course.config).get_assignment(LESSON)
    assert row["display_duedate"] == "2027-03-28 03:30 Europe/Berlin"
    set_in_gradebook(course, f"{row['duedate_notimezone']} {row['duedate_timezone']}")  # Save
    assert in_force(course) == datetime(2027, 3, 28, 1, 30, tzinfo=UTC)


def test_nbgrader_reads_the_time_that_an_exchange_in_another_zone_wrote(course):
    configure(course.root, 'c.Exchange.timezone = "America/Chicago"')
    (course.root / "timestamp.txt").write_text("2027-01-14 16:59:00.000000 CST")
    read = Course.open(course.root).layout.get_existing_timestamp(str(course.root))
    assert read == datetime(2027, 1, 14, 22, 59)


@pytest.mark.slow
def test_nbgraders_command_sets_the_true_time_or_refuses(course):
    def add(zone):
        command = [
            "nbgrader",
            "db",
            "assignment",
            "add",
            LESSON,
            f"--duedate=2027-04-01 9:00 {zone}",
        ]
        return subprocess.run(command, cwd=course.root, capture_output=True, text=True)

    assert "is due 2027-04-01 16:00 Europe/Berlin" in add("-0500").stderr
    refused = add("Europe/Berln")
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert "Did you mean Europe/Berlin?" in refused.stderr
    assert course.term.due(LESSON) == in_force(course) == datetime(2027, 4, 1, 14, tzinfo=UTC)
