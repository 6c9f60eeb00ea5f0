"""The few pieces of HTML that every view is made of. Text that goes in comes out escaped.

An untrusted notebook loses style sheets and CSS variables, so styles are inline. Text keeps the
page's own colour and tints are translucent, which suits a light theme and a dark one alike.
"""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

Tone = Literal["pass", "fail", "caution", "hint", "info"]

# Each tone has a mark as well as a colour: (red, green, blue), the mark, and its spoken name.
_TONES: dict[Tone, tuple[str, str, str]] = {
    "pass": ("46,160,67", "✓", "Passed"),
    "fail": ("229,72,77", "✗", "Failed"),
    "caution": ("214,150,20", "!", "Caution"),
    "hint": ("56,139,253", "?", "Hint"),
    "info": ("128,128,128", "\u2022", "Note"),
}
MONO = "font-family:monospace;font-size:13px;white-space:pre-wrap"
_BUTTON = (
    "display:inline-block;padding:1px 12px;cursor:pointer;border-radius:5px;"
    "border:1px solid rgba(56,139,253,0.7);background:rgba(56,139,253,0.1)"
)
NO_MATH = "tex2jax_ignore mathjax_ignore"  # or two dollar signs would make a formula
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f]")


def escape(text: str) -> str:
    return html.escape(_TERMINAL_CODES.sub("", text), quote=False)


def prose(text: str) -> str:
    """A sentence, with its `backticked` words set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def unbroken(text: str) -> str:
    """Text that is never wrapped."""
    return f'<span style="white-space:pre">{escape(text)}</span>'


def card(tone: Tone, body: str) -> str:
    """A box in the tone's colour, with its mark, around the HTML `body`."""
    if tone not in _TONES:
        raise ValueError(f"tone must be one of {', '.join(get_args(Tone))}, not {tone!r}.")
    colour, mark, name = _TONES[tone]
    return (
        f'<div class="ddplab-{tone} {NO_MATH}" style="display:flex;padding:6px 10px;'
        f'line-height:1.5;border-left:4px solid rgb({colour});background:rgba({colour},0.1)">'
        f'<b title="{name}" style="min-width:22px">{mark}</b>'
        f'<div style="flex:1;min-width:0;overflow:auto">{body}</div></div>'
    )


def folded(label: str, body: str, is_open: bool = False) -> str:
    """A button that shows and hides the HTML `body`."""
    return (
        f'<details style="margin:6px 0"{" open" * is_open}>'
        f'<summary style="{_BUTTON}">{escape(label)}</summary>{body}</details>'
    )


def code_block(code: str) -> str:
    """Python code, which JupyterLab colours to suit its theme."""
    from pygments import highlight
    from pygments.formatters.html import HtmlFormatter
    from pygments.lexers.python import PythonLexer

    style = "margin:6px 0;padding:6px 10px;white-space:pre;overflow:auto;background:none"
    return highlight(code, PythonLexer(), HtmlFormatter(prestyles=style))


def link(target: str, text: str) -> str:
    """A link to a file, by a relative URL that is already quoted."""
    return f'<a href="{html.escape(target)}">{escape(text.replace("`", ""))}</a>'


def table(rows: Iterable[Sequence[str]], style: str = "") -> str:
    """A left-aligned table of HTML cells, without Jupyter's stripes."""
    cell = '<td style="text-align:left;vertical-align:top;padding:1px 16px 1px 0">{}</td>'
    body = "".join(
        f'<tr style="background:none">{"".join(map(cell.format, row))}</tr>' for row in rows
    )
    return f'<table style="margin:4px 0;table-layout:auto;color:inherit;{style}">{body}</table>'


def lanes(texts: Sequence[str], label: str = "rank {}") -> str:
    """A band for each rank that has any text."""
    width = len(str(len(texts) - 1))
    shown = [(rank, text) for rank, text in enumerate(texts) if text]
    tints = ("", ";background:rgba(128,128,128,0.1)")
    bands = "".join(
        f'<div style="display:flex{tints[row % 2]}"><b style="white-space:pre">'
        f" {escape(label.format(f'{rank:>{width}}'))}  </b><div>{escape(text)}</div></div>"
        for row, (rank, text) in enumerate(shown)
    )
    return (
        f'<div class="ddplab-ranks {NO_MATH}" style="{MONO};line-height:1.5;'
        f'border-left:4px solid rgba(128,128,128,0.4)">{bands}</div>'
    )
