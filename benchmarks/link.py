"""Times on an emulated link, against its model. It exits with 1 if one is off by more than 15%.

The expected times are written out from the formulas in docs/link.md. The machine should be idle.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import Link, launch
from ddplab.compute import EmulatedCompute

TOLERANCE = 0.15
LATENCY, BANDWIDTH, SIZE = 1e-3, 1e7, 2**19
LINK = Link(LATENCY, BANDWIDTH)
LAYERS, FORWARD, BACKWARD = 8, 0.005, 0.01


def timed(work: Callable[[], object]) -> float:
    """The median of seven times, each from when the last rank began until the last was done."""
    moments = []
    for _ in range(9):
        dist.barrier()
        began = time.monotonic()
        work()
        moments.append((began, time.monotonic()))
    latest = torch.tensor(moments[2:], dtype=torch.float64)
    dist.all_reduce(latest, op=dist.ReduceOp.MAX)
    return statistics.median((latest[:, 1] - latest[:, 0]).tolist())


def ring(ranks: int, size: float) -> float:
    return 2 * (ranks - 1) * (LATENCY + size / ranks / BANDWIDTH)


def calls() -> dict[str, tuple[float, float]]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole, other, piece = (
        torch.ones(SIZE // 4),
        torch.ones(SIZE // 4),
        torch.ones(SIZE // 4 // ranks),
    )
    pieces = [piece.clone() for _ in range(ranks)] if rank == 0 else None
    streamed = (ranks - 1) * LATENCY + SIZE / BANDWIDTH
    rooted = LATENCY + (ranks - 1) * piece.nbytes / BANDWIDTH

    def pass_on() -> None:
        handle = dist.isend(whole, (rank + 1) % ranks)
        dist.recv(other, (rank - 1) % ranks)
        handle.wait()

    def queue_and_compute() -> None:
        handles = [dist.all_reduce(tensor, async_op=True) for tensor in (whole, other)]
        time.sleep(ring(ranks, SIZE))
        for handle in handles:
            handle.wait()

    half = ring(ranks, SIZE) / 2
    cases = {
        "all_reduce": (partial(dist.all_reduce, whole), 2 * half),
        "all_gather": (partial(dist.all_gather_single, whole, piece), half),
        "reduce_scatter": (partial(dist.reduce_scatter_single, piece, whole), half),
        "all_to_all": (partial(dist.all_to_all_single, other, whole), half),
        "broadcast": (partial(dist.broadcast, whole, 0), streamed),
        "reduce": (partial(dist.reduce, whole, 0), streamed),
        "gather": (partial(dist.gather, piece, pieces), rooted),
        "scatter": (partial(dist.scatter, piece, pieces), rooted),
        "send and recv": (pass_on, LATENCY + SIZE / BANDWIDTH),
        "two queued calls beside computing": (queue_and_compute, 4 * half),
    }
    return {name: (timed(work), model) for name, (work, model) in cases.items()}


def ddp_steps() -> dict[str, tuple[float, float]]:
    found = {}
    for buckets in (1, LAYERS):
        net = nn.Sequential()
        for _ in range(LAYERS):
            net.extend([nn.Linear(128, 128, bias=False), EmulatedCompute(FORWARD, BACKWARD)])
        size = LAYERS * 2**16 / buckets
        model = DDP(net, bucket_cap_mb=size / 2**20)
        filling, sending = LAYERS * BACKWARD / buckets, ring(dist.get_world_size(), size)
        expected = LAYERS * FORWARD + filling + sending + (buckets - 1) * max(filling, sending)
        taken = timed(lambda model=model: model(torch.ones(4, 128)).sum().backward())
        found[f"DDP step, {buckets} of {LAYERS} buckets"] = taken, expected
    return found


def two_nodes() -> dict[str, tuple[float, float]]:
    tensor = torch.ones(SIZE // 4)
    expected = ring(dist.get_world_size(), SIZE)
    return {"all_reduce over two nodes": (timed(partial(dist.all_reduce, tensor)), expected)}


def main() -> int:
    worst = 0.0
    for ranks in (2, 4, 8):
        rows = {}
        for fn in (calls, ddp_steps):
            rows |= launch(fn, world_size=ranks, link=LINK, quiet=True).results[0]
        nested = Link(LATENCY / 10, 10 * BANDWIDTH, between_nodes=LINK)
        rows |= launch(two_nodes, world_size=ranks, nodes=2, link=nested, quiet=True).results[0]
        for name, (taken, model) in rows.items():
            worst = max(worst, abs(off := taken / model - 1))
            times = f"{1000 * taken:6.1f} ms, model {1000 * model:6.1f} ms"
            print(f"{ranks} ranks, {name:34} {times} {off:+6.1%}", flush=True)
    print(
        f"worst: {worst:.1%}, target {TOLERANCE:.0%}: {'met' if worst <= TOLERANCE else 'MISSED'}"
    )
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
