"""Per-rank output, diagnoses and notes."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ddplab.display.frontend import show
from ddplab.display.markup import MONO, Tone, card, escape, lanes, prose, table, unbroken
from ddplab.display.text import labelled

if TYPE_CHECKING:
    from ddplab.analysis.diagnosis import Evidence, Problem

_PIECE = "display:inline-block;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere"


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
    evidence = evidence_html(diagnosis.evidence)
    return card(tone, _headed(diagnosis.cause) + evidence + paragraphs(diagnosis.advice))


def evidence_html(evidence: Sequence["Evidence"]) -> str:
    """A row for each piece of evidence. Where it is too wide, its line of code moves down."""
    width = max((len(row.doing) for row in evidence if row.site), default=0)
    rows = []
    for row in evidence:
        parts = [escape(row.doing.ljust(width) + "  ")]
        if site := row.site:
            place = f'<span style="opacity:0.75">{escape(str(site))}</span>'
            parts.append(f"{place}  <b>{escape(site.text)}</b>  ")
        if row.note:
            parts.append(escape(f"({row.note})"))
        pieces = "".join(f'<div style="{_PIECE}">{part}</div>' for part in parts)
        rows.append([unbroken(row.cells()[0]), pieces])
    return table(rows, MONO) if rows else ""


def show_note(text: str, tone: Tone = "info") -> None:
    """A verdict or a hint. See `note_html` for how the text is laid out."""
    show(text, note_html(text, tone))


def note_html(text: str, tone: Tone = "info", below: str = "") -> str:
    """A note as a card. Its first line is the headline, and indented lines keep their columns."""
    if "\n" in text:
        return card(tone, _headed(text) + below)
    subject, colon, rest = text.partition(": ")
    line = f"<b>{prose(subject)}:</b> {prose(rest)}" if colon else prose(text)
    return card(tone, line + below)


def _headed(text: str) -> str:
    headline, _, rest = text.partition("\n")
    return f"<b>{prose(headline)}</b>{paragraphs(rest)}"


def paragraphs(text: str) -> str:
    """A paragraph for each line, while indented lines and ranks' output keep their columns."""
    parts = []
    groups = itertools.groupby(text.splitlines(), lambda line: line.startswith((" ", "[rank ")))
    for in_columns, lines in groups:
        if in_columns:
            block = escape(textwrap.dedent("\n".join(lines)))
            parts.append(f'<div style="margin:4px 0;{MONO}">{block}</div>')
        else:
            parts += [f'<div style="margin-top:2px">{prose(line)}</div>' for line in lines if line]
    return "".join(parts)
