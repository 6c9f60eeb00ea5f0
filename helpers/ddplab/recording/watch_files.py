"""Reads an attempt's files, and looks at them again to see which ranks are alive."""

import contextlib
import linecache
import os
import time

from ddplab.analysis.stored.fates import Sighting
from ddplab.trace.events import Rank, SourceLine
from ddplab.trace.record_folder import Attempt, is_held
from ddplab.trace.record_format import PULSE_SECONDS
from ddplab.trace.record_reader import NotARecord, RankRecord, read_front, read_record
from ddplab.trace.sites import Sites, Source

WATCH_SECONDS = 2.5 * PULSE_SECONDS
# About this many of the latest batches are read in all, so that a large job takes little longer.
_BATCHES_READ, _FEWEST_BATCHES = 16_000, 60


def look_at(attempt: Attempt, seconds: float = WATCH_SECONDS) -> dict[Rank, Sighting]:
    """If a rank has no ending, this takes `seconds` at least. No host's clock is relied on."""
    deadline = time.monotonic() + seconds
    enough = max(_BATCHES_READ // len(attempt.files), _FEWEST_BATCHES)
    records = {}
    for rank, file in attempt.files.items():
        with contextlib.suppress(NotARecord, OSError):  # it has been removed since it was listed
            records[rank] = read_record(file.path, enough)
    if not all(record.ended or record.dump for record in records.values()):
        time.sleep(max(deadline - time.monotonic(), 0))
    sightings = {}
    for rank, record in records.items():
        file, pulse = attempt.files[rank], None
        with contextlib.suppress(NotARecord, OSError):
            pulse = read_front(file.path)[1]
        alive = (pulse or file.pulse) != file.pulse or is_held(file.path)
        sightings[rank] = Sighting(record, alive, pulse, _signal_site(record))
    return sightings


def _signal_site(record: RankRecord) -> SourceLine | None:
    """A dump has no source text, which is taken from the script unless that has changed."""
    if not record.dump:
        return None
    sources = {}
    for file, _ in record.dump.frames:
        lines: list[str] = []
        with contextlib.suppress(OSError, ValueError):
            plain = file.endswith(".py") and os.path.isfile(file)
            if plain and os.path.getmtime(file) <= record.header.created:
                lines = linecache.getlines(file)
        inside = file.startswith(prefix := os.path.join(record.header.cwd, ""))
        label = file.removeprefix(prefix) if inside else os.path.basename(file)
        sources[file] = Source(label, tuple(lines))
    site = Sites(sources, record.header.cwd).innermost(record.dump.frames)
    known = record.pulse and record.pulse.site
    return known if site and known and str(known) == str(site) else site
