"""Per-rank output, diagnoses and notes."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ddplab.display.frontend import show
from ddplab.display.markup import MONO, Tone, card, escape, lanes, prose, table, unbroken
from ddplab.display.text import labelled

if TYPE_CHECKING:
    from ddplab.analysis.diagnosis import Problem


def show_output(lines_by_rank: Sequence[Sequence[str]]) -> None:
    """What each rank printed, in rank order. Shows nothing if none printed."""
    if any(lines_by_rank):
        texts = ["\n".join(lines) for lines in lines_by_rank]
        show("\n".join(labelled(lines_by_rank)), lanes(texts))


def show_results(results: Sequence[Any]) -> None:
    texts = [repr(result) for result in results]
    plain = "\n".join(f"rank {rank} returned {text}" for rank, text in enumerate(texts))
    show(plain, lanes(texts, "rank {} returned"))


def show_diagnosis(diagnosis: "Problem", tone: Tone = "fail") -> None:
    show(str(diagnosis), problem_html(diagnosis, tone))


def problem_html(diagnosis: "Problem", tone: Tone = "fail") -> str:
    rows = [evidence.cells() for evidence in diagnosis.evidence]
    used = [any(column) for column in zip(*rows, strict=True)]
    cells = [
        # Only the last column, which holds the code, gives way when space is short.
        [*map(unbroken, first), escape(last)]
        for *first, last in (itertools.compress(row, used) for row in rows)
    ]
    evidence = table(cells, MONO) if rows else ""
    return card(tone, _headed(diagnosis.cause) + evidence + _paragraphs(diagnosis.advice))


def show_note(text: str, tone: Tone = "info") -> None:
    """A verdict or a hint. See `note_html` for how the text is laid out."""
    show(text, note_html(text, tone))


def note_html(text: str, tone: Tone = "info") -> str:
    """A note as a card. Its first line is the headline, and indented lines keep their columns."""
    if "\n" in text:
        return card(tone, _headed(text))
    subject, colon, rest = text.partition(": ")
    return card(tone, f"<b>{prose(subject)}:</b> {prose(rest)}" if colon else prose(text))


def _headed(text: str) -> str:
    headline, _, rest = text.partition("\n")
    return f"<b>{prose(headline)}</b>{_paragraphs(rest)}"


def _paragraphs(text: str) -> str:
    parts = []
    for indented, lines in itertools.groupby(text.splitlines(), lambda line: line[:1] == " "):
        if indented:
            block = escape(textwrap.dedent("\n".join(lines)))
            parts.append(f'<div style="margin:4px 0;{MONO}">{block}</div>')
        else:
            parts += [f"<div>{prose(line)}</div>" for line in lines if line]
    return "".join(parts)
