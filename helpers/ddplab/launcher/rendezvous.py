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

HOST = "127.0.0.1"

_served: list[dist.Store] = []  # a store serves for as long as it is held


class LoopbackStore:
    """A rank's way to the store of its launch, which one rank has to `serve`."""

    def __init__(self, folder: LaunchFolder, serve: bool) -> None:
        self._folder = folder
        self._attempts = itertools.count()
        if serve:
            _serve(folder)

    def port(self) -> str:
        while not self._folder.port.exists():
            time.sleep(0.0005)
        return self._folder.port.read_text()

    def connect(self, proceed: Callable[[int], dist.Store], host: str = HOST) -> dist.Store:
        """The store for one `init_process_group`. `proceed(port)` is PyTorch's own connecting."""
        port = self.port()
        # From torch 2.14, rank 0 serves a store of its own unless these name the one it is given.
        with _environment(MASTER_ADDR=host, MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="True"):
            store = proceed(int(port))
        # Without a fresh prefix, a second group would read the first one's addresses.
        return dist.PrefixStore(f"attempt{next(self._attempts)}", store)


def prepare(folder: LaunchFolder, rank: Rank, is_script: bool) -> None:
    """Make `init_process_group` work in this rank, as many times as it is called."""
    store = LoopbackStore(folder, serve=rank == 0)
    # A script that names torchrun's port works there, and so it must here.
    ports = {"29500", os.environ.get("MASTER_PORT")} if is_script else set()
    os.environ["MASTER_PORT"] = store.port()
    ports.add(store.port())

    def connect(host: str, port: int, proceed: Callable[[int], dist.Store]) -> dist.Store:
        if host not in (HOST, "localhost") or str(port) not in ports:
            error = ValueError(
                "init_process_group was pointed at an address where no store is listening, and "
                "would wait there for 30 minutes. The launcher sets MASTER_ADDR and MASTER_PORT; "
                "use them as they are."
            )
            raise Refusal("no-store").attach(error)
        return store.connect(proceed, host)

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
