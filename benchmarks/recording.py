"""What recording and findings cost, in time and in memory. Exits with 1 if a target is missed."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from ddplab import launch
from ddplab.launcher.processes import kill_tree

JOB = Path(__file__).with_name("timed_steps.py")
RECORD = Path(__file__).with_name("record_as_module.py")
STOCK = "import sys; from ddplab.torchrun import torchrun; torchrun(*sys.argv[1:], timeout=3600)"
# Each start of a job has a speed of its own, a few percent either way, so there are many.
STARTS, TURNS, STEPS = 20, 8, 20
# The first three epochs are watched most closely, and are measured apart.
FIRST_STEPS, EARLY_TURNS = 20, 14
TARGET = 0.03
# Whether glibc gives a step's memory back, to fault it in again, is luck that lasts a whole process
# and outweighs what is measured. So both jobs keep theirs.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def command_of(way: str, folder: str) -> list[str | Path]:
    ddplab = Path(sys.executable).with_name("ddplab")
    commands: dict[str, list[str | Path]] = {
        "torchrun": [sys.executable, "-c", STOCK],
        "ddplab run": [ddplab, "run"],
        "ddplab.record": [sys.executable, "-c", STOCK, RECORD, "--to", Path(folder, "records")],
        "ddplab run --trace": [ddplab, "run", "--trace", Path(folder, "trace.json")],
    }
    return commands[way]


@contextmanager
def job(way: str, batch: int) -> Iterator[Callable[[int], float]]:
    """A function that takes some steps. Between calls all of the job's processes stand still, so
    that what a launcher puts off is charged to its own next turn, and never to the rival's."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("go0", "go1", "times"):
            os.mkfifo(Path(folder, name))
        command = [*command_of(way, folder), JOB, str(batch), folder]
        started = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | KEEP_MEMORY)
        try:
            with (
                Path(folder, "go0").open("w") as first,
                Path(folder, "go1").open("w") as second,
                Path(folder, "times").open() as times,
            ):
                processes = started.children(recursive=True)
                if way.startswith("ddplab run"):
                    processes.append(started)
                else:  # it only watches torchrun, and is no part of it
                    started.suspend()

                def turn(steps: int) -> float:
                    for process in processes:
                        process.resume()
                    for go in (first, second):
                        print(steps, file=go, flush=True)
                    if not (line := times.readline()):
                        started.resume()  # so that it can say why
                        raise RuntimeError(f"The job under {way} has ended, with {started.wait()}.")
                    for process in processes:
                        process.suspend()
                    return float(line)

                turn(FIRST_STEPS)  # to warm up
                yield turn
        finally:
            kill_tree([started])
            started.wait()


def step_time(batch: int, ways: list[str], starts: int, has_target: bool = True) -> bool:
    """The jobs take short turns, so that drift in the machine's speed hits all alike."""
    stock: list[float] = []
    early: dict[str, list[float]] = {way: [] for way in ways}
    later: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(starts):
        with ExitStack() as jobs:
            turn_of = {way: jobs.enter_context(job(way, batch)) for way in ("torchrun", *ways)}
            for count, costs in ((EARLY_TURNS, early), (TURNS, later)):
                rounds = [{way: turn(STEPS) for way, turn in turn_of.items()} for _ in range(count)]
                for way in ways:
                    costs[way].append(statistics.median(r[way] / r["torchrun"] - 1 for r in rounds))
        stock.append(statistics.median(times["torchrun"] for times in rounds))
    print(f"batches of {batch}: a step takes {statistics.median(stock):.1f} ms under torchrun")
    for way in ways:
        print(f"  {way} costs {summary(later[way])}; in the first 300 steps, {summary(early[way])}")
    if has_target:
        print(f"  the target is under {TARGET:.0%}, after the first 300 steps")
    return not has_target or all(statistics.mean(costs) < TARGET for costs in later.values())


def summary(costs: list[float]) -> str:
    error = statistics.stdev(costs) / len(costs) ** 0.5
    return f"{statistics.mean(costs):+.1%} (standard error {error:.1%})"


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
    met = [
        step_time(64, ["ddplab run", "ddplab.record"], STARTS),
        step_time(64, ["ddplab run --trace"], STARTS // 4, has_target=False),
        memory_growth(),
    ]
    sys.exit(not all(met))
