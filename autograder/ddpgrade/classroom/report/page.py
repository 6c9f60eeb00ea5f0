"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.read_grades import Result, select_results
from ddpgrade.classroom.report.summary import LessonSummary, summarize
from ddpgrade.classroom.term.due import due_line
from ddplab.course.atomic import replace_file

_SIGNATURE = '<meta name="generator" content="ddpgrade report 1">'


def write_report(course: Course, file: Path, lessons: list[str]) -> list[Result]:
    """Write the page for these lessons, or for all that were submitted. Returns its results."""
    _require_replaceable(file)
    results = select_results(course, lessons, skip_unsubmitted=True)
    names = sorted({result.lesson for result in results})
    summaries = [summarize([r for r in results if r.lesson == name]) for name in names]
    with course.gradebook() as book:
        dates = {name: due_line(course, book, name) for name in names}
    replace_file(file, render(summaries, dates).encode(errors="replace"))
    return results


def render(lessons: Sequence[LessonSummary], dates: dict[str, str] | None = None) -> str:
    """`dates` has a sentence on each lesson's due date."""
    # A diagnosis can quote whatever a student's code raised, so everything is escaped.
    pages = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters["points"] = lambda points: f"{round(points, 1):g}"
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return pages.from_string(template).render(
        lessons=lessons, dates=dates or {}, signature=_SIGNATURE
    )


def _require_replaceable(file: Path) -> None:
    if file.exists() and (file.is_dir() or _SIGNATURE.encode() not in file.read_bytes()):
        raise CourseError(f"{file} exists and is no class report. Name another, like report.html.")
