"""What recording and findings cost, in time and in memory. Exits with 1 if a target is missed."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ddplab import launch
from ddplab.launcher.processes import kill_tree

JOB = Path(__file__).with_name("timed_steps.py")
STOCK = "import sys; from ddplab.torchrun import torchrun; torchrun(*sys.argv[1:], timeout=3600)"
# Each start of a job has a speed of its own, a few percent either way, so there are many.
STARTS, TURNS, STEPS = 15, 12, 20
# Whether glibc gives a step's memory back, to fault it in again, is luck that lasts a whole process
# and outweighs what is measured. So both jobs keep theirs.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


@contextmanager
def job(recorded: bool, batch: int) -> Iterator[Callable[[int], float]]:
    """A function that takes some steps. Between calls all of the job's processes stand still, so
    that what a launcher puts off is charged to its own next turn, and never to the rival's."""
    ours = [Path(sys.executable).with_name("ddplab"), "run", "-n", "2"]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("go0", "go1", "times"):
            os.mkfifo(Path(folder, name))
        command = [*(ours if recorded else [sys.executable, "-c", STOCK]), JOB, str(batch), folder]
        started = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | KEEP_MEMORY)
        try:
            with (
                Path(folder, "go0").open("w") as first,
                Path(folder, "go1").open("w") as second,
                Path(folder, "times").open() as times,
            ):
                processes = started.children(recursive=True)
                if recorded:
                    processes.append(started)
                else:  # it only watches torchrun, and is no part of it
                    started.suspend()

                def turn(steps: int) -> float:
                    for process in processes:
                        process.resume()
                    for go in (first, second):
                        print(steps, file=go, flush=True)
                    milliseconds = float(times.readline())
                    for process in processes:
                        process.suspend()
                    return milliseconds

                turn(320)  # to warm up
                yield turn
        finally:
            kill_tree([started])
            started.wait()


def step_time(batch: int) -> bool:
    """The two jobs take short turns, so that drift in the machine's speed hits both alike."""
    stock, costs = [], []
    for _ in range(STARTS):
        with job(False, batch) as plain, job(True, batch) as recorded:
            turns = [(plain(STEPS), recorded(STEPS)) for _ in range(TURNS)]
        stock.append(statistics.median(before for before, _ in turns))
        costs.append(statistics.median(after / before - 1 for before, after in turns))
    cost, error = statistics.mean(costs), statistics.stdev(costs) / len(costs) ** 0.5
    step = statistics.median(stock)
    print(f"batches of {batch}: a step takes {step:.1f} ms under torchrun")
    print(f"  recording and findings cost {cost:+.1%}, standard error {error:.1%}")
    print("  the target is 5% on steps of 10 ms or more")
    print("  each start:", *(f"{each:+.1%}" for each in costs))
    return cost < 0.05 or step < 10


def many_collectives(count: int) -> list[float]:
    import torch
    import torch.distributed as dist

    value, memory = torch.zeros(1), []
    caller = psutil.Process(int(os.environ["CALLER"]))
    for number in range(1, count + 1):
        dist.all_reduce(value)
        if number in (count // 5, count):
            memory += [process.memory_info().rss / 1e6 for process in (caller, psutil.Process())]
    return memory


def memory_growth(count: int = 100_000) -> bool:
    os.environ["CALLER"] = str(os.getpid())
    began = time.perf_counter()
    caller, rank, caller_later, rank_later = launch(many_collectives, count, timeout=None).results[
        0
    ]
    print(f"{count:,} collectives in {time.perf_counter() - began:.0f} s; from a fifth to the end:")
    print(f"  caller {caller:.1f} to {caller_later:.1f} MB, rank {rank:.1f} to {rank_later:.1f} MB")
    return max(caller_later - caller, rank_later - rank) < 5


if __name__ == "__main__":
    sys.exit(not all([step_time(64), step_time(256), memory_growth()]))
