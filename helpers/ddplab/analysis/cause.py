"""Choosing the root cause among everything that went wrong."""

from ddplab.analysis import crashes, hangs
from ddplab.analysis.diagnosis import Diagnosis
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import COMMUNICATION


def plain_failure(history: RunHistory) -> Diagnosis | None:
    """The error or the death that PyTorch alone would have shown, if there is one."""
    return (
        crashes.exception(history)
        or crashes.death(history)
        or crashes.exception(history, victims=True)
    )


def root_cause(history: RunHistory) -> Diagnosis | None:
    """The diagnosis of what has gone wrong first, if anything has.

    Each kind can bring about those after it: a mismatch aborts a rank or feeds it garbage, and a
    rank that fails leaves its peers waiting or breaks their connections.
    """
    if any(gap.part == COMMUNICATION for known in history.ranks for gap in known.unwatched):
        return plain_failure(history)  # a call that wasn't recorded would look like a hang
    return (
        hangs.mismatch(history)
        or crashes.exception(history)
        or crashes.death(history)
        or hangs.deadlock(history)
        or crashes.exception(history, victims=True)
    )
