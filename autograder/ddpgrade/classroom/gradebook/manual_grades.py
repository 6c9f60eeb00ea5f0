"""A manual grade or comment belongs to the answer that it was given for.

When a resubmission changes that answer, they are set aside in a table of ours in the gradebook.
They come back if the answer does.
"""

import hashlib
import json
from typing import Any

from nbgrader.api import Comment, Grade, Gradebook, SubmittedNotebook
from pydantic import BaseModel, Field
from sqlalchemy import Column, Integer, MetaData, String, Table, Text, inspect

from ddpgrade.classroom.autograde.recover import PART_OF
from ddpgrade.classroom.autograde.reference import exercise_of
from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.grading_record import read_json, record_in

_VERSION = 1
_TABLE = Table(
    "ddpgrade_manual_grades",
    MetaData(),
    Column("notebook_id", String(32), primary_key=True),  # of nbgrader's submitted_notebook
    Column("version", Integer, nullable=False),
    Column("ledger", Text, nullable=False),
)


class Answer(BaseModel):
    """What tells one answer to an exercise from another."""

    submission: str  # a digest of the student's files
    text: str  # a digest of the answer's cells
    passed: dict[str, bool]  # by test, since the same text may call a helper that has changed

    def same_as(self, other: "Answer | None") -> bool:
        if other is None:
            return False
        alike = all(
            other.passed.get(test, passed) == passed for test, passed in self.passed.items()
        )
        return self.submission == other.submission or (self.text == other.text and alike)


class ManualWork(BaseModel):
    """The instructor's grades and comments on one answer, each by its cell's grade id."""

    exercise: str
    answer: Answer | None
    scores: dict[str, float]
    extra_credit: dict[str, float]
    comments: dict[str, str]

    def __bool__(self) -> bool:
        return bool(self.scores or self.extra_credit or self.comments)

    def __str__(self) -> str:
        parts = [
            *(f"{score:g} for {name}" for name, score in self.scores.items()),
            *(f"{extra:g} extra for {name}" for name, extra in self.extra_credit.items()),
            *(f'the comment "{comment}"' for comment in self.comments.values()),
        ]
        return f"given for an earlier answer to {self.exercise}, and set aside: {', '.join(parts)}"


class _Ledger(BaseModel):
    """One submitted notebook's answers as they were last graded, and what was set aside."""

    answers: dict[str, Answer] = Field(default_factory=dict)  # by exercise
    set_aside: list[ManualWork] = Field(default_factory=list)  # the oldest first


def follow_answers(book: Gradebook, stored: SubmittedNotebook, notebook: Any) -> set[str]:
    """Make the manual grades those of the answers in a newly graded notebook. Commits nothing.

    Returns the exercises whose grades were set aside with none to take their place. Call it before
    the automatic scores change.
    """
    before = _load(book, stored)
    ledger = _Ledger(answers=_answers(notebook), set_aside=before.set_aside if before else [])
    emptied = set()
    for exercise in sorted({exercise_of(row.name) for row in [*stored.grades, *stored.comments]}):
        old, new = before.answers.get(exercise) if before else None, ledger.answers.get(exercise)
        if new and (new.same_as(old) if before else _scores_alike(stored, exercise, notebook)):
            continue
        if work := _manual_work(stored, exercise, old):
            ledger.set_aside.append(work)
            _enter(stored, exercise, None)
            emptied.add(exercise)
        for work in reversed(ledger.set_aside):
            if new and work.exercise == exercise and new.same_as(work.answer):
                ledger.set_aside.remove(work)
                _enter(stored, exercise, work)
                emptied.discard(exercise)
                break
    if ledger != before:
        _save(book, stored, ledger)
    return emptied


def set_aside(book: Gradebook, stored: SubmittedNotebook) -> list[ManualWork]:
    """What was set aside, for the exercises that have not been graded by hand since."""
    ledger = _load(book, stored) or _Ledger()
    return [work for work in ledger.set_aside if not _manual_work(stored, work.exercise, None)]


def adopt_earlier_grades(course: Course, book: Gradebook) -> None:
    """Note the answers behind manual grades that an earlier release of ddpgrade left."""
    graded = (Grade.manual_score.is_not(None)) | (Grade.extra_credit.is_not(None))
    by_hand = SubmittedNotebook.grades.any(graded)
    commented = SubmittedNotebook.comments.any(Comment.manual_comment.is_not(None))
    for stored in book.db.query(SubmittedNotebook).filter(by_hand | commented).all():
        if _load(book, stored) is None:
            folder = course.folder("autograded", stored.assignment.name, stored.student.id)
            if answers := _answers(read_json(folder / f"{stored.name}.ipynb")):
                _save(book, stored, _Ledger(answers=answers))
    book.db.commit()


def _answers(notebook: Any) -> dict[str, Answer]:
    """Each exercise's answer. For one with no answer cell of its name, that is all of them."""
    if (record := record_in(notebook)) is None:
        return {}
    texts: dict[str, list[str]] = {}
    for cell in notebook["cells"]:
        settings = cell["metadata"].get("nbgrader", {})
        if name := settings.get("grade_id") or cell["metadata"].get(PART_OF):
            lines = texts.setdefault(exercise_of(name), [])
            if settings.get("solution") or PART_OF in cell["metadata"]:
                lines += filter(None, map(str.rstrip, "".join(cell["source"]).splitlines()))
    return {
        exercise: Answer(
            submission=record.submission,
            text=hashlib.sha256(json.dumps(lines or texts).encode()).hexdigest(),
            passed={
                test: verdict.kind == "passed"
                for test, verdict in record.verdicts.items()
                if exercise_of(test) == exercise
            },
        )
        for exercise, lines in texts.items()
    }


def _scores_alike(stored: SubmittedNotebook, exercise: str, notebook: Any) -> bool:
    """All that there is to go by when the earlier answer is gone: it scored as this one does."""
    record = record_in(notebook)
    verdicts = record.verdicts if record else {}
    tests = [grade for grade in _rows(stored.grades, exercise) if grade.name in verdicts]
    return all(grade.auto_score == verdicts[grade.name].score for grade in tests)


def _rows(rows: list[Any], exercise: str) -> list[Any]:
    return sorted((row for row in rows if exercise_of(row.name) == exercise), key=lambda r: r.name)


def _manual_work(stored: SubmittedNotebook, exercise: str, answer: Answer | None) -> ManualWork:
    grades, comments = _rows(stored.grades, exercise), _rows(stored.comments, exercise)
    return ManualWork(
        exercise=exercise,
        answer=answer,
        scores={g.name: g.manual_score for g in grades if g.manual_score is not None},
        extra_credit={g.name: g.extra_credit for g in grades if g.extra_credit},
        comments={c.name: c.manual_comment for c in comments if c.manual_comment},
    )


def _enter(stored: SubmittedNotebook, exercise: str, work: ManualWork | None) -> None:
    for grade in _rows(stored.grades, exercise):
        grade.manual_score = work.scores.get(grade.name) if work else None
        grade.extra_credit = work.extra_credit.get(grade.name) if work else None
    for comment in _rows(stored.comments, exercise):
        comment.manual_comment = work.comments.get(comment.name) if work else None


def _load(book: Gradebook, stored: SubmittedNotebook) -> _Ledger | None:
    if not inspect(book.db.connection()).has_table(_TABLE.name):
        return None
    row = book.db.execute(_TABLE.select().where(_TABLE.c.notebook_id == stored.id)).first()
    if row and row.version != _VERSION:
        raise CourseError(
            "A newer ddpgrade stored the gradebook's manual grades. Upgrade this one."
        )
    return _Ledger.model_validate_json(row.ledger) if row else None


def _save(book: Gradebook, stored: SubmittedNotebook, ledger: _Ledger) -> None:
    _TABLE.create(book.db.connection(), checkfirst=True)
    book.db.execute(_TABLE.delete().where(_TABLE.c.notebook_id == stored.id))
    row = {"notebook_id": stored.id, "version": _VERSION, "ledger": ledger.model_dump_json()}
    book.db.execute(_TABLE.insert().values(row))
