"""A check's outcome as a student sees it: a card with the verdict, and with what to do next."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ddpgrade.checking.hints import hints_html
from ddpgrade.checking.masters import WorkedSolution, worked_solution
from ddpgrade.checking.verdict import CheckFailed
from ddplab import Run
from ddplab.analysis.diagnosis import Evidence, name_call
from ddplab.analysis.words import text_table
from ddplab.course.folders import students_folder
from ddplab.course.progress_views import next_link
from ddplab.display import Tone, show
from ddplab.display.markup import card, code_block, folded, prose
from ddplab.display.timeline import timeline_html
from ddplab.display.views import evidence_html, note_html, paragraphs

_HANGS = ("deadlock", "mismatch", "timeout")
_MOST_LINES = 4


@contextmanager
def failing_with_card(hints: Sequence[str] = (), opened: int = 0) -> Iterator[None]:
    """Give a `CheckFailed` its card, in which the first `opened` hints are open."""
    try:
        yield
    except CheckFailed as failure:
        failure.card = partial(failure_html, failure, hints, opened)
        raise


def failure_html(failure: CheckFailed, hints: Sequence[str], opened: int) -> str:
    """The cause, the evidence with the student's lines, the timeline of a hang, and help."""
    parts = [f"<b>{prose(f'{failure.exercise}: {failure.headline}')}</b>", _evidence(failure)]
    if run := failure.run:
        if run.diagnosis and run.diagnosis.kind in _HANGS and any(run.trace):
            parts.append(timeline_html(run))
        elif not failure.diagnosis and (lines := _communicating_lines(run)):
            parts += [paragraphs("Your calls in the check's last launch:"), evidence_html(lines)]
    if hints and failure.kind != "unusable":
        solution = worked_solution(failure.exercise)
        parts += [hints_html(hints, opened), solution_html(solution, False) if solution else ""]
    return card("hint" if failure.kind == "unwritten" else "fail", "".join(parts))


def show_pass(task: str, summary: str, tone: Tone = "pass", below: str = "") -> None:
    """Say that a task is done, above the HTML `below` and a link to the next one."""
    folder = students_folder()
    if onward := folder and next_link(folder, task):
        below += f'<div style="margin-top:4px">{onward}</div>'
    text = f"{task}: {summary}"
    show(text, note_html(text, tone, below))


def solution_html(solution: WorkedSolution, is_open: bool) -> str:
    body = paragraphs(solution.explanation) + code_block(solution.code)
    return folded("Worked solution", body, is_open)


def _evidence(failure: CheckFailed) -> str:
    """The evidence, in which a diagnosis's table of ranks is laid out as one."""
    text = "\n".join(failure.evidence)
    rows = failure.diagnosis.evidence if failure.diagnosis else ()
    as_text = text_table([row.cells() for row in rows], indent="  ")
    if not rows or as_text not in text:
        return paragraphs(text)
    above, _, below = text.partition(as_text)
    return paragraphs(above) + evidence_html(rows) + paragraphs(below)


def _communicating_lines(run: Run) -> list[Evidence]:
    """The first few of the student's lines that made a call, each with the ranks that got there."""
    calls = [call for own in run.trace for call in own if call.site and call.site.in_cell]
    rows = []
    for site in list(dict.fromkeys(call.site for call in calls))[:_MOST_LINES]:
        there = [call for call in calls if call.site == site]
        names = {name_call(call) for call in there}
        doing = min(names) if len(names) == 1 else ", ".join(dict.fromkeys(c.op for c in there))
        rows.append(Evidence(tuple({call.rank for call in there}), doing, site))
    return rows
