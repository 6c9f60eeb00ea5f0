"""What `ddpgrade grade` shows: a line for each student and, on a terminal, a bar below them."""

from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ddpgrade.classroom.autograde.grade import Graded


def follow(outcomes: Iterable[Graded], total: int, feedback: Path) -> bool:
    """Show the outcomes as they come. Returns whether every student has a score."""
    console = Console()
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
                standing = f"{result.status}: {result.reason}"
            else:
                standing = f"{result.score:g}/{result.max_score:g}"
            unchanged += outcome.unchanged
            line = (
                f"[{count}/{total}] {result.student}: {standing}"
                + " (unchanged)" * outcome.unchanged
            )
            notes = () if outcome.unchanged else result.notes
            console.out("\n    ".join([line, *notes]), highlight=False)
            bar.advance(task)
    same = f" ({unchanged} unchanged)" if unchanged else ""
    print(f"Graded {total - len(waiting)} of {total}{same}. Feedback is in {feedback}")
    if waiting:
        print(f"Not graded: {', '.join(sorted(waiting))}")
    return not waiting
