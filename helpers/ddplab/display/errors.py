"""Our errors in a notebook: a card for a person, the same as text for a batch runner, no frames."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ddplab.display.frontend import show, watched_shell
from ddplab.display.views import note_html

# The error's own line only repeats the card's headline. An untrusted notebook shows it anyway.
_HIDE_ERROR_LINE = (
    "<style>.jp-OutputArea-child:has(.ddplab-error) + .jp-OutputArea-child"
    ':has([data-mime-type="application/vnd.jupyter.stderr"]) { display: none }</style>'
)

_last_shown: list[tuple[str, str]] = []


def show_error(text: str, html: Callable[[], str] | None = None) -> list[str]:
    """Show an error that nobody caught, and return the lines for its `_render_traceback_`.

    A traceback can only be text. So a person gets a card above it, and the traceback is one line.
    """
    lines = text.splitlines()
    if not (shell := watched_shell()):
        return lines
    # IPython asks for the traceback a second time, for its history.
    occasion = (shell.kernel.get_parent()["header"]["msg_id"], text)
    if occasion not in _last_shown:
        _last_shown[:] = [occasion]
        card = html() if html else note_html(text, "fail")
        show(text, f'<div class="ddplab-error">{card}{_HIDE_ERROR_LINE}</div>')
    return lines[:1]


def without_frames(
    interrupt: KeyboardInterrupt, text: str, html: Callable[[], str] | None = None
) -> KeyboardInterrupt:
    """Have a notebook show `text` for this interrupt. A subclass would change the exit code."""
    vars(interrupt).setdefault("_render_traceback_", lambda: show_error(text, html))
    return interrupt


@contextmanager
def brief_interrupts() -> Iterator[None]:
    """Show an interrupt of our own code as one line, unless it has an explanation already."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        without_frames(interrupt, "KeyboardInterrupt: stopped before it had finished.")
        raise
