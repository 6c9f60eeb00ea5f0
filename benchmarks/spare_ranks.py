"""Launches and checks without fork, as on macOS, with the spare ranks of an 8 GB laptop.

Exits with 1 if a target is missed. The machine should be otherwise idle. With the argument
`lessons`, it runs the masters of lessons 01 to 04 on that path instead, with no pauses.
"""

import contextlib
import io
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import nbformat
import one_step
import psutil
from jupyter_client.manager import start_new_kernel
from launch import ROOT, ROUNDS, leave_the_network, missed, report, seconds, with_torchrun

from ddpgrade import check
from ddpgrade.kit.answers import listed_in
from ddplab import launch
from ddplab.launcher import pool
from ddplab.launcher.capacity import Capacity, capacity

LAPTOP = 8 * 2**30


def read() -> None:
    """The student's pause, which lasts until the pool is full."""
    while pool.warm_up()._is_filling():
        time.sleep(0.05)


def compare_launches() -> None:
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        times["refill"].append(seconds(read))
        times["torchrun"].append(seconds(with_torchrun))
        times["spawn"].append(seconds(partial(launch, one_step.step, start_method="spawn")))
        times["spare"].append(seconds(partial(launch, one_step.step)))
    median = {name: statistics.median(values) for name, values in times.items()}
    ratio = median["torchrun"] / median["spare"]
    report("launch after a pause, 2 ranks and a DDP step", f"{median['spare']:.2f} s")
    report("  without spare ranks", f"{median['spawn']:.2f} s")
    report("  torchrun", f"{median['torchrun']:.2f} s, {ratio:.1f} times", "5 times", ratio >= 5)
    report("filling the empty pool", f"{times['refill'][0]:.1f} s")


def measure_memory() -> None:
    read()
    children = psutil.Process().children(recursive=True)
    pss = sum(child.memory_full_info().pss for child in children)
    name = f"{len(pool.warm_up().spares)} spares and their watchdogs, PSS"
    report(name, f"{pss / 1e6:.0f} MB", "a quarter of 8 GiB", pss <= LAPTOP / 4)


def time_checks() -> None:
    listed = [
        answer for file in sorted(ROOT.glob("answers/0[1-4]*.py")) for answer in listed_in(file)
    ]
    right = {answer.exercise: answer.code for answer in listed if answer.verdict is None}
    times, pauses = {}, []
    for name, code in right.items():
        with contextlib.redirect_stdout(io.StringIO()):
            times[name] = seconds(partial(check, name, code))
        pauses.append(seconds(read))
    median = statistics.median(times.values())
    report(
        f"median of {len(times)} checks, after a pause", f"{median:.2f} s", "1.5 s", median < 1.5
    )
    report("  the pause that fills the pool again", f"{statistics.median(pauses):.1f} s")
    for name, taken in times.items():
        if taken >= 1.5:
            report(f"  {name}", f"{taken:.1f} s")


def run_lesson(master: Path) -> None:
    """Run All without the hidden tests, in a kernel that is driven as JupyterLab drives it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(master.parent, Path(temporary, master.stem))
        manager, client = start_new_kernel(cwd=str(folder))
        began, failed = time.perf_counter(), 0
        for cell in nbformat.read(master, 4).cells:
            if cell.cell_type == "code":
                visible = cell.source.partition("### BEGIN HIDDEN TESTS")[0]
                reply = client.execute_interactive(visible, output_hook=lambda _: None)
                if reply["content"]["status"] != "ok":
                    print(f"{cell.id}: {reply['content'].get('evalue')}")
                    failed += 1
        taken = time.perf_counter() - began
        time.sleep(2)  # so that there are spares to leave behind
        started = psutil.Process(manager.provisioner.pid).children(recursive=True)
        client.stop_channels()
        manager.shutdown_kernel()
    time.sleep(1)
    left = sum(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started)
    figure = f"{taken:.0f} s, {failed} failed, {left} of {len(started)} left"
    report(f"{master.stem}: cells and processes", figure, "none", not failed and not left)


def main() -> None:
    leave_the_network()
    with mock.patch.object(pool, "capacity", lambda: Capacity(capacity().cores, LAPTOP)):
        os.environ.setdefault(pool.SIZE_VARIABLE, str(pool.size()))
    os.environ.update(DDPLAB_START_METHOD="spawn", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as runtime:
        os.environ["JUPYTER_RUNTIME_DIR"] = runtime
        if sys.argv[1:] == ["lessons"]:
            for master in sorted(ROOT.glob("source/0[1-4]*/*.ipynb")):
                run_lesson(master)
        else:
            compare_launches()
            measure_memory()
            time_checks()
            pool.warm_up().empty()
            left = len(psutil.Process().children(recursive=True))
            report("processes left", str(left), "none", not left)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
