"""The files in a folder of records: naming a new one, and sorting them into attempts."""

import contextlib
import os
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ddplab.trace.events import Rank
from ddplab.trace.record_format import PULSE_SECONDS, SUFFIX, Header, Pulse
from ddplab.trace.record_reader import NotARecord, read_front

_SLOWEST_START_SECONDS = 90.0


def create_file(folder: Path, rank: Rank, restarts: int) -> tuple[Path, int]:
    """A new file and its descriptor. No earlier file is ever opened."""
    folder.mkdir(parents=True, exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    path = folder / f"{stamp}-restart{restarts}-rank{rank}-{secrets.token_hex(4)}{SUFFIX}"
    return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def is_held(path: Path) -> bool:
    """Whether a living rank holds the file's lock. Not every file system can tell."""
    with contextlib.suppress(ImportError, OSError), path.open("rb") as file:
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class RankFile(NamedTuple):
    """A rank's file, as it was when the folder was listed."""

    path: Path
    header: Header
    pulse: Pulse | None


@dataclass
class Attempt:
    """One start of all the ranks of a job."""

    files: dict[Rank, RankFile] = field(default_factory=dict)

    @property
    def header(self) -> Header:
        """That of the rank which started first."""
        return next(iter(self.files.values())).header


class Listing(NamedTuple):
    """A folder's attempts, oldest first, and why its other `.ddplab` files can't be read."""

    attempts: list[Attempt]
    unreadable: dict[Path, str]


def list_folder(folder: Path) -> Listing:
    jobs: dict[tuple[str, int], dict[Header, RankFile]] = {}
    unreadable = {}
    for path in sorted(folder.rglob(f"*{SUFFIX}")):
        try:
            if not path.is_file():
                raise NotARecord("is no plain file")
            file = RankFile(path, *read_front(path))
        except (NotARecord, OSError) as error:
            unreadable[path] = (
                f"can't be read: {error}" if isinstance(error, OSError) else str(error)
            )
            continue
        files = jobs.setdefault((file.header.job, file.header.world_size), {})
        # Of two copies of one file, the later knows more.
        files[file.header] = max(files.get(file.header, file), file, key=_lifetime)
    attempts = [attempt for files in jobs.values() for attempt in _split(list(files.values()))]
    return Listing(sorted(attempts, key=lambda a: a.header.created), unreadable)


def _lifetime(file: RankFile) -> float:
    return file.pulse.time if file.pulse else 0.0


def _split(files: list[RankFile]) -> list[Attempt]:
    """Tell apart the attempts that share a job's name, as restarts and reruns may.

    Agents count their restarts separately, so that number doesn't name an attempt across nodes.
    """
    files.sort(key=lambda file: file.header.created)
    counts = set(Counter(file.header.rank for file in files).values())
    attempts: list[Attempt] = []
    if len(counts) == 1:  # each rank's n-th file, which needs no common clock
        attempts = [Attempt() for _ in range(counts.pop())]
        for file in files:
            rank = file.header.rank
            next(a for a in attempts if rank not in a.files).files[rank] = file
        if all(_started_together(list(attempt.files.values())) for attempt in attempts):
            return attempts
    attempts, last_alive = [], 0.0
    for file in files:
        header = file.header
        if (
            not attempts
            or header.rank in attempts[-1].files
            or header.created > last_alive + 3 * PULSE_SECONDS
            or not _started_together([*attempts[-1].files.values(), file])
        ):
            attempts.append(Attempt())
            last_alive = 0.0
        attempts[-1].files[header.rank] = file
        last_alive = max(last_alive, header.created + _lifetime(file))
    return attempts


def _started_together(files: list[RankFile]) -> bool:
    """Whether each agent's ranks began at about one time, and after as many restarts."""
    began: dict[tuple[str, int], list[float]] = {}
    for file in files:
        began.setdefault((file.header.host, file.header.node), []).append(file.header.created)
    agents = {(file.header.host, file.header.node, file.header.restarts) for file in files}
    spread = max(max(times) - min(times) for times in began.values())
    return len(agents) == len(began) and spread < _SLOWEST_START_SECONDS
