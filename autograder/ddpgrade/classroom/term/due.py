"""The due date in force, for a lesson or for one student.

A date can be changed with our tools or with nbgrader's, and the last change wins: reading a date
copies a change on either side to the other. `stored_dates` remembers what the two last agreed on.
"""

from datetime import datetime
from typing import Any

from nbgrader.api import Gradebook, MissingEntry

from ddpgrade.classroom.course import TERM_FILE, Course, CourseError
from ddpgrade.classroom.term import stored_dates
from ddpgrade.classroom.term.stored_dates import StoredDate
from ddpgrade.classroom.term.times import for_gradebook, in_utc, shown


def deadline(
    course: Course, book: Gradebook, lesson: str, student: str | None = None
) -> datetime | None:
    """When the lesson is due, in UTC, with the student's extension if one is named.

    If a date has changed, this updates the gradebook and commits it.
    """
    due = _lesson_date(course, book, lesson)
    return due if student is None or due is None else _student_date(book, lesson, student, due)


def extensions(course: Course, book: Gradebook, lesson: str) -> dict[str, datetime]:
    """The date of each student for whom it isn't the lesson's."""
    if (due := deadline(course, book, lesson)) is None:
        return {}
    granted = (one.student_id for one in book.assignment_submissions(lesson) if one.extension)
    students = sorted({*granted, *stored_dates.students(book, lesson)})
    dates = {student: _student_date(book, lesson, student, due) for student in students}
    return {student: date for student, date in dates.items() if date != due}


def due_line(course: Course, book: Gradebook, lesson: str) -> str:
    """The sentence with which a command shows the date in force."""
    if (due := deadline(course, book, lesson)) is None:
        return f"{lesson} has no due date."
    count = len(extensions(course, book, lesson))
    extended = {0: "", 1: ", with 1 extension"}.get(count, f", with {count} extensions")
    return f"{lesson} is due {shown(due, course.term.zone)}{extended}."


def set_due(course: Course, lesson: str, time: datetime | None, student: str | None = None) -> None:
    """Set the lesson's due date, or one student's. None removes it."""
    time = in_utc(time) if time else None
    with course.gradebook() as book:
        if student is None:
            _write_to_file(course, lesson, time)
            _write_to_gradebook(book, lesson, course.term.due(lesson))
            extensions(course, book, lesson)  # nbgrader counts them from the lesson's date.
            return
        due = deadline(course, book, lesson)
        if time and due is None:
            raise CourseError(f"{lesson} has no due date to extend. Set the lesson's first.")
        if time and due and time < due:
            raise CourseError(
                f"An extension can't end before {lesson} is due, at {shown(due, course.term.zone)}."
            )
        extension = None
        if submission := _submission(book, lesson, student):
            extension = submission.extension = (time - due or None) if time and due else None
        stored_dates.save(book, lesson, student, StoredDate(time, extension) if time else None)


def _lesson_date(course: Course, book: Gradebook, lesson: str) -> datetime | None:
    in_file = course.term.due(lesson)
    try:
        in_book = book.find_assignment(lesson).duedate
    except MissingEntry:
        if in_file:
            _write_to_gradebook(book, lesson, in_file)
        return in_file
    in_book = in_utc(in_book) if in_book else None
    stored = stored_dates.load(book, lesson)
    agreed = stored.due if stored else None

    if in_file == agreed:
        if in_file is None or in_book == in_file:
            return in_book
        _write_to_file(course, lesson, in_book)
    elif in_book not in (agreed, in_file):
        file_has, book_has = (
            shown(date, course.term.zone) if date else "no date" for date in (in_file, in_book)
        )
        raise CourseError(
            f"{lesson} was given two due dates: {TERM_FILE} has {file_has}, and the gradebook "
            f"has {book_has}. Choose one with `ddpgrade due {lesson} TIME`."
        )
    _write_to_gradebook(book, lesson, due := course.term.due(lesson))
    return due


def _student_date(book: Gradebook, lesson: str, student: str, due: datetime) -> datetime:
    own, submission = stored_dates.load(book, lesson, student), _submission(book, lesson, student)
    if submission is None:
        return max(own.due, due) if own else due
    if own and submission.extension != own.extension:  # It was changed through nbgrader.
        stored_dates.save(book, lesson, student, None)
    elif own and (extension := max(own.due, due) - due or None) != own.extension:
        submission.extension = extension
        stored_dates.save(book, lesson, student, StoredDate(own.due, extension))
    return due + submission.extension if submission.extension else due


def _submission(book: Gradebook, lesson: str, student: str) -> Any:
    try:
        return book.find_submission(lesson, student)
    except MissingEntry:
        return None


def _write_to_file(course: Course, lesson: str, due: datetime | None) -> None:
    from ddpgrade.classroom.term.settings_file import write_due

    zone = course.term.zone
    write_due(course.root / TERM_FILE, lesson, shown(due, zone) if due else None)


def _write_to_gradebook(book: Gradebook, lesson: str, due: datetime | None) -> None:
    book.update_or_create_assignment(lesson).duedate = for_gradebook(due) if due else None
    stored_dates.save(book, lesson, None, StoredDate(due) if due else None)
