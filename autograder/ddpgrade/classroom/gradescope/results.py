"""Gradescope's results.json, for a graded submission and for one that has no score.

Students see it as soon as they submit. So all that depends on a hidden test is in an entry that
is shown after grades are published, which also makes Gradescope hold back the total.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

VERSION = 1  # of `extra_data`

Results = dict[str, Any]


class Cause(StrEnum):
    """Why a submission has no score."""

    FILES = "files"
    TIME = "time"
    MEMORY = "memory"
    UNDECIDED = "undecided"  # the notebook or the machine may be at fault
    AUTOGRADER = "autograder"


# The name of the failed entry, and what the student should do.
_WORDS = {
    Cause.FILES: (
        "there is no notebook that can be graded",
        "Save the lesson's notebook in JupyterLab, and upload that .ipynb file.",
    ),
    Cause.TIME: (
        "the autograder ran out of time",
        "Restart your kernel and run all cells, to see whether one of them never ends. "
        "If all of them end, tell your instructor.",
    ),
    Cause.MEMORY: (
        "the autograder ran out of memory",
        "If a cell of yours takes gigabytes, change it and submit again. "
        "If none does, tell your instructor.",
    ),
    Cause.UNDECIDED: (
        "grading could not be finished",
        "The cause may be the machine, or cells that keep ending the kernel. Restart your kernel "
        "and run all cells. If that works, submit again, and tell your instructor if this returns.",
    ),
    Cause.AUTOGRADER: (
        "the autograder failed",
        "Submit again. If this message comes back, tell your instructor.",
    ),
}


@dataclass(frozen=True)
class TestResult:
    """One test's points, before scaling, and its verdict in words."""

    name: str
    score: float
    max_score: float
    passed: bool
    verdict: str
    hidden: bool


def graded(
    tests: Sequence[TestResult], notes: Iterable[str], by_hand: Sequence[str], scale: float
) -> Results:
    """`by_hand` names the cells that are left to the instructor. `scale` is a point's worth."""
    hidden = [test.name for test in tests if test.hidden]
    visible = [test for test in tests if not test.hidden]
    earned, most = sum(test.score for test in visible), sum(test.max_score for test in visible)
    lines = [f"The visible tests earned {earned:g} of {most:g} points."]
    if hidden:
        lines.append("The other tests, and your total, are shown when grades are published.")
    if scale != 1:
        lines.append(f"In your total, each point counts as {scale:.4g}.")
    if by_hand:
        lines.append(f"Your instructor grades these by hand: {', '.join(by_hand)}.")

    entries = [
        _entry(test.name, test.verdict, "after_published" if test.hidden else "visible")
        | {"score": test.score, "max_score": test.max_score}
        | {"status": "passed" if test.passed else "failed"}
        for test in tests
    ]
    notes = list(notes)
    if public := [note for note in notes if not _names_a_test(note, hidden)]:
        lines += ["", "Notes on your file:", *(f"- {note}" for note in public)]
    if held_back := [note for note in notes if note not in public]:
        entries.append(_entry("Notes on hidden tests", "\n".join(held_back), "after_published"))

    score = round(sum(test.score for test in tests) * scale, 9)
    return _results(score, lines, entries, {"status": "graded"})


def not_graded(cause: Cause, reason: str = "", *, for_instructor: str = "") -> Results:
    """Gradescope needs a number, so the score is 0. Everything else says that it is no grade."""
    title, advice = _WORDS[cause]
    lines = [f"NOT GRADED: {title}. This is not a score for your work."]
    lines += [f"The reason: {reason.rstrip('.')}."] * bool(reason) + [advice]
    entries = [
        _entry(f"Not graded: {title}", advice, "visible") | {"status": "failed"},
        # With a hidden entry, Gradescope doesn't show the student the 0.
        _entry("For the instructor", for_instructor or reason or title, "hidden"),
    ]
    return _results(0, lines, entries, {"status": "not graded", "cause": cause.value})


def encode(results: Results) -> bytes:
    return json.dumps(results, indent=1, allow_nan=False).encode()


def _results(
    score: float, lines: Iterable[str], entries: list[Results], status: dict[str, Any]
) -> Results:
    return {
        "score": score,
        "output": _plain("\n".join(lines)),
        # The first would be HTML if it were left out, and students choose some of the text.
        "output_format": "text",
        "test_output_format": "text",
        "test_name_format": "text",
        "stdout_visibility": "hidden",
        "tests": entries,
        "extra_data": {"version": VERSION, **status},
    }


def _entry(name: str, output: str, visibility: str) -> Results:
    return {"name": _plain(name), "output": _plain(output), "visibility": visibility}


def _names_a_test(note: str, tests: Collection[str]) -> bool:
    return any(name in note for name in tests)


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)
