"""The one place where a score is computed, from the present state of the course.

Exports, feedback, the report, Formgrader and the lines of `ddpgrade grade` all show a `Result`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from nbgrader.api import Gradebook, MissingEntry, SubmittedAssignment
from nbgrader.coursedir import CourseDirectory

from ddpgrade.classroom.autograde.reference import exercise_of
from ddpgrade.classroom.autograde.scoring import Kind
from ddpgrade.classroom.autograde.submission import (
    digest,
    handed_in,
    has_submitted,
    printable,
    timestamp,
)
from ddpgrade.classroom.course import Course, CourseError, NotGraded, unusable_id
from ddpgrade.classroom.gradebook.cell_scores import ScoredNotebook, scored_notebook
from ddpgrade.classroom.gradebook.grading_record import read_failure
from ddpgrade.classroom.gradebook.lateness import LateRules, Timing
from ddpgrade.classroom.gradebook.manual_grades import set_aside
from ddpgrade.classroom.lms.doubts import late_mark, uncollected_work, ungraded_file
from ddpgrade.classroom.release.points import points_in_force
from ddpgrade.classroom.term.due import deadline
from ddpgrade.classroom.term.times import in_utc, now

Status = Literal["graded", "not graded", "missing", "not due"]


@dataclass(frozen=True)
class ExerciseResult:
    """An exercise or a question, with its visible and hidden tests added up."""

    id: str
    score: float
    max_score: float
    diagnosis: str = ""  # the headline of its first failed test
    kind: Kind = "passed"  # of that test's verdict


@dataclass(frozen=True)
class Result:
    """One student's status and score in one lesson.

    `score` is after the late penalty, and None if the status is "not graded" or "not due". It and
    `max_score` are scaled as term.toml says. `points`, `penalty` and the exercises are not.
    """

    student: str
    lesson: str
    status: Status
    score: float | None
    max_score: float
    reason: str = ""  # why it is not graded
    notes: tuple[str, ...] = ()  # what was recovered
    exercises: tuple[ExerciseResult, ...] = ()  # in the notebook's order; empty unless graded
    points: float = 0  # before the penalty
    penalty: float = 0
    max_points: float = 0
    timing: Timing = field(default_factory=Timing)
    set_aside: tuple[str, ...] = ()  # manual grades of earlier answers, for the instructor alone

    @property
    def scale(self) -> float:
        """What one of the lesson's points counts for in `score`."""
        return self.max_score / self.max_points if self.max_points else 1.0


def submitters(course: Course, lesson: str) -> list[str]:
    students = sorted(path.name for path in course.folder("submitted").glob("[!.]*"))
    return [name for name in students if has_submitted(course, lesson, name)]


def select_results(course: Course, lessons: list[str], *, skip_unsubmitted: bool) -> list[Result]:
    """The results of the lessons named, by student and lesson. Raises if there are none.

    With no lesson named it takes all that are taught, or with `skip_unsubmitted` those of them
    that someone has submitted.
    """
    if lessons:
        names = sorted(set(course.select(lessons)))
        results = [result for name in names for result in lesson_results(course, name)]
    else:
        results = class_results(course)
    if not results:
        raise CourseError(
            "There are no students yet, or no lesson is released. "
            "Run `ddpgrade roster FILE` and `ddpgrade release`, or grade a lesson."
        )
    if skip_unsubmitted and not lessons:
        submitted = {r.lesson for r in results if r.status in ("graded", "not graded")}
        if not submitted:
            raise CourseError("Nobody has submitted anything yet. Run `ddpgrade collect LESSON`.")
        results = [result for result in results if result.lesson in submitted]
    return sorted(results, key=lambda result: (result.student, result.lesson))


def class_results(course: Course) -> list[Result]:
    """Every known student, in every taught lesson that was released or that someone submitted."""
    submitted = {lesson: submitters(course, lesson) for lesson in course.lessons()}
    with course.gradebook() as book:
        students = {student.id for student in book.students}.union(*submitted.values())
        released = {assignment.name for assignment in book.assignments}
        lessons = [name for name, names in submitted.items() if names or name in released]
        scorers = [Scorer(course, book, lesson) for lesson in lessons]
        return [scorer.result(student) for student in sorted(students) for scorer in scorers]


def lesson_results(course: Course, lesson: str) -> list[Result]:
    """Every known student, in one lesson."""
    with course.gradebook() as book:
        students = {student.id for student in book.students}.union(submitters(course, lesson))
        return list(map(Scorer(course, book, lesson).result, sorted(students)))


def chosen_by_nbgrader(
    course: Course, book: Gradebook, options: CourseDirectory
) -> Iterator[tuple["Scorer", str]]:
    """The graded submissions that an nbgrader command was told to work on: a scorer and an id."""
    for lesson in book.assignments:
        if fnmatchcase(lesson.name, options.assignment_id):
            scorer = Scorer(course, book, lesson.name)
            for student in sorted(each.student_id for each in lesson.submissions):
                if fnmatchcase(student, options.student_id or "*") and not unusable_id(student):
                    yield scorer, student


@dataclass(frozen=True)
class Scorer:
    """Computes one lesson's results. It reads the lesson's settings once, so don't keep it."""

    course: Course
    book: Gradebook
    lesson: str

    def result(self, student: str) -> Result:
        return self.in_detail(student)[0]

    def in_detail(self, student: str) -> tuple[Result, list[ScoredNotebook]]:
        """The result, and the graded notebooks unless they are out of date."""
        most = self._max_points
        scaled = (most and self.course.term.out_of(self.lesson)) or most
        result = Result(
            printable(student), self.lesson, "not graded", None, scaled, max_points=most
        )
        if problem := unusable_id(student):
            return replace(result, reason=f"the id {problem}: rename the student's folder"), []
        notebooks: list[ScoredNotebook] = []
        try:
            submission = self._submission(student)
            result = replace(result, timing=self._timing(student, submission))
            if doubt := uncollected_work(self.course, self.lesson, student):
                raise NotGraded(doubt)
            notebooks = self._notebooks(student, submission)
            if submission is None:
                return self._absent(result), []
            aside = (work for each in submission.notebooks for work in set_aside(self.book, each))
            notes = tuple(note for notebook in notebooks for note in notebook.record.notes)
            result = replace(result, notes=notes, set_aside=tuple(map(str, aside)))
            return self._graded(result, notebooks), notebooks
        except NotGraded as reason:
            return replace(result, reason=printable(str(reason))), notebooks

    def _submission(self, student: str) -> SubmittedAssignment | None:
        """The gradebook's entry, unless it is an empty one, as is made to hold an extension."""
        try:
            submission = self.book.find_submission(self.lesson, student)
        except MissingEntry:
            return None
        grades = (grade for notebook in submission.notebooks for grade in notebook.grades)
        scored = any(g.auto_score is not None or g.manual_score is not None for g in grades)
        run = self.course.folder("autograded", self.lesson, student).exists()
        return submission if scored or run or submission.timestamp else None

    def _timing(self, student: str, submission: SubmittedAssignment | None) -> Timing:
        course, lesson = self.course, self.lesson
        due = deadline(course, self.book, lesson, student)
        extended = due != self._due
        if (mark := late_mark(course, lesson, student)) is not None:
            return Timing(due, extended, marked_late=mark)
        if course.folder("submitted", lesson, student).is_dir():
            came = timestamp(course, lesson, student)
        else:
            came = submission.timestamp if submission else None
        return Timing(due, extended, in_utc(came) if came else None)

    def _notebooks(
        self, student: str, submission: SubmittedAssignment | None
    ) -> list[ScoredNotebook]:
        """Raises `NotGraded` if there is work that has not been graded as it now stands."""
        course, lesson = self.course, self.lesson
        # Submissions may be archived once they are graded.
        submitted = has_submitted(course, lesson, student)
        files = digest(handed_in(course, lesson, student)) if submitted else None
        failure = read_failure(course, lesson, student, files)
        if not submitted and (note := ungraded_file(course, lesson, student)).exists():
            raise NotGraded(
                "it left submitted/ before it was graded: put it back and grade it, "
                f"or delete {note.relative_to(course.root)} to do without it"
            )
        if submission is None:
            if submitted or failure:
                raise NotGraded(failure or "grading has not run")
            return []
        try:
            stored = sorted(submission.notebooks, key=lambda notebook: notebook.name)
            return [scored_notebook(course, notebook, files) for notebook in stored]
        except NotGraded as doubt:
            raise NotGraded(failure or str(doubt)) from None

    def _absent(self, result: Result) -> Result:
        due = result.timing.deadline
        overdue = due < now() if due else self._anyone_submitted
        if overdue:
            return replace(result, status="missing", score=0.0)
        return replace(result, status="not due")

    def _graded(self, result: Result, notebooks: list[ScoredNotebook]) -> Result:
        cells = [cell for notebook in notebooks for cell in notebook.cells]
        if waiting := sorted(cell.name for cell in cells if cell.earned is None):
            raise NotGraded(f"these cells need a manual grade: {', '.join(waiting)}")
        scores = [sum(cell.score for cell in notebook.cells) for notebook in notebooks]
        penalty = self._rules.penalty(result.student, result.timing, scores, result.max_points)
        return replace(
            result,
            status="graded",
            score=round((sum(scores) - penalty) * result.scale, 9),
            exercises=tuple(each for notebook in notebooks for each in exercises(notebook)),
            points=sum(scores),
            penalty=penalty,
        )

    @cached_property
    def _due(self) -> datetime | None:
        return deadline(self.course, self.book, self.lesson)

    @cached_property
    def _rules(self) -> LateRules:
        return LateRules.of(self.course)

    @cached_property
    def _anyone_submitted(self) -> bool:
        """This stands for the due date of a lesson that has none."""
        if submitters(self.course, self.lesson):
            return True
        return any(self._submission(student.id) for student in self.book.students)

    @cached_property
    def _max_points(self) -> float:
        try:
            notebooks = self.book.find_assignment(self.lesson).notebooks
        except MissingEntry:
            notebooks = []
        masters = self.course.folder("source", self.lesson).glob("*.ipynb")
        names = [each.name for each in notebooks] or [master.stem for master in masters]
        now = {name: points_in_force(self.course, self.lesson, name) for name in names}
        points = [
            now[each.name].get(cell.name, cell.max_score)
            for each in notebooks
            for cell in each.grade_cells + each.task_cells
        ]
        return round(sum(points if notebooks else (sum(n.values()) for n in now.values())), 9)


def exercises(notebook: ScoredNotebook) -> list[ExerciseResult]:
    found: dict[str, ExerciseResult] = {}
    for cell in notebook.cells:
        name = exercise_of(cell.name)
        total = found.get(name, ExerciseResult(name, 0, 0))
        if cell.verdict and not cell.passed and total.kind == "passed":
            total = replace(total, diagnosis=cell.verdict.headline, kind=cell.verdict.kind)
        score, most = total.score + cell.score, total.max_score + cell.max_score
        found[name] = replace(total, score=score, max_score=most)
    return list(found.values())
