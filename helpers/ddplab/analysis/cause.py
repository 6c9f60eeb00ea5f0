"""Choosing the root cause among everything that went wrong."""

from ddplab.analysis import crashes, hangs
from ddplab.analysis.diagnosis import Diagnosis
from ddplab.analysis.record import Record


def plain_failure(record: Record) -> Diagnosis | None:
    """What PyTorch alone would have shown."""
    return (
        crashes.exception(record)
        or crashes.death(record)
        or crashes.exception(record, victims=True)
    )


def root_cause(record: Record) -> Diagnosis | None:
    """What has doomed the run so far, if anything has.

    Each kind can bring about those after it: a mismatch aborts a rank or feeds it garbage, and
    a rank that fails leaves its peers waiting or breaks their connections.
    """
    return (
        hangs.mismatch(record)
        or crashes.exception(record)
        or crashes.death(record)
        or hangs.deadlock(record)
        or crashes.exception(record, victims=True)
    )
