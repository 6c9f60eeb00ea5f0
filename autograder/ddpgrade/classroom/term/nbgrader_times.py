"""Makes nbgrader's own commands and Formgrader read times strictly, and show the date in force.

nbgrader has no setting for either, so `nbgrader_config.py` has these functions replace its own.
"""

import copy
import functools
import json
from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Any

from nbgrader import coursedir, utils
from nbgrader.apps import api, dbapp, zipcollectapp
from nbgrader.exchange.default import collect
from nbgrader.server_extensions.formgrader.apihandlers import AssignmentHandler

from ddpgrade.classroom.course import Course, CourseError, allow_imports_from
from ddpgrade.classroom.term.due import deadline, due_line
from ddpgrade.classroom.term.times import BadTime, for_gradebook, parse_time, shown


def set_up_nbgrader(config_file: str) -> None:
    """Apply these changes for the course that has this settings file. It may be done again."""
    root = Path(config_file).resolve().parent
    allow_imports_from(root)  # On a hub, Formgrader doesn't start in the course's folder.

    # The gradebook reads due dates through `utils`. The others read the times of submissions.
    utils.parse_utc = _parser(lambda: Course.open(root).term.zone or UTC)
    for module in (coursedir, api, zipcollectapp, collect):
        module.parse_utc = _parser(lambda: Course.open(root).stamp_zone)
    _wrap(api.NbGraderAPI, "get_assignment", _get_assignment)
    _wrap(api.NbGraderAPI, "get_submitted_timestamp", _time_if_known)
    _wrap(AssignmentHandler, "put", _edit_assignment)
    _wrap(dbapp.DbAssignmentAddApp, "start", _add_assignment)


def _parser(zone: Callable[[], tzinfo]) -> Callable[[datetime | str | None], datetime | None]:
    """A strict `parse_utc`. The course's zone is looked up only for a time that needs it."""

    def parse_utc(ts: datetime | str | None) -> datetime | None:
        if not isinstance(ts, str):
            return None if ts is None else for_gradebook(ts)
        try:
            return for_gradebook(parse_time(ts))
        except BadTime:
            pass
        try:
            return for_gradebook(parse_time(ts, zone()))
        except BadTime as error:
            raise BadTime(f"{ts!r} {error}") from None

    return parse_utc


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by `wrapper`, which gets nbgrader's method as its first argument."""
    original = _nbgraders_method(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, method)


@functools.cache
def _nbgraders_method(owner: type, name: str) -> Callable[..., Any]:
    """The method as it was first found, with nbgrader's decorators, which check the login."""
    return getattr(owner, name)


def _course_of(app: Any) -> Course:
    """Formgrader sets up its folders apart from its settings, so they are taken from the app."""
    config = copy.deepcopy(app.config)
    config.CourseDirectory.update(app.coursedir.trait_values(config=True))
    return Course(Path(app.coursedir.root), config)


def _get_assignment(
    original: Callable[..., Any], self: Any, assignment_id: str, released: Any = None
) -> Any:
    """A row of Formgrader's table, with the date in force on the term's clocks."""
    course = _course_of(self)
    try:
        with self.gradebook as book:
            due, term = deadline(course, book, assignment_id), course.term
    except CourseError as error:
        row = original(self, assignment_id, released)
        return row and row | {"duedate": row["duedate"] or "", "display_duedate": str(error)}
    row = original(self, assignment_id, released)
    if row and term.timezone:
        # nbgrader would offer today's offset, which is wrong once the clocks have changed.
        row["duedate_timezone"] = str(term.zone)
        if due:
            row["display_duedate"] = shown(due, term.zone)
            row["duedate_notimezone"] = due.astimezone(term.zone).replace(tzinfo=None).isoformat()
    elif row and self.timezone != "UTC":
        row["duedate_timezone"] = self.timezone
    return row


def _time_if_known(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """One empty timestamp.txt, as a Canvas download leaves, would blank Formgrader's whole list."""
    try:
        return original(*arguments, **options)
    except (BadTime, UnicodeDecodeError):
        return None


def _edit_assignment(original: Callable[..., None], self: Any, assignment_id: str) -> None:
    """Formgrader's Save. Its page ignores errors, so a refusal is shown in the date's place."""
    try:
        original(self, assignment_id)
    except BadTime as error:
        row = self.api.get_assignment(assignment_id.strip()) or {}
        refusal = f"{row.get('display_duedate') or 'No date'}, unchanged: {error}"
        self.write(
            json.dumps(row | {"duedate": row.get("duedate") or "", "display_duedate": refusal})
        )


def _add_assignment(original: Callable[..., None], self: Any) -> None:
    """`nbgrader db assignment add`, which now ends with the date in force or a plain refusal."""
    course = _course_of(self)
    try:
        with course.gradebook() as book:
            for lesson in self.extra_args:
                deadline(course, book, lesson)  # An earlier edit of term.toml must come first.
        original(self)
        with course.gradebook() as book:
            self.log.info("%s", due_line(course, book, self.extra_args[0]))
    except (BadTime, CourseError) as error:
        self.fail("%s", error)
