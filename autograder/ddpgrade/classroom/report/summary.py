"""A lesson's results, added up over the class. Only graded submissions count in a figure."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ddpgrade.classroom.gradebook.read_grades import ExerciseResult, Result

BINS = 10
# A number on its own, so that float32 and rank0 stay as they are.
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?\b")


@dataclass(frozen=True)
class CommonMistake:
    exercise: str
    text: str
    students: int


@dataclass(frozen=True)
class ExerciseSummary:
    """One exercise over the class: how many passed it whole, in part or not at all."""

    id: str
    max_score: float
    mean: float
    passed: int
    partly: int
    failed: int
    untouched: int  # Among those who fell short.
    diagnoses: tuple[CommonMistake, ...]  # The most common first.

    @property
    def pass_rate(self) -> float:
        return self.passed / (self.passed + self.partly + self.failed)


@dataclass(frozen=True)
class LessonSummary:
    """One lesson over the class. `scores` are those of the graded submissions."""

    lesson: str
    max_score: float
    scores: tuple[float, ...]
    missing: tuple[Result, ...]
    not_graded: tuple[Result, ...]
    not_due: tuple[Result, ...]
    set_aside: tuple[Result, ...]  # Those with manual grades for an earlier answer.
    late: int
    exercises: tuple[ExerciseSummary, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def median(self) -> float:
        return statistics.median(self.scores)

    @property
    def histogram(self) -> list[int]:
        """Students in each tenth of the points. Full marks and extra credit are in the last."""
        most = self.max_score or 1
        tenths = Counter(min(int(round(BINS * s / most, 9)), BINS - 1) for s in self.scores)
        return [tenths[tenth] for tenth in range(BINS)]


def summarize(results: Sequence[Result]) -> LessonSummary:
    """`results` are one lesson's."""
    graded = [result for result in results if result.status == "graded"]
    attempts: dict[str, list[ExerciseResult]] = {}
    for result in graded:
        for exercise in result.exercises:
            attempts.setdefault(exercise.id, []).append(exercise)
    return LessonSummary(
        results[0].lesson,
        results[0].max_score,
        tuple(result.score or 0 for result in graded),
        tuple(result for result in results if result.status == "missing"),
        tuple(result for result in results if result.status == "not graded"),
        tuple(result for result in results if result.status == "not due"),
        tuple(result for result in results if result.set_aside),
        sum(result.timing.late for result in graded),
        tuple(map(_exercise, attempts.values())),
    )


def _exercise(attempts: list[ExerciseResult]) -> ExerciseSummary:
    short = [a for a in attempts if a.score < a.max_score - 1e-9 or a.kind != "passed"]
    partly = sum(attempt.score > 0 for attempt in short)
    # One mistake gives each student other numbers.
    alike: dict[str, list[str]] = {}
    # An unwritten answer is no mistake, and would crowd out those that are.
    mistakes = (attempt for attempt in short if attempt.kind not in ("passed", "unwritten"))
    for text in sorted(attempt.diagnosis for attempt in mistakes):
        alike.setdefault(_NUMBER.sub("N", text), []).append(text)
    diagnoses = [
        CommonMistake(attempts[0].id, texts[0] if len(set(texts)) == 1 else shape, len(texts))
        for shape, texts in alike.items()
    ]
    return ExerciseSummary(
        attempts[0].id,
        attempts[0].max_score,
        statistics.fmean(attempt.score for attempt in attempts),
        passed=len(attempts) - len(short),
        partly=partly,
        failed=len(short) - partly,
        untouched=sum(attempt.kind == "unwritten" for attempt in short),
        diagnoses=tuple(sorted(diagnoses, key=lambda diagnosis: -diagnosis.students)),
    )
