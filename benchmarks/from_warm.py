"""Time the two launchers that fork their own caller, which must have loaded PyTorch and no more.

It prints their times as JSON on its last line. `launch.py` runs it.
"""

import importlib
import json
import os
import socket
import time
from collections.abc import Callable

import one_step
import torch.distributed as dist
from accelerate import notebook_launcher

from ddplab.instrument.torch_private import LAZY_MODULES


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def bare_fork() -> None:
    """The floor: no pickling, output, recording or result.

    The store's socket listens before the fork, so that no rank has to sleep and try again.
    """
    pids = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(2):
            if (pid := os.fork()) == 0:
                be_rank(rank, listener)
            pids.append(pid)
    if any([os.waitpid(pid, 0)[1] for pid in pids]):
        raise RuntimeError("A forked rank failed.")


def be_rank(rank: int, listener: socket.socket) -> None:
    try:
        store = dist.TCPStore(
            *listener.getsockname(),
            is_master=rank == 0,
            wait_for_workers=False,
            master_listen_fd=listener.fileno() if rank == 0 else None,
        )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        one_step.step()
        dist.barrier()
        os._exit(0)
    finally:
        os._exit(1)


def with_accelerate() -> None:
    notebook_launcher(one_step.join_and_step, num_processes=2, use_port=str(free_port()))


def times(work: Callable[[], None], count: int) -> list[float]:
    taken = []
    for _ in range(count + 1):
        began = time.perf_counter()
        work()
        taken.append(time.perf_counter() - began)
    return taken[1:]  # the first loads what is left to load


if __name__ == "__main__":
    for module in LAZY_MODULES:
        importlib.import_module(module)
    print(json.dumps({"fork": times(bare_fork, 10), "accelerate": times(with_accelerate, 3)}))
