"""Reading a rank's stack from outside, through faulthandler, which needs no GIL."""

import codecs
import contextlib
import os
import re
import signal
import time
from collections.abc import Mapping

from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.events import Rank

DUMP_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def request(folder: LaunchFolder, pids: Mapping[Rank, int]) -> None:
    """Have the ranks dump their stacks, and give them up to a second to do it."""
    if DUMP_SIGNAL is None:
        return
    for pid in pids.values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, DUMP_SIGNAL)
    previous = None
    for _ in range(50):
        time.sleep(0.02)
        sizes = [folder.stack(rank).stat().st_size for rank in pids]
        if all(sizes) and sizes == previous:
            return
        previous = sizes


def read(folder: LaunchFolder, rank: Rank) -> list[tuple[str, int]]:
    """The main thread's files and lines, innermost first."""
    if not folder.stack(rank).exists():
        return []
    dump = folder.stack(rank).read_text(errors="replace")
    main_thread = dump.rpartition("(most recent call first):")[2]  # it is listed last
    return [
        (_ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode_escape"), file), int(line))
        for file, line in _FRAME.findall(main_thread)
    ]
