"""Plain text: the ranks' labelled output, and errors, which a notebook can only show as text."""

import re
from collections.abc import Sequence

from ddplab.display.frontend import watched_shell

_WIDTH = 96  # what an output holds on a laptop, beside the file browser
_BOLD, _PLAIN = "\x1b[1m", "\x1b[0m"


def labelled(output: Sequence[Sequence[str]]) -> list[str]:
    """Every rank's lines behind its label, rank 0 first."""
    width = len(str(len(output) - 1))
    return [
        f"[rank {rank:>{width}}] {line}".rstrip()
        for rank, lines in enumerate(output)
        for line in lines
    ]


def error_lines(text: str) -> list[str]:
    """An error's lines for `_render_traceback_`: for a person, folded and with a bold cause."""
    lines = text.splitlines()
    if not lines or not watched_shell():
        return lines
    cause = [f"{_BOLD}{part}{_PLAIN}" for part in _folded(lines[0])]
    return cause + [part for line in lines[1:] for part in _folded(line)]


def _folded(line: str) -> list[str]:
    """Break a row of a table between its columns, and a sentence between its words."""
    content = line.lstrip(" ")
    indent = line.removesuffix(content)
    pieces = re.split(r"(?<=  )(?=\S)" if "  " in content else r"(?<= )(?=\S)", content)
    parts = [indent + pieces[0]]
    for piece in pieces[1:]:
        if len(parts[-1] + piece.rstrip()) > _WIDTH:
            parts.append(indent + "  " * bool(indent))
        parts[-1] += piece
    return [part.rstrip() for part in parts]
