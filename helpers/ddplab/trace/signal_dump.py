"""What faulthandler appends to a rank's file when a signal ends the process."""

import codecs
import re
import signal
from typing import NamedTuple

_FATAL = {
    b"Aborted": "SIGABRT",
    b"Segmentation fault": "SIGSEGV",
    b"Bus error": "SIGBUS",
    b"Illegal instruction": "SIGILL",
    b"Floating": "SIGFPE",
}
_FATAL_ERROR, _STACK = b"\nFatal Python error: ", b"\nStack (most recent call first):\n"
_FRAME = re.compile(rb'^  File "(.*)", line (\d{1,9}) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


class SignalDump(NamedTuple):
    """The signal, and the files and lines of the thread that got it, innermost first."""

    signal: int
    frames: tuple[tuple[str, int], ...]


def dump_in(data: bytes) -> SignalDump | None:
    """A stack with no fatal error before it was written for SIGTERM."""
    found = (data.find(mark) for mark in (_FATAL_ERROR, _STACK))
    if (start := next((offset for offset in found if offset >= 0), None)) is None:
        return None
    text, name = data[start : start + (1 << 17)], "SIGTERM"
    if text.startswith(_FATAL_ERROR):
        name = next((n for said, n in _FATAL.items() if said in text[:60]), "SIGABRT")
    frames = tuple(
        (_ESCAPE.sub(_unescaped, file.decode(errors="replace")), int(line))
        for file, line in _FRAME.findall(text)
    )
    return SignalDump(int(getattr(signal, name, signal.SIGABRT)), frames)


def _unescaped(match: re.Match[str]) -> str:
    return codecs.decode(match[0], "unicode_escape")
