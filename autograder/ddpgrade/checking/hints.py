"""An exercise's hints, as buttons that need neither a kernel nor a script."""

from collections.abc import Sequence

from ddplab.display.markup import folded, prose


def hints_html(hints: Sequence[str], opened: int = 0) -> str:
    """Each hint opens from a button inside the one before it. The first `opened` are open."""
    html = ""
    for number, text in reversed(list(enumerate(hints, 1))):
        body = f'<div style="margin:4px 0">{prose(" ".join(text.split()))}</div>{html}'
        html = folded(f"Hint {number} of {len(hints)}", body, number <= opened)
    return html
