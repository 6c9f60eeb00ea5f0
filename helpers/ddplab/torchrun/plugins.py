"""What `ddplab.torchrun` plugs into torchrun's agent, through torchrun's own entry points."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from ddplab.launcher.processes import kill_tree
from ddplab.launcher.rendezvous import listen, store_on
from ddplab.torchrun import LOOPBACK, log_file, windows


class LoopbackRendezvous(DynamicRendezvousHandler):
    """The c10d rendezvous, except that the ranks' store listens on loopback only.

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE keeps the base class from serving a store of its own.
    """

    @property
    def use_agent_store(self) -> bool:
        return True  # or rank 0 would serve one, on every interface

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        met = super().next_rendezvous()
        if met.rank == 0:
            # A new store each round, so that restarted ranks can't read dead ranks' addresses.
            self.served = store_on(listen())
            met.store.set("loopback_port", str(self.served.port))
        address = rendezvous.RendezvousStoreInfo(LOOPBACK, int(met.store.get("loopback_port")))
        return rendezvous.RendezvousInfo(met.store, met.rank, met.world_size, address)


def loopback() -> Callable[[rendezvous.RendezvousParameters], rendezvous.RendezvousHandler]:
    """`--rdzv-backend=loopback`."""
    return _create_handler


def _create_handler(params: rendezvous.RendezvousParameters) -> rendezvous.RendezvousHandler:
    if sys.platform == "win32":
        windows.adapt_agent()
    threading.Thread(target=_end_with, args=(int(params.config["parent"]),), daemon=True).start()
    backend, store = create_backend(params)
    handler = LoopbackRendezvous.from_backend(
        params.run_id, store, backend, params.min_nodes, params.max_nodes, params.local_addr
    )
    # torchrun refuses a handler that answers to another name than the one it asked for.
    handler.get_backend = lambda: params.backend
    return handler


def _end_with(parent: int) -> None:
    """End this agent and its ranks when its parent dies, since a killed kernel can't."""
    if sys.platform == "win32":  # where an orphan isn't given a new parent
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(0.1)
    kill_tree(psutil.Process().children())
    os._exit(1)


class LogsByRank(DefaultLogsSpecs):
    """`--logs-specs=by_rank`: files named by attempt and global rank, whichever agent wrote them.

    torchrun's own are named by local rank, and by a count of restarts that differs among agents.
    """

    attempt = 0

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        destination = super().reify(envs)
        for local_rank, env in envs.items():
            place = Path(self.root_log_dir), self.attempt, int(env["RANK"])
            destination.stdouts[local_rank] = str(log_file(*place, "out"))
            destination.stderrs[local_rank] = str(log_file(*place, "err"))
        self.attempt += 1
        return destination
