"""What `ddpgrade grade` shows: a line for each student and, on a terminal, a bar below them."""

from collections.abc import Iterable
from datetime import tzinfo

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ddpgrade.classroom.autograde.grade import Graded
from ddpgrade.classroom.autograde.submission import printable
from ddpgrade.classroom.course import Course
from ddpgrade.classroom.gradebook.lateness import in_words
from ddpgrade.classroom.gradebook.read_grades import Result
from ddpgrade.classroom.term.due import due_line
from ddpgrade.classroom.term.times import shown


def follow(outcomes: Iterable[Graded], total: int, course: Course, lesson: str) -> bool:
    """Show the outcomes as they come. Returns whether every student has a score."""
    with course.gradebook() as book:
        print(due_line(course, book, lesson), flush=True)
    console, zone, feedback = Console(), course.term.zone, course.folder("feedback")
    columns = ("Grading", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    unchanged, waiting = 0, []
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        for count, outcome in enumerate(outcomes, 1):
            result = outcome.result
            if result.score is None:
                waiting.append(result.student)
            unchanged += outcome.unchanged
            line = (
                f"[{count}/{total}] {result.student}: {_standing(result, zone)}"
                + " (unchanged)" * outcome.unchanged
            )
            notes = () if outcome.unchanged else result.notes
            aside = map(printable, result.set_aside)
            console.out("\n    ".join([line, *notes, *aside]), highlight=False)
            bar.advance(task)
    same = f" ({unchanged} unchanged)" if unchanged else ""
    print(f"Graded {total - len(waiting)} of {total}{same}. Feedback is in {feedback}")
    if waiting:
        print(f"Not graded: {', '.join(sorted(waiting))}")
    return not waiting


def _standing(result: Result, zone: tzinfo | None) -> str:
    """The score, and what lateness and scaling did to it."""
    if result.score is None:
        return f"{result.status}: {result.reason}"
    timing, parts = result.timing, [f"{round(result.score, 4):g}/{result.max_score:g}"]
    if timing.late:
        parts.append(f"{in_words(timing.late_by)} late" if timing.late_by else "marked late")
    if result.penalty or result.scale != 1:
        earned = f"from {result.points:g} of {result.max_points:g} points"
        parts.append(f"{earned} less {result.penalty:g}" if result.penalty else earned)
    if timing.extended and timing.deadline:
        parts.append(f"extended to {shown(timing.deadline, zone)}")
    return ", ".join(parts)
