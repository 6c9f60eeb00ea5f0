"""Speed and memory of `launch`, side by side with other launchers. Run `make bench`.

Exits with 1 if a target is missed. The machine should be otherwise idle.
`python benchmarks/launch.py torchrun` runs only the comparison of torchrun's start methods.
"""

import contextlib
import io
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import one_step
import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ddplab import LaunchError, launch
from ddplab.launcher import forked, placement
from ddplab.torchrun import torchrun

ROOT = Path(__file__).parents[1]
ROUNDS = 5
missed: list[str] = []


def report(name: str, figure: str, target: str = "", met: bool = True) -> None:
    verdict = f"target {target}: {'met' if met else 'MISSED'}" if target else ""
    print(f"{name:44} {figure:26} {verdict}".rstrip(), flush=True)
    if not met:
        missed.append(name)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def with_mp_spawn() -> None:
    with tempfile.TemporaryDirectory() as folder:  # a file store listens on nothing
        mp.spawn(one_step.join_and_step, (2, Path(folder, "store").as_uri()), nprocs=2)


def with_torchrun() -> None:
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, one_step.__file__]
    subprocess.run(command, check=True, capture_output=True)


def from_a_warm_process() -> dict[str, list[float]]:
    command = [sys.executable, str(Path(__file__).with_name("from_warm.py"))]
    # Captured, since each of accelerate's ranks warns that it can't look up a host name.
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"from_warm.py failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def compare_launchers() -> None:
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):  # interleaved, so that drift in the machine's speed hits all alike
        forked.shut_down()
        times["first"].append(seconds(partial(launch, one_step.step)))
        times["warm"] += [seconds(partial(launch, one_step.step)) for _ in range(10)]
        times["mp.spawn"].append(seconds(with_mp_spawn))
        times["torchrun"].append(seconds(with_torchrun))
        for name, taken in from_a_warm_process().items():
            times[name] += taken
    median = {name: statistics.median(values) for name, values in times.items()}
    report("warm launch, 2 ranks and a DDP step", f"{median['warm']:.3f} s")
    for rival, least in {"mp.spawn": 30, "torchrun": 50, "accelerate": 1, "fork": 0.5}.items():
        ratio = median[rival] / median["warm"]
        report(rival, f"{median[rival]:.3f} s, {ratio:.2f} times", f"{least} times", ratio >= least)
    met = median["first"] <= median["mp.spawn"]
    report("first launch", f"{median['first']:.2f} s", "one mp.spawn", met)


def compare_torchruns() -> None:
    """`ddplab.torchrun.torchrun` from the warm fork server, against the stock command."""
    forking = partial(torchrun, one_step.__file__, start_method="fork")
    forking()  # starts the fork server
    two_nodes = {"nnodes": 2, "nproc_per_node": 1}
    jobs: dict[str, Callable[[], object]] = {
        "warm": forking,
        "command": with_torchrun,
        "warm, 2 nodes": partial(forking, **two_nodes),
        "command, 2 nodes": partial(forking, **two_nodes, start_method="spawn"),
    }
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            times[name].append(seconds(job))
    for nodes in ("", ", 2 nodes"):
        warm, command = (statistics.median(times[name + nodes]) for name in ("warm", "command"))
        report(f"warm torchrun, 2 ranks{nodes}", f"{warm:.3f} s")
        ratio = command / warm
        report("  the stock command", f"{command:.3f} s, {ratio:.2f} times", "5 times", ratio >= 5)


def time_diagnoses() -> None:
    faults: dict[str, Callable[[], object]] = {
        "a mismatch": lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())),
        "a wait for a returned rank": lambda: dist.get_rank() or dist.barrier(),
        "an error beside a busy rank": lambda: time.sleep(60) if dist.get_rank() else 1 / 0,
    }

    def fail(fault: Callable[[], object]) -> None:
        with contextlib.suppress(LaunchError):
            launch(fault, quiet=True)
            raise AssertionError("the fault went unnoticed")

    for name, fault in faults.items():
        slowest = max(seconds(partial(fail, fault)) for _ in range(ROUNDS))
        report(f"diagnosis of {name}", f"{slowest:.2f} s at worst", "2 s", slowest < 2)


def time_checks() -> None:
    from ddpgrade import check
    from ddpgrade.kit.answers import listed_in

    files = sorted((ROOT / "answers").glob("*.py"))
    listed = [(file.stem, answer) for file in files for answer in listed_in(file)]
    right = {answer.exercise: answer.code for _, answer in listed if answer.verdict is None}
    lessons = {answer.exercise: lesson for lesson, answer in listed}
    with contextlib.redirect_stdout(io.StringIO()):
        times = {name: seconds(partial(check, name, code)) for name, code in right.items()}
    median = statistics.median(times.values())
    report(f"median of {len(times)} visible checks", f"{median:.2f} s", "1 s", median < 1)
    early = [taken for name, taken in times.items() if lessons[name] < "07"]
    quick = sum(taken < 1 for taken in early)
    met = quick >= 0.9 * len(early)
    report("checks of lessons 01 to 06 under 1 s", f"{quick} of {len(early)}", "9 in 10", met)
    quick = sum(taken < 2 for taken in times.values())
    report("all checks under 2 s", f"{quick} of {len(times)}", "9 in 10", quick >= 0.9 * len(times))
    for name, taken in times.items():
        if taken >= 1:
            report(f"  {name}", f"{taken:.1f} s")
    for name in ("train_resumably", "cluster_main", "main_torchrun"):
        compare_torchruns_in_check(name, partial(check, name, right[name]))


def compare_torchruns_in_check(name: str, check: Callable[[], object]) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    for method in ("fork", "spawn") * 3:
        chosen = mock.patch.dict(os.environ, DDPLAB_TORCHRUN_START_METHOD=method)
        with chosen, contextlib.redirect_stdout(io.StringIO()):
            times[method].append(seconds(check))
    warm, command = map(statistics.median, times.values())
    report(f"{name}, with a warm torchrun", f"{warm:.1f} s")
    ratio = command / warm
    report("  with the stock command", f"{command:.1f} s, {ratio:.2f} times", "2 times", ratio >= 2)


def pss_of_server_and_ranks() -> float:
    one_step.step()
    dist.barrier()
    server = psutil.Process(os.getppid())
    total = sum(process.memory_full_info().pss for process in (server, *server.children()))
    dist.barrier()
    return total / 1e6


def measure_memory() -> None:
    pss = max(launch(pss_of_server_and_ranks, world_size=8).results)
    report("8 ranks and their server, PSS", f"{pss:.0f} MB", "600 MB", pss < 600)
    size = seconds(partial(launch, one_step.step, world_size=16))
    report("warm launch, 16 ranks", f"{size:.2f} s")


def soak(launches: int = 500) -> None:
    both = (psutil.Process(), psutil.Process(forked.warm_up().process.pid))

    def footprint() -> tuple[float, int]:
        held = sum(p.num_fds() + p.num_threads() + len(p.children()) for p in both)
        return sum(p.memory_info().rss for p in both) / 1e6, held

    launch(one_step.step)
    memory, handles = footprint()
    times = [seconds(partial(launch, one_step.step)) for _ in range(launches)]  # a failure raises
    memory, handles = footprint()[0] - memory, footprint()[1] - handles
    first, last = statistics.median(times[:100]), statistics.median(times[-100:])
    report(f"{launches} launches: first and last hundred", f"{first:.3f} s, {last:.3f} s")
    met = memory < 2 and handles <= 0
    report(
        "growth: memory; files, threads, children", f"{memory:+.1f} MB; {handles:+}", "none", met
    )


def leave_the_network() -> None:
    """Start again with only loopback, since torchrun and accelerate listen on every interface."""
    if os.environ.get("DDPLAB_BENCH_ALONE"):
        return
    if not shutil.which("bwrap"):
        sys.exit("This benchmark needs Linux and bubblewrap: apt install bubblewrap")
    alone = ["--dev-bind", "/", "/", "--unshare-net", "--setenv", "DDPLAB_BENCH_ALONE", "1"]
    named = ["--unshare-uts", "--hostname", "localhost"]  # or each launch would wait for DNS
    os.execvp("bwrap", ["bwrap", *alone, *named, sys.executable, *sys.argv])


def main() -> None:
    leave_the_network()
    # The rivals get what our ranks get: one thread each, and loopback.
    ours = placement.environment(rank=0, world_size=1, nodes=1, gpus=[])
    os.environ.update({name: ours[name] for name in ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")})
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )
    compare_torchruns()
    if sys.argv[1:] != ["torchrun"]:
        compare_launchers()
        time_diagnoses()
        time_checks()
        measure_memory()
        soak()
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
