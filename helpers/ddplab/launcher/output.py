"""The output of ranks: its first and last lines are kept, and long paths in it are shortened."""

import contextlib
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Mapping

from ddplab.analysis.words import counted
from ddplab.trace.sites import Source

_KEPT_BYTES = 32_000  # at each end
_KEPT_LINES = 100  # at each end
_LONGEST_LINE = 1000
_PACKAGES = sysconfig.get_path("platlib")
_NOISE = re.compile(
    # PyTorch asks DNS for the name of the loopback address, only to log it, and warns when offline.
    rb"\[W[^\]\n]*\] \[c10d\] The hostname of the client socket .*\n"
    # On Windows it warns that IPv6 doesn't reach that address, and then connects by IPv4.
    rb"|\[W[^\]\n]*\] \[c10d\] The client socket has failed .*\(system error: 100(49|51) .*\n"
    # In torch 2.10, gloo announces every new group.
    rb"|\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. Expected number .*\n"
)


class Output:
    """The beginning and the end of one rank's output."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped_lines = 0
        self._dropped_any = False
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> None:
        with self._lock:
            room = _KEPT_BYTES - len(self._head)
            self._head += chunk[:room]
            self._tail += chunk[room:]
            if (excess := len(self._tail) - _KEPT_BYTES) > 0:
                self._dropped_lines += self._tail.count(b"\n", 0, excess)
                self._dropped_any = True
                del self._tail[:excess]

    def lines(self) -> list[str]:
        with self._lock:
            head, tail = (_NOISE.sub(b"", end) for end in (self._head, self._tail))
            dropped = self._dropped_lines
            if not self._dropped_any:
                head, tail = head + tail, b""
        if not dropped:  # whatever is missing lies inside one line, which is cut anyway
            lines = _split(head + tail)
            first, last = lines[:_KEPT_LINES], lines[_KEPT_LINES:]
        else:  # the lines on either side of the gap are incomplete
            first = _split(head.rpartition(b"\n")[0] or head)
            last = _split(tail.partition(b"\n")[2] or tail)
            dropped += head.count(b"\n") - len(first) + len(_split(tail)) - len(last)
        dropped += len(first[_KEPT_LINES:]) + len(last[:-_KEPT_LINES])
        gap = [f"... {counted(dropped, 'more line')} ..."] if dropped else []
        return [*first[:_KEPT_LINES], *gap, *last[-_KEPT_LINES:]]


class StreamedOutput(Output):
    """An `Output` that also prints each line whole as it comes, after a label."""

    _writing = threading.Lock()

    def __init__(self, label: str = "") -> None:
        super().__init__()
        self._label = label.encode()
        self._unfinished = b""

    def add(self, chunk: bytes) -> None:
        super().add(chunk)
        lines = _NOISE.sub(b"", self._unfinished + chunk).splitlines(keepends=True)
        waits = chunk and lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < _KEPT_BYTES
        self._unfinished = lines.pop() if waits else b""
        ended = (line if line.endswith((b"\n", b"\r")) else line + b"\n" for line in lines)
        # A reader that has left, such as `head`, must not stop the draining.
        with self._writing, contextlib.suppress(BrokenPipeError):
            sys.stdout.buffer.write(b"".join(self._label + line for line in ended))
            sys.stdout.buffer.flush()


def _split(data: bytes) -> list[str]:
    text = data.decode(errors="replace").removesuffix("\n")
    # A progress bar redraws its line after each carriage return; the last drawing counts.
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")) if data else ()
    return [line[:_LONGEST_LINE] + " ..." * (len(line) > _LONGEST_LINE) for line in lines]


def readable(lines: list[str], sources: Mapping[str, Source]) -> list[str]:
    """Replace a cell's temporary file by the cell's label, and shorten the paths of PyTorch."""
    names = {filename: source.label for filename, source in sources.items()}
    names[os.path.join(_PACKAGES, "torch", "")] = os.path.join("torch", "")
    for path, name in names.items():
        lines = [line.replace(path, name) for line in lines]
    return lines


def without_gloo_abort(lines: list[str]) -> list[str]:
    """Drop what gloo prints as it aborts a rank on a mismatch. The diagnosis says more."""
    return [
        line for line in lines if "gloo::EnforceNotMet" not in line and "op.preamble" not in line
    ]
