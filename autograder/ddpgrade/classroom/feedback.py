"""A student's feedback page. It is built from scores, verdicts and their own answers.

No test's text and no cell's output goes into it, so it can't give a hidden test away.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2
from nbconvert.exporters import Exporter
from nbformat import NotebookNode
from nbgrader.exchange.default import ExchangeReleaseFeedback
from traitlets import default

from ddpgrade.classroom.autograde.recover import PART_OF
from ddpgrade.classroom.autograde.reference import exercise_of
from ddpgrade.classroom.autograde.submission import RECEIPTS
from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.cell_scores import CellScore, ScoredNotebook
from ddpgrade.classroom.gradebook.lateness import in_words
from ddpgrade.classroom.gradebook.read_grades import Result, Scorer, chosen_by_nbgrader, exercises
from ddpgrade.classroom.term.times import shown
from ddplab.course.atomic import replace_file

_KINDS = {"_visible": "Visible test", "_hidden": "Hidden test", "_test": "Question"}
_ENVIRONMENT = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
_ENVIRONMENT.filters.update(
    points=lambda value: f"{round(value, 2):g}", shown=shown, in_words=in_words
)
_PAGE = _ENVIRONMENT.from_string((files(__package__) / "feedback.html.j2").read_text("utf-8"))


@dataclass
class _Section:
    """One exercise's or question's part of the page."""

    answers: list[str] = field(default_factory=list)
    tests: list[tuple[str, CellScore]] = field(default_factory=list)  # each with its title
    comments: list[str] = field(default_factory=list)


def write_feedback(scorer: Scorer, student: str) -> Result:
    """Bring the student's pages up to date, or delete them if the grading is not."""
    course, lesson = scorer.course, scorer.lesson
    result, notebooks = scorer.in_detail(student)
    folder, graded = (course.folder(step, lesson, student) for step in ("feedback", "autograded"))
    if not notebooks:
        for each in scorer.book.find_assignment(lesson).notebooks:
            (folder / f"{each.name}.html").unlink(missing_ok=True)
        return result
    content = {name: (graded / name).read_bytes() for name in RECEIPTS if (graded / name).is_file()}
    for notebook in notebooks:
        page = _page(scorer, result, notebook.name, notebook)
        content[f"{notebook.name}.html"] = page.encode(errors="replace")
    for name, data in content.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != data:
            replace_file(folder / name, data)
    return result


def refresh_feedback(course: Course, lessons: Collection[str]) -> None:
    """Bring up to date the pages that these lessons have in feedback/."""
    with course.gradebook() as book:
        for lesson in (each for each in book.assignments if each.name in lessons):
            scorer = Scorer(course, book, lesson.name)
            for student in [each.student_id for each in lesson.submissions]:
                if course.folder("feedback", lesson.name, student).is_dir():
                    write_feedback(scorer, student)


def _page(scorer: Scorer, result: Result, name: str, notebook: ScoredNotebook | None) -> str:
    return _PAGE.render(
        name=name,
        result=result,
        zone=scorer.course.term.zone,
        notes=notebook.record.notes if notebook else [],
        exercises={each.id: each for each in exercises(notebook)} if notebook else {},
        sections=_sections(scorer, result.student, notebook) if notebook else {},
    )


def _sections(scorer: Scorer, student: str, notebook: ScoredNotebook) -> dict[str, _Section]:
    stored = scorer.book.find_submission_notebook(notebook.name, scorer.lesson, student)
    scores = {cell.name: cell for cell in notebook.cells}
    comments = {comment.name: comment.manual_comment for comment in stored.comments}
    sections: dict[str, _Section] = {}
    for cell in notebook.content["cells"]:
        settings, part_of = cell["metadata"].get("nbgrader", {}), cell["metadata"].get(PART_OF)
        name = settings.get("grade_id") or part_of
        if name not in scores and name not in comments:
            continue
        section = sections.setdefault(exercise_of(name), _Section())
        if settings.get("solution") or part_of:
            text = "".join(cell["source"])
            # Recovery escapes a written answer for Formgrader, and the template does so again.
            section.answers.append(
                text if cell["cell_type"] == "code" else text.replace("&lt;", "<")
            )
        if part_of:
            continue
        if comments.get(name):
            section.comments.append(comments[name])
        if name in scores:
            title = _KINDS.get(name.removeprefix(exercise_of(name)), "Grade")
            section.tests.append((title, scores[name]))
    return sections


class FeedbackExporter(Exporter):
    """Gives `nbgrader generate_feedback` and Formgrader the same page."""

    @default("file_extension")
    def _file_extension_default(self) -> str:
        return ".html"

    def from_notebook_node(self, nb: NotebookNode, resources: Any = None, **kw: Any) -> Any:
        resources = self._init_resources(resources)
        ids, course = resources["nbgrader"], Course.configured(self.config)
        with course.gradebook() as book:
            scorer = Scorer(course, book, ids["assignment"])
            result, notebooks = scorer.in_detail(ids["student"])
            notebook = next((each for each in notebooks if each.name == ids["notebook"]), None)
            return _page(scorer, result, ids["notebook"], notebook), resources


class ReleaseFreshFeedback(ExchangeReleaseFeedback):
    """Writes each page anew before `nbgrader release_feedback` or Formgrader hands it out."""

    def copy_files(self) -> None:
        course = Course.configured(self.config)
        try:
            with course.gradebook() as book:
                for scorer, student in chosen_by_nbgrader(course, book, self.coursedir):
                    if reason := write_feedback(scorer, student).reason:
                        self.log.warning("%s has no score yet: %s", student, reason)
        except CourseError as error:
            self.fail(str(error))
        super().copy_files()
