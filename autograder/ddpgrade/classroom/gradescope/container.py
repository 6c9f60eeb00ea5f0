"""Gradescope's container: its documented paths, and what its cgroup says about memory."""

import contextlib
import re
from pathlib import Path

from ddplab.launcher.capacity import CGROUP

ROOT = Path("/autograder")
COURSE = ROOT / "source" / "course"
SUBMISSION = ROOT / "submission"
RESULTS = ROOT / "results" / "results.json"


def memory_limit(cgroup: Path = CGROUP) -> int | None:
    """The container's memory in bytes, under either version of cgroups. None if it isn't known."""
    return _number(r"\A(\d+)", cgroup / "memory.max", cgroup / "memory" / "memory.limit_in_bytes")


def memory_kills(cgroup: Path = CGROUP) -> int:
    """How many of the container's processes Linux has killed for lack of memory."""
    files = (cgroup / "memory.events", cgroup / "memory" / "memory.oom_control")
    return _number(r"(?m)^oom_kill (\d+)", *files) or 0


def _number(pattern: str, *files: Path) -> int | None:
    for file in files:
        with contextlib.suppress(OSError):
            if found := re.search(pattern, file.read_text()):
                return int(found[1])
    return None
