"""Times `ddplab explain` on a large job's full files, and what writing them costs a rank.

The ranks are made up, and written by the real writer: a model of 160 parameters in 4 buckets, a
dataset of 1.28 million samples, and enough steps to fill every ring. One rank's replica drifts in
the first steps, and another stops at the end while the rest wait. It exits with 1 on a miss.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import median

from ddplab.trace.data_loops import TRACKED_INDICES, DataLoop, IndicesRead
from ddplab.trace.events import DDP_GRADIENT_SYNC, Call, Group, Resumed, SourceLine, Waiting
from ddplab.trace.observations import Checksums, Span, Wrapped
from ddplab.trace.record_folder import create_file
from ddplab.trace.record_format import Header
from ddplab.trace.record_writer import RecordSender

LIMIT_SECONDS = 10.0
STEPS, PARAMETERS, BUCKETS, SAMPLES, EPOCHS = 1000, 160, 4, 1_280_000, 8
DRIFTING, BUSY = 1, 2
BACKWARD = SourceLine("train.py", 88, "loss.backward()")


class Rank:
    """Sends what the recorder sends in a step of DDP."""

    def __init__(self, folder, rank, size, buckets=BUCKETS):
        self.world = Group("0", tuple(range(size)))
        self.now, self.index = 0.123456789, 0
        host, skew = f"node{rank // 8}", random.Random(rank // 8).uniform(-60, 60)
        header = Header(rank, size, "job", 0, host, rank // 8, 1, "/", 1.8e9 + skew, 1.8e9)
        self.fd = create_file(folder, rank, 0)[1]
        self.send = send = RecordSender(self.fd, header)
        self.span = send.shorthand(Span("step", 0), *Span._fields, soon=True)
        self.waiting = send.shorthand(Waiting((), 0), "indices", "time")
        self.resumed = send.shorthand(Resumed(0), "time", soon=True)
        self.buckets = []
        for shapes in (((6_000_000 + bucket,),) for bucket in range(buckets)):
            what = {"shapes": shapes, "common_shapes": shapes, "dtype": "float32"}
            where = {"site": BACKWARD, "origin": DDP_GRADIENT_SYNC}
            call = Call(rank, 0, "all_reduce", self.world, **what, **where)
            self.buckets.append(send.shorthand(call, "index", "position", "synced_steps", "start"))

    def step(self, number, finishes=True):
        start = self.now
        self.span("forward", start, None)
        self.span("forward", start, start + 0.03)
        self.span("backward", start + 0.03, None)
        first = self.index
        for bucket in self.buckets:
            bucket(self.index, self.index + 1, number, start + 0.05)
            self.index += 1
        self.waiting(tuple(range(first, self.index)), start + 0.08)
        if finishes:
            self.resumed(start + 0.09)
            self.span("backward", start + 0.03, start + 0.09)
            self.span("step", start + 0.09, None)
            self.span("step", start + 0.09, start + 0.1)
            self.now += 0.1000001


def write_rank(folder, size, rank):
    made = Rank(folder, rank, size)
    model, rng = (made.world, 0), random.Random(0)
    sums = tuple(rng.getrandbits(63) for _ in range(PARAMETERS))
    made.send(Wrapped(model, tuple(f"layers.{n}.attention.weight" for n in range(PARAMETERS))))
    for step in range(1, STEPS + 1):
        made.step(step)
        if step % 8 == 0 or step <= 32:
            values = (sums[0] + step + (rank == DRIFTING and step >= 3), *sums[1:])
            made.send(Checksums(model, (made.index, 1), values, step, True))
        if step % (STEPS // EPOCHS) == 0:
            made.send(epoch(model, rank, size, step * EPOCHS // STEPS))
    if rank != BUSY:
        made.step(STEPS + 1, finishes=False)
    made.send.flush(made.now + 600)
    os.close(made.fd)


def epoch(model, rank, size, number):
    """A loop over this rank's share of a shuffled dataset."""
    seen = bytearray(TRACKED_INDICES // 8)
    for index in shuffled(number)[rank::size]:
        seen[index >> 3] |= 1 << (index & 7)
    read = IndicesRead(
        size=SAMPLES,
        reads=SAMPLES // size,
        seen=bytes(seen),
        rereads=False,
        batch_size=32,
        order=hash((rank, number)),
        samples={},
        contents=None,
        sampler="distributed",
        replicas=size,
        shuffled=True,
        shuffle_key=(0, number),
        may_drop=0,
    )
    return DataLoop(
        read=read,
        number=number,
        skipped=0,
        times=(12.5 * (number - 1), 12.5 * number),
        complete=True,
        site=BACKWARD,
        trained=True,
        without_grad=False,
        model=model,
        combined=False,
        summed_over=None,
        summed_at=None,
    )


@cache
def shuffled(seed):
    return random.Random(seed).sample(range(TRACKED_INDICES), TRACKED_INDICES)


def time_explain(folder, size):
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(write_rank, folder / "records", size), range(size)))
    megabytes = sum(file.stat().st_size for file in folder.glob("records/*")) / 1e6
    command = [sys.executable, "-c", "from ddplab.cli import app; app()", "explain", "records"]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([*command, "--json=report.json"], cwd=folder, capture_output=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(done.stderr.decode())
    report = json.loads((folder / "report.json").read_text())
    right = report["diagnosis"] and report["diagnosis"]["ranks"] == [BUSY]
    right = right and [found["kind"] for found in report["findings"]] == ["replicas-diverged"]
    print(
        f"explain, {size} ranks in {megabytes:.0f} MB: {wall:.1f} s, with {cpu:.1f} s of CPU "
        f"(limit {LIMIT_SECONDS:g} s), and {'the right' if right else 'a WRONG'} report"
    )
    return right and wall < LIMIT_SECONDS


def time_writes(folder):
    """Time in the writer, with a megabyte read before each write to cool the caches."""
    made, spent = Rank(folder, 0, 2, buckets=2), []
    ballast, write = bytearray(1 << 20), made.send.write

    def timed(items):
        ballast.count(1)
        start = time.perf_counter()
        write(items)
        spent.append(time.perf_counter() - start)

    made.send.write = timed
    steps = []
    for step in range(STEPS):
        spent.clear()
        made.step(step)
        steps.append(sum(spent))
    print(f"writing: {1e6 * median(steps):.0f} us in the median step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    size = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as name:
        passed = time_explain(Path(name), size)
        time_writes(Path(name) / "writes")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
