"""`nbgrader export`, with the scores of `ddpgrade export` in nbgrader's columns."""

import csv
import io
from pathlib import Path

from nbgrader.api import Gradebook
from nbgrader.plugins import ExportPlugin

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.read_grades import Result, select_results
from ddpgrade.classroom.lms.export import as_text
from ddpgrade.classroom.term.times import for_gradebook
from ddplab.course.atomic import replace_file

_COLUMNS = (
    *("assignment", "duedate", "timestamp", "student_id", "last_name", "first_name", "email"),
    *("raw_score", "late_submission_penalty", "score", "max_score", "status"),
)


class ScoreExport(ExportPlugin):
    """Leaves the score empty where nbgrader would write a 0, or a score that is out of date."""

    def export(self, gradebook: Gradebook) -> None:
        try:
            course = Course.configured(self.config)
            results = select_results(course, [*map(str, self.assignment)], skip_unsubmitted=False)
        except CourseError as error:
            raise SystemExit(f"nbgrader export: {error}") from None
        people = {s.id: (s.last_name, s.first_name, s.email) for s in gradebook.students}
        only, text = {*map(str, self.student)}, io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(_COLUMNS)
        for result in sorted(results, key=lambda result: result.lesson):
            if not only or result.student in only:
                table.writerow(_row(result, people.get(result.student, ("", "", ""))))
        file = Path(self.to or "grades.csv")
        replace_file(file, text.getvalue().encode(errors="replace"))
        self.log.info("Exported grades to %s", file)


def _row(result: Result, person: tuple[str, ...]) -> list[object]:
    times = (result.timing.deadline, result.timing.submitted)
    scores = (result.points * result.scale, result.penalty * result.scale, result.score or 0)
    return [
        as_text(result.lesson),
        *(time and for_gradebook(time) for time in times),
        *(as_text(cell or "") for cell in (result.student, *person)),
        *("" if result.score is None else round(float(score), 4) for score in scores),
        float(result.max_score),
        result.status,
    ]
