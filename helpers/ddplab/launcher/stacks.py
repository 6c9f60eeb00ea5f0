"""Reading a rank's stack from outside, through faulthandler, which needs no GIL."""

import _thread
import ast
import codecs
import contextlib
import faulthandler
import linecache
import os
import re
import signal
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.events import Rank, Stopped
from ddplab.trace.frames import is_hidden
from ddplab.trace.sites import Sites, library_call

DUMP_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)
_LOOK_SECONDS = 0.1  # between a rank's looks for a request, where there is no such signal

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def enable(folder: LaunchFolder, rank: Rank) -> None:
    """In a rank: dump the stack at a crash, and on request."""
    dumps = os.open(folder.stack(rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(dumps)
    if DUMP_SIGNAL:
        faulthandler.register(DUMP_SIGNAL, dumps)
    else:  # unlike a `Thread`, the program never sees it
        _thread.start_new_thread(_dump_on_request, (_request_file(folder, rank), dumps))


def _request_file(folder: LaunchFolder, rank: Rank) -> Path:
    return folder.stack(rank).with_suffix(".request")


def _dump_on_request(request: Path, dumps: int, sleep: Callable[..., None] = time.sleep) -> None:
    """This needs the GIL, so a rank whose compiled code keeps it gives no stack."""
    while not request.exists():
        sleep(_LOOK_SECONDS)  # bound early, since a check may replace `time.sleep`
    faulthandler.dump_traceback(dumps)


def request(folder: LaunchFolder, pids: Mapping[Rank, int]) -> None:
    """Have the ranks dump their stacks, and give them up to a second to do it."""
    if not pids:
        return
    for rank, pid in pids.items():
        if DUMP_SIGNAL:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, DUMP_SIGNAL)
        else:
            _request_file(folder, rank).touch()
    previous = None
    for _ in range(50):
        time.sleep(0.02)
        sizes = [folder.stack(rank).stat().st_size for rank in pids]
        if all(sizes) and sizes == previous:
            return
        previous = sizes


def read(folder: LaunchFolder, rank: Rank) -> list[Frame]:
    """The main thread's frames, innermost first."""
    if not folder.stack(rank).exists():
        return []
    dump = folder.stack(rank).read_text(errors="replace")
    main_thread = dump.rpartition("(most recent call first):")[2]  # it is listed last
    return [
        Frame(_unescaped(file), int(line), _unescaped(function))
        for file, line, function in _FRAME.findall(main_thread)
    ]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode_escape"), text)


def stopped_at(stack: Sequence[Frame], seconds: float | None, sites: Sites) -> Stopped:
    """The event for a rank that was stopped with this stack."""
    site = sites.innermost(frame[:2] for frame in stack)
    library = None
    for end, frame in enumerate(stack, 1):
        outer = [(inner.file, inner.function) for inner in stack[:end]]
        if library_call(outer):  # only this frame's file is worth parsing
            library = library_call([(frame.file, _with_class(frame))])
            break
    return Stopped(seconds, site, library)


def _with_class(frame: Frame) -> str:
    """The function's name after its class's, which faulthandler leaves out."""
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.file)))):
            if isinstance(node, ast.ClassDef) and node.lineno <= frame.line <= (
                node.end_lineno or 0
            ):
                return f"{node.name}.{frame.function}"
    return frame.function


def text(stack: Sequence[Frame]) -> str:
    """The stack as Python prints one, without ddplab's frames."""
    shown = [(*frame, None) for frame in reversed(stack) if not is_hidden(frame.file)]
    return "".join(traceback.format_list(shown))
