"""Collecting made-up downloads, and looking at what came of it."""

import csv

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.doubts import uncollected_work
from ddpgrade.classroom.term.due import deadline, set_due
from ddpgrade.classroom.term.times import parse_time, shown
from tests.classroom.exchange import Exchange
from tests.classroom.rosters import students, zipped
from tests.classroom.tiny_course import LESSON, RIGHT, answer, configure, ddpgrade, snapshot

NOTEBOOK = f"{LESSON}.ipynb"
FIRST, SECOND = f"student01_101_9001_{NOTEBOOK}", f"stüdent02_102_9002_{NOTEBOOK}"
DUE = "2026-03-14 23:00:00 UTC"


def collect(course, members, *options):
    return ddpgrade(
        course, "collect", LESSON, str(zipped(course.parent / "a.zip", members)), *options
    )


def handed_in(course, student):
    """Without the random secret, and without the timestamp if it is empty."""
    files = snapshot(course / "submitted" / student / LESSON)
    texts = {name.as_posix(): content.decode() for name, content in files.items() if content}
    texts.pop("submission_secret.txt", None)
    return texts


def set_due_date(course, time=DUE, student=None):
    set_due(Course.open(course), LESSON, parse_time(time), student)


def due_date(course, student):
    opened = Course.open(course)
    with opened.gradebook() as book:
        return shown(deadline(opened, book, LESSON, student), None)


def in_doubt(course):
    """The students whose work may not have been collected."""
    opened = Course.open(course)
    return [s.id for s in students(course) if uncollected_work(opened, LESSON, s.id)]


def untouched(course):
    return (course / "notebooks" / LESSON / NOTEBOOK).read_text("utf-8")


def solved(course):
    file = course.parent / NOTEBOOK
    file.write_text(untouched(course), "utf-8")
    answer(file, RIGHT)
    return file.read_text("utf-8")


def use_exchange(course, tmp_path):
    exchange = Exchange(course, tmp_path / "exchange")
    configure(course, f"c.Exchange.root = {str(exchange.folder / 'shared')!r}")
    return exchange


def lms_export(course, lms, *options):
    """What the command printed, and the rows that it wrote."""
    done = ddpgrade(course, "export", "a.csv", f"--format={lms}", *options)
    assert done.exit_code == 0, done.output
    with (course / "a.csv").open(newline="", encoding="utf-8") as file:
        return done.stdout, list(csv.reader(file))
