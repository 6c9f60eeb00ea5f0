"""`ddpgrade collect` in the place of `nbgrader collect` and Formgrader's Collect."""

import copy
from fnmatch import fnmatchcase
from pathlib import Path

from nbgrader.exchange import default
from traitlets import Float

from ddpgrade.classroom.autograde.submission import printable
from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.lms import messages
from ddpgrade.classroom.lms.collect import MAX_MB, Collection, store
from ddpgrade.classroom.lms.exchange import read_exchange
from ddpgrade.classroom.lms.students import StudentIndex, enrolled, fold
from ddpgrade.classroom.lms.submitted import is_present
from ddpgrade.classroom.lms.timestamps import Timestamps
from ddpgrade.classroom.lms.undo import collecting
from ddpgrade.classroom.term.due import deadline


class Collect(default.ExchangeCollect):
    """For `c.ExchangeFactory.collect`. It follows no link, limits sizes and keeps what it replaces.

    nbgrader's `--update`, `--before-duedate` and `--student` mean what they do in nbgrader.
    """

    max_mb = Float(MAX_MB, help="The most that one submission may hold, in MB.").tag(config=True)

    def start(self) -> None:
        try:
            collection = self._collect()
        except (CourseError, OSError) as error:
            self.fail(printable(str(error)))
        for line in messages.after_collect(collection):
            self.log.info("%s", printable(line))
        if not collection.complete:
            self.fail("Some submissions were refused or left out. The others were collected.")

    def _collect(self) -> Collection:
        config, lesson = copy.deepcopy(self.config), self.coursedir.assignment_id
        for name in ("root", "course_id", "db_url"):
            config.CourseDirectory[name] = getattr(self.coursedir, name)
        config.Exchange.root, config.Exchange.timezone = self.root, self.timezone
        course = Course(Path(self.coursedir.root).resolve(), config)
        lesson = course.require(lesson)

        with collecting(course, lesson):
            with course.gradebook() as book:
                before_due = self.before_duedate and bool(deadline(course, book, lesson))
            students = StudentIndex(enrolled(course))
            download = read_exchange(course, lesson, students, before_due=before_due)
            for student in list(download.uploads):
                present = is_present(course.folder("submitted", lesson, student))
                if not fnmatchcase(fold(student), fold(self.coursedir.student_id or "*")):
                    del download.uploads[student]
                elif present and not (self.update or self.before_duedate):
                    download.notes.append(f"{student} was collected before. --update looks again.")
                    del download.uploads[student]
            return store(course, lesson, download, "the exchange", self.max_mb, Timestamps())
