"""How a launch's ranks find each other: a store that rank 0 serves, on loopback only."""

import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ddplab.instrument import torch_private
from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.events import Rank, Refusal

_served: list[dist.Store] = []  # a store serves for as long as it is held


def prepare(folder: LaunchFolder, rank: Rank, is_script: bool) -> None:
    """Make `init_process_group` work in this rank, as many times as it is called."""
    if rank == 0:
        _serve(folder)
    while not folder.port.exists():
        time.sleep(0.0005)
    os.environ["MASTER_PORT"] = served_port = folder.port.read_text()
    attempts = itertools.count()
    # A script that names torchrun's default port works there, and so it must here.
    ports = (served_port, "29500") if is_script else (served_port,)

    def connect(host: str, port: int, proceed: Callable[[int], dist.Store]) -> dist.Store:
        if host not in ("127.0.0.1", "localhost") or str(port) not in ports:
            error = ValueError(
                "init_process_group was pointed at an address where no store is listening, and "
                "would wait there for 30 minutes. The launcher sets MASTER_ADDR and MASTER_PORT; "
                "use them as they are."
            )
            raise Refusal("no-store").attach(error)
        # From torch 2.14, rank 0 serves a store of its own unless these name the one it is given.
        with _environment(MASTER_ADDR=host, MASTER_PORT=served_port):
            store = proceed(int(served_port))
        # Without a fresh prefix, a second group would read the first one's addresses.
        return dist.PrefixStore(f"attempt{next(attempts)}", store)

    torch_private.intercept_store_connection(connect)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _serve(folder: LaunchFolder) -> None:
    # Left to itself TCPStore listens on every interface, so it gets a socket that is bound.
    listener = socket.create_server(("127.0.0.1", 0), backlog=128)
    port = listener.getsockname()[1]
    draft = folder.port.with_suffix(".draft")
    draft.write_text(str(port))
    draft.replace(folder.port)
    fd = listener.detach()
    _served.append(
        dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=fd
        )
    )
