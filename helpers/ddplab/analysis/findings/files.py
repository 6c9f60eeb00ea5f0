"""Ranks that overwrite one file, and a rank that reads a file before another has written it."""

import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from ddplab.analysis.diagnosis import Diagnosis, Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Detector, Finding, Level
from ddplab.analysis.history import RunHistory
from ddplab.analysis.words import counted
from ddplab.trace.events import Raised, Rank
from ddplab.trace.files import FileWrite, LastRead, Moment

# Each limit is for one rank, so that what is kept doesn't depend on which rank is ahead.
_FIRST_KEPT, _LATEST_KEPT = 256, 256
_FILES_SHOWN = 3
# What readers say of a file that ends too soon.
_CUT_SHORT = re.compile(
    r"EOFError|UnpicklingError|JSONDecodeError|BadZipFile|PytorchStreamReader|"
    r"No data left in file|Failed to read all data|OSError: \[Errno 22\]"
)


class FileDetector(Detector):
    """Compares the writes that no collective separates, and explains a read that came too soon."""

    reads = (FileWrite, LastRead)

    def __init__(self) -> None:
        self._first: dict[Rank, dict[tuple[str, Moment], FileWrite]] = {}
        self._latest: dict[Rank, deque[FileWrite]] = {}
        self._reads: dict[tuple[Rank, bool], LastRead] = {}

    def add(self, rank: Rank, event: FileWrite | LastRead) -> None:
        if isinstance(event, LastRead):
            self._reads[rank, event.missing] = event
            return
        self._latest.setdefault(rank, deque(maxlen=_LATEST_KEPT)).append(event)
        first, key = self._first.setdefault(rank, {}), (event.path, event.began)
        if key in first and event.contents is None and event.finished:
            del first[key]  # what it holds in the end isn't known
        elif event.contents is not None and (key in first or len(first) < _FIRST_KEPT):
            first[key] = event

    def findings(self, history: RunHistory) -> list[Finding]:
        together: dict[tuple[str, Moment], dict[Rank, FileWrite]] = {}
        for rank, first in sorted(self._first.items()):
            for key, write in first.items():
                if not write.in_turn:
                    together.setdefault(key, {})[rank] = write
        by_line: dict[object, Finding] = {}
        for writes in together.values():
            if len({write.contents for write in writes.values()}) > 1:
                by_line.setdefault(writes[min(writes)].site, _overwritten(writes))
        return sorted(by_line.values(), key=lambda finding: finding.level != "bug")[:_FILES_SHOWN]

    def checked(self, history: RunHistory) -> Iterator[str]:
        paths = {path for first in self._first.values() for path, _ in first}
        if paths and len(history.ranks) > 1:
            yield f"that no two ranks overwrite each other, in {counted(len(paths), 'file')}"

    def explain(self, diagnosis: Diagnosis, history: RunHistory) -> Diagnosis:
        for rank, error in diagnosis.raised.items():
            if not (read := self._failed_read(rank, error)):
                continue
            if writes := self._writes_not_before(rank, read):
                return _too_soon(diagnosis, rank, read, writes)
            # A rank that is still at work may be about to write it.
            if read.missing and not all(known.ending for known in history.ranks):
                diagnosis = replace(diagnosis, provisional=True)
        return diagnosis

    def _failed_read(self, rank: Rank, error: Raised) -> LastRead | None:
        missing = self._reads.get((rank, True))
        if missing and (missing.name in error.message or repr(missing.name) in error.message):
            return missing
        is_cut = _CUT_SHORT.search(f"{error.type}: {error.message}")
        return self._reads.get((rank, False)) if is_cut else None

    def _writes_not_before(self, reader: Rank, read: LastRead) -> dict[Rank, FileWrite]:
        """Each other rank's last write of the file, unless a collective lies between the two."""
        found = {}
        for rank, latest in sorted(self._latest.items()):
            write = next((each for each in reversed(latest) if each.path == read.path), None)
            if rank == reader or write is None:
                continue
            if write.finished and write.ended and read.moment and write.ended < read.moment:
                continue
            found[rank] = write
        return found


def _overwritten(writes: dict[Rank, FileWrite]) -> Finding:
    by_node: dict[str, set[int | None]] = {}
    for write in writes.values():
        by_node.setdefault(write.node, set()).add(write.contents)
    on_one_node = any(len(contents) > 1 for contents in by_node.values())
    name = os.path.basename(writes[min(writes)].path)
    cause = (
        f"The ranks {'' if on_one_node else 'may '}overwrite one file: {name_ranks(writes)} wrote "
        f"different contents to `{name}`, with no collective between."
    )
    advice = "Gather the results and write them from one rank, or put the rank in the name."
    if on_one_node:
        advice = f"The last writer wins, or the writes mix. {advice}"
    else:
        advice = f"They are on different nodes, so this matters if the folder is shared. {advice}"
    evidence = merged({rank: Evidence((rank,), "write", own.site) for rank, own in writes.items()})
    level: Level = "bug" if on_one_node else "caution"
    return Finding("file-overwritten", tuple(sorted(writes)), cause, evidence, advice, level)


def _too_soon(
    diagnosis: Diagnosis, reader: Rank, read: LastRead, writes: dict[Rank, FileWrite]
) -> Diagnosis:
    writers, name = name_ranks(writes).capitalize(), os.path.basename(read.path)
    verb = "writes" if len(writes) == 1 else "write"
    if read.missing:
        advice = f"{writers} {verb} `{name}` later, and nothing makes rank {reader} wait for that."
    else:
        advice = (
            f"{writers} {verb} `{name}`, and nothing makes rank {reader} wait for that, so it "
            "probably read a half-written file."
        )
    advice += (
        " A barrier is missing: call dist.barrier() on every rank between the write and the read."
    )
    if read.missing and all(write.node != read.node for write in writes.values()):
        advice += " The ranks are on different nodes, so the folder must also be a shared one."
    rows = merged({rank: Evidence((rank,), "write", own.site) for rank, own in writes.items()})
    return replace(
        diagnosis, evidence=(*diagnosis.evidence, *rows), advice=advice, provisional=False
    )
