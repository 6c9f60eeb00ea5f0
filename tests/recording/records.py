"""Writing ranks' files without processes, and explaining folders."""

import json
import os
from collections import Counter
from pathlib import Path

from typer.testing import CliRunner

from ddplab.analysis.stored import analyze_stored
from ddplab.analysis.stored.fates import Sighting
from ddplab.cli import app
from ddplab.trace.events import POINT_TO_POINT, Call, Group, Resumed, Returned, SourceLine, Waiting
from ddplab.trace.observations import Span
from ddplab.trace.record_folder import create_file, list_folder
from ddplab.trace.record_format import Ended, Header
from ddplab.trace.record_reader import read_record
from ddplab.trace.record_writer import RecordSender

JOB = Path(__file__).with_name("job.py")
LINE = SourceLine("train.py", 7, "work()")


class MadeUpRank:
    """Sends what the recorder would, with a clock that each call moves on by a millisecond."""

    def __init__(self, folder, rank, size, skew=0.0, created=1e9, restarts=0, host=None):
        self.rank, self.now, self.world = rank, 0.0, Group("0", tuple(range(size)))
        self.path, self._fd = create_file(folder, rank, restarts)
        host = host or f"node{rank}"
        self.send = RecordSender(
            self._fd, Header(rank, size, "job", restarts, host, 0, 1, "/", 1e9 + skew, created)
        )
        self._waiting = self.send.shorthand(Waiting((), 0), "indices", "time")
        self._resumed = self.send.shorthand(Resumed(0), "time", "complete")
        self._span = self.send.shorthand(Span("step", 0), *Span._fields, soon=True)
        self._index, self._positions, self._known = -1, Counter(), {}

    def call(self, op="all_reduce", group=None, wait=True, returns=True, **fields):
        group = group or self.world
        self._index += 1
        self.now += 0.001
        collective = op not in (*POINT_TO_POINT, "new_group")
        self._positions[group] += collective
        if (key := (op, group, *fields.items())) not in self._known:
            call = Call(self.rank, 0, op, group, site=LINE, **fields)
            self._known[key] = self.send.shorthand(call, "index", "position", "start")
        self._known[key](self._index, self._positions[group] * collective, self.now)
        if wait:
            self._waiting((self._index,), self.now)
            if returns:
                self._resumed(self.now, True)

    def backward(self):
        self._span("backward", self.now, None)
        self._span("backward", self.now, self.now)

    def fail_wait(self, after):
        self.now += after
        self._resumed(self.now, False)

    def stand(self, seconds, site=LINE):
        self.send.flush(self.now)
        self.now += seconds
        self.send._due = 0
        self.send.pulse(self.now, site)

    def end(self, ending=None, terminated=False):
        self.send.flush(self.now)
        self.send.end(Ended(ending or Returned(b""), self.now, terminated))

    def __del__(self):
        os.close(self._fd)


def made_up(folder, size, **options):
    return [MadeUpRank(folder, rank, size, **options) for rank in range(size)]


def analysed(folder, alive=(), attempt=-1, **options):
    """The `StoredRun`, without the seconds that the command spends to see which ranks live."""
    chosen = list_folder(folder).attempts[attempt]
    sightings = {
        rank: Sighting(read_record(file.path), rank in alive) for rank, file in chosen.files.items()
    }
    return analyze_stored(sightings, chosen.header.world_size, **options)


def explained(folder, *options):
    """The command's JSON report, with its text."""
    file = folder.parent / "report.json"
    done = CliRunner().invoke(app, ["explain", str(folder), f"--json={file}", *map(str, options)])
    assert done.exit_code in (0, 1) and file.exists(), (done.output, done.exception)
    report = json.loads(file.read_text())
    file.unlink()
    assert report["exit_code"] == done.exit_code
    return report | {"text": done.output}
