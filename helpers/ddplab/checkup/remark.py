"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "note", "caution", "problem"]


@dataclass(frozen=True)
class Remark:
    """What the doctor found on one topic.

    A caution may get in the way, and a problem will. Both have a remedy.
    """

    status: Status
    topic: str
    text: str
    remedy: str = ""
