"""A live view of a long launch, in a notebook that someone is watching."""

import time
from collections.abc import Sequence
from typing import Any

from ddplab.analysis.history import RunHistory
from ddplab.analysis.stuck import blocking_calls
from ddplab.analysis.words import counted
from ddplab.display import watched_shell
from ddplab.launcher.output import Output
from ddplab.trace.events import Returned

_QUIET_SECONDS = 1.0  # most launches are over before there is anything to show
_REDRAW_SECONDS = 0.3


class LiveStatus:
    """Each rank's state and latest line, redrawn while the launch runs and removed at its end.

    It shows nothing under nbval or nbgrader, whose outputs it would make depend on timing.
    """

    def __init__(self) -> None:
        self._watched = watched_shell() is not None
        self._began = time.monotonic()
        self._due = self._began + _QUIET_SECONDS
        self._handle: Any = None

    def update(self, history: RunHistory, outputs: Sequence[Output]) -> None:
        now = time.monotonic()
        if not self._watched or now < self._due:
            return
        self._due = now + _REDRAW_SECONDS
        count = len(outputs)
        lines = [f"Running on {counted(count, 'rank')}, {now - self._began:.0f} s"]
        for rank, output in enumerate(outputs):
            latest = "".join(output.lines()[-1:])[:100]
            lines.append(f"[rank {rank}] {_status(history, rank):32} {latest}")
        self._draw("\n".join(lines))

    def _draw(self, text: str) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": text}, raw=True)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({}, raw=True)


def _status(history: RunHistory, rank: int) -> str:
    known = history.ranks[rank]
    if known.ending:
        return "returned" if isinstance(known.ending, Returned) else "failed"
    if known.pid is None:
        return "starting"
    if calls := blocking_calls(history, rank):
        return f"waiting in {calls[0].op}"
    return f"running, {known.synced_steps} DDP steps" if known.synced_steps else "running"
