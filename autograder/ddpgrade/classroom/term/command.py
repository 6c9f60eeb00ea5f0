"""`ddpgrade due`: set or remove a due date or an extension, and show the dates in force."""

from datetime import datetime

from ddpgrade.classroom.course import TERM_FILE, Course, CourseError, unusable_id
from ddpgrade.classroom.lms.students import StudentIndex, enrolled
from ddpgrade.classroom.term.due import deadline, due_line, extensions, set_due
from ddpgrade.classroom.term.settings import Penalty
from ddpgrade.classroom.term.times import BadTime, NoZone, parse_time, shown


def due(
    course: Course, lesson: str | None, time: str | None, student: str | None, remove: bool
) -> list[str]:
    """Make the change that is asked for, if any, and return the lines to print."""
    if lesson is None and (student is not None or remove):
        raise CourseError("Name the lesson.")
    if time is not None and remove:
        raise CourseError("Give a time or --remove, not both.")
    lessons = course.select([] if lesson is None else [lesson])
    notes: list[str] = []
    if student is not None:
        student, notes = _student(course, student, lessons[0])
    if time is not None or remove:
        set_due(course, lessons[0], None if time is None else _time(course, time), student)

    zone = course.term.zone
    with course.gradebook() as book:
        lines = [due_line(course, book, name) for name in lessons]
        if lesson is not None:
            dates = extensions(course, book, lessons[0])
            if student is not None:
                own = deadline(course, book, lessons[0], student)
                dates = {student: own} if own else {}
            lines += [f"  {who}: {shown(date, zone)}" for who, date in dates.items()]
    return [*lines, *notes, *_late_rule(course.term.penalty)]


def _time(course: Course, text: str) -> datetime:
    try:
        return parse_time(text, course.term.zone)
    except NoZone as error:
        raise CourseError(
            f"{text!r} {error}. End it with one, such as Europe/Berlin or UTC, "
            f"or set `timezone` in {TERM_FILE}."
        ) from None
    except BadTime as error:
        raise CourseError(f"{text!r} {error}") from None


def _student(course: Course, given: str, lesson: str) -> tuple[str, list[str]]:
    """The id that the course knows this student by, and a note if it doesn't know them."""
    if problem := unusable_id(given):
        raise CourseError(f"The id {given!r} {problem}.")
    students = StudentIndex(enrolled(course))
    found = students.by_id(given) or students.by_email(given)
    if len(found) == 1:
        return found[0].id, []
    if found:
        raise CourseError(f"{given!r} fits {' and '.join(one.id for one in found)}. Name one.")
    with course.gradebook() as book:
        if given in extensions(course, book, lesson):
            return given, []
        # Without a roster, the gradebook holds only the ids of those who have submitted.
        has_roster = any(one.email or one.last_name or not one.submissions for one in book.students)
    if has_roster:
        raise CourseError(
            f"{given!r} is not on the roster. Check the id, or run `ddpgrade roster FILE` first."
        )
    return given, [f"There is no roster to check the id {given!r} against."]


def _late_rule(penalty: Penalty | None) -> list[str]:
    if penalty is None:
        return []
    loses = "all its points"
    if penalty.percent_per_day is not None:
        loses = f"{penalty.percent_per_day:g}% of the maximum for each day begun"
        loses += f", up to {penalty.max_percent:g}%" * (penalty.max_percent < 100)
    grace = f", after {penalty.grace_minutes:g} minutes of grace" * (penalty.grace_minutes > 0)
    return [f"Late work loses {loses}{grace}."]
