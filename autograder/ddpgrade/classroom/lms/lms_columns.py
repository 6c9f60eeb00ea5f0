"""A lesson's column for Canvas or Moodle: scaled to its maximum there, with its typed grades."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import tzinfo

from ddpgrade.classroom.gradebook.read_grades import Result
from ddpgrade.classroom.lms.lms_grades import EXCUSED, Exported, LmsGrades, is_among
from ddpgrade.classroom.term.times import shown


@dataclass
class Column:
    """What an export writes for one lesson."""

    lesson: str
    title: str
    maximum: float
    scores: dict[str, float] = field(default_factory=dict)  # Ours, by student.
    kept: dict[str, str] = field(default_factory=dict)  # Typed in the LMS, by student.
    notes: list[str] = field(default_factory=list)


def lms_column(
    results: Sequence[Result],
    known: LmsGrades,
    exported: Exported,
    *,
    overwrite: bool = False,
    zone: tzinfo | None = None,
) -> Column:
    """The column for one lesson's results. `overwrite` replaces typed grades, but for `EX`."""
    lesson, ours = results[0].lesson, results[0].max_score
    column = Column(lesson, known.title or lesson, known.maximum or ours)
    if known.maximum is None:
        column.notes.append(
            f"{lesson} is out of {points(ours)}. Its maximum in the LMS is unknown, and must be "
            "the same."
        )
    elif known.maximum != ours:
        column.notes.append(
            f"{lesson} was scaled from {points(ours)} to the LMS's {points(known.maximum)} points."
        )
    if known.read_at:
        column.notes.append(
            f"{lesson}'s grades in the LMS were read at {shown(known.read_at, zone)}. "
            "An import replaces any that were typed since."
        )
    else:
        column.notes.append(
            f"An import replaces any grade typed in the LMS for {lesson}. To keep those, first "
            "give the LMS's gradebook export to `ddpgrade roster`."
        )

    for result in results:
        student, score = result.student, result.score
        if score is not None:
            share = score / result.max_score if result.max_score else 0
            score = round(share * known.maximum if known.maximum else score, 4)
        grade = known.grades.get(student)
        ours_ever = {*exported.scores.get(student, ()), *([] if score is None else [score])}
        typed = grade and not is_among(grade, ours_ever)
        if grade and typed and (not overwrite or score is None or grade.upper() == EXCUSED):
            column.kept[student] = grade
            other = "" if score is None else f", in place of {points(score)}"
            column.notes.append(f"  {student}, {lesson}: kept {grade!r} from the LMS{other}")
        elif score is not None:
            column.scores[student] = score
    return column


def points(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}".rstrip("0").removesuffix(".")
