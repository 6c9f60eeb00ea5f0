"""Run one of nbgrader's converters, and turn its failure into one sentence."""

import logging
import sys

from nbgrader.converters import BaseConverter, NbGraderException
from sqlalchemy.exc import DatabaseError

from ddpgrade.classroom.course import CourseError


class _Causes(logging.Handler):
    """Keeps the exceptions that a converter logs. The one that it raises says only "see above"."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.seen: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if error := sys.exception():
            self.seen.append(error)


def convert(converter: BaseConverter) -> None:
    """Run the converter quietly. Raises `CourseError` with the first cause of a failure."""
    causes = _Causes()
    converter.log = logging.Logger("nbgrader")
    converter.log.addHandler(causes)
    converter.force = True
    try:
        converter.start()
    except NbGraderException as error:
        cause = causes.seen[0] if causes.seen else error
        if isinstance(cause, DatabaseError):
            raise cause from None  # No fault of this notebook's, and it would stop the next too.
        if isinstance(cause, CourseError):
            raise cause from None
        first_line = str(cause).strip().partition("\n")[0]
        raise CourseError(f"{type(cause).__name__}: {first_line}") from cause
