"""The steps that `nbgrader_config.py` names, for nbgrader's own commands to release and grade."""

import functools
from contextlib import closing
from importlib.metadata import version
from typing import Any

from nbconvert.exporters import NotebookExporter
from nbformat import NotebookNode
from nbformat.v4 import new_notebook
from nbgrader.api import Comment, Grade, MissingEntry
from nbgrader.converters import NbGraderException
from nbgrader.preprocessors import NbGraderPreprocessor, SaveCells

from ddpgrade.classroom.course import Course, CourseError, NotGraded
from ddpgrade.classroom.release.added_exercises import refuse_broken_checks
from ddpgrade.classroom.release.points import points_in_force, refuse_unknown_tests, show_points

Resources = dict[str, Any]


class SoleGrader(NotebookExporter):
    """Makes `nbgrader autograde` and Formgrader take the lock that `ddpgrade grade` takes.

    nbgrader builds its exporter before it changes any folder. Its other hooks come too late.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        converter: Any = self.parent
        converter.convert_notebooks = functools.partial(_convert_alone, converter)


def _convert_alone(converter: Any) -> None:
    from ddpgrade.classroom.gradebook.read_grades import chosen_by_nbgrader
    from ddpgrade.classroom.gradebook.write_grades import enter_late_penalty, sole_grader

    course = Course.configured(converter.config)
    try:
        with sole_grader(course), course.gradebook() as book:
            try:
                type(converter).convert_notebooks(converter)
            finally:
                for scorer, student in chosen_by_nbgrader(course, book, converter.coursedir):
                    enter_late_penalty(book, scorer.result(student))
    except CourseError as error:
        converter.log.error(str(error))
        raise NbGraderException(str(error)) from None


class SetAside(NbGraderPreprocessor):
    """Replaces nbgrader's sanitizing step, and returns an empty notebook.

    nbgrader saves this step's result in autograded/. If grading is then killed, what is left there
    must not look like a graded notebook.
    """

    def preprocess(self, nb: NotebookNode, resources: Resources) -> tuple[NotebookNode, Resources]:
        return new_notebook(), resources


class GradeSubmission(NbGraderPreprocessor):
    """Recover, run and score a submission as `ddpgrade grade --every-cell` does."""

    def preprocess(self, nb: NotebookNode, resources: Resources) -> tuple[NotebookNode, Resources]:
        from ddpgrade.classroom.autograde.autograder import Autograder
        from ddpgrade.classroom.autograde.submission import printable, timestamp
        from ddpgrade.classroom.gradebook import write_grades
        from ddpgrade.classroom.term.due import deadline

        lesson, student, name = map(
            resources["nbgrader"].get, ("assignment", "student", "notebook")
        )
        course = Course.configured(self.config)
        autograder = Autograder.of(course, lesson, every_cell=True)
        (reference,) = (each for each in autograder.references if each.name == name)
        try:
            time = timestamp(course, lesson, student)
            with closing(autograder.settings):
                nb = autograder.run(student, reference)
        except NotGraded as reason:
            write_grades.enter_failure(course, lesson, student, printable(str(reason)))
            raise
        write_grades.withdraw(course, lesson, student, "feedback")
        with course.gradebook() as book:
            # nbgrader has entered the time too, but misreads most time zones.
            write_grades.enter_submission(course, book, lesson, student, time)
            write_grades.enter_scores(course, book, lesson, student, name, nb)
            deadline(course, book, lesson, student)  # This hands nbgrader an earlier extension.
        return nb, resources


class SetPoints(NbGraderPreprocessor):
    """Gives the tests the points that term.toml sets, and makes the headings show their points."""

    def preprocess(self, nb: NotebookNode, resources: Resources) -> tuple[NotebookNode, Resources]:
        course, names = Course.configured(self.config), resources["nbgrader"]
        refuse_unknown_tests(course)
        points = points_in_force(course, names["assignment"], names["notebook"])
        for cell in nb.cells:
            marks = cell.metadata.get("nbgrader", {})
            if marks.get("grade_id") in points:
                marks["points"] = points[marks["grade_id"]]
        show_points(nb)
        return nb, resources


class SaveCellsAtAnyTime(SaveCells):
    """Lets a master gain cells after submissions exist, which nbgrader refuses."""

    def preprocess(self, nb: NotebookNode, resources: Resources) -> tuple[NotebookNode, Resources]:
        if not hasattr(SaveCells, "_create_notebook"):  # the one private name of nbgrader's we use
            raise CourseError(
                f"ddpgrade needs SaveCells._create_notebook, which nbgrader {version('nbgrader')} "
                "doesn't have. Install the tested release: pip install nbgrader==0.9.6"
            )
        # Formgrader's Generate and `nbgrader generate_assignment` come this way too.
        refuse_broken_checks(Course.configured(self.config))
        return super().preprocess(nb, resources)

    def _create_notebook(self, nb: NotebookNode) -> None:
        book, where = self.gradebook, (self.notebook_id, self.assignment_id)
        try:
            stored = book.find_notebook(*where)
        except MissingEntry:
            stored = None
        if stored and stored.submissions:
            kinds = [
                (stored.grade_cells, self.new_grade_cells, book.add_grade_cell),
                (stored.solution_cells, self.new_solution_cells, book.add_solution_cell),
                (stored.task_cells, self.new_task_cells, book.add_task_cell),
                (stored.source_cells, self.new_source_cells, book.add_source_cell),
            ]
            names = [({cell.name for cell in old}, new, add) for old, new, add in kinds]
            if gone := {name for old, new, _ in names for name in old - set(new)}:
                raise CourseError(
                    f"Submissions have grades or comments for {', '.join(sorted(gone))}. "
                    "Keep these cells; to retire a test, give it 0 points."
                )
            for old, new, add in names:
                for name in (name for name in new if name not in old):
                    add(name, *where, **new[name])
            self._extend_submissions(stored)
        super()._create_notebook(nb)

    def _extend_submissions(self, stored: Any) -> None:
        graded = [*stored.grade_cells, *stored.task_cells]
        answers = [*stored.solution_cells, *stored.task_cells]
        for row, cells in ((Grade, graded), (Comment, answers)):
            for cell in cells:
                query = self.gradebook.db.query(row.notebook_id).filter(row.cell_id == cell.id)
                have = {notebook_id for (notebook_id,) in query}
                for submission in stored.submissions:
                    if submission.id not in have:
                        self.gradebook.db.add(row(cell_id=cell.id, notebook_id=submission.id))
        self.gradebook.db.commit()
