"""Due dates and extensions, whether they are set with our tools or with nbgrader's."""

from datetime import UTC, datetime, timedelta

import pytest

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.term.due import deadline, extensions, set_due
from tests.classroom.tiny_course import LESSON, ready_course

DUE, DAY = datetime(2027, 3, 14, 22, 59, tzinfo=UTC), timedelta(days=1)
SETTINGS = f"""\
version = 1
timezone = "Europe/Berlin"  # where we teach

# Agreed with the other course.
[lessons.{LESSON}]
due = "2027-03-14 23:59"  # a Sunday
"""


@pytest.fixture
def course(tmp_path):
    root = ready_course(tmp_path / "course")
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
