"""How a launch's ranks find each other: a store that rank 0 serves, on loopback only."""

import itertools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ddplab.instrument import elastic, torch_private
from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.events import Rank, Refusal

HOST = "127.0.0.1"
_STORE_HAS_LIBUV = sys.platform != "win32"

_served: list[dist.Store] = []  # a store serves for as long as it is held


class LoopbackStore:
    """A rank's way to the store of its launch, which one rank has to `serve`."""

    def __init__(self, folder: LaunchFolder, serve: bool) -> None:
        self._folder = folder
        self._attempts = itertools.count()
        if serve:
            _serve(folder)

    def port(self) -> str:
        while True:
            # On Windows, a file can't be opened while it is being renamed.
            with suppress(FileNotFoundError, PermissionError):
                return self._folder.port.read_text()
            time.sleep(0.0005)

    def connect(self, proceed: Callable[[int], dist.Store], host: str = HOST) -> dist.Store:
        """The store for one `init_process_group`. `proceed(port)` is PyTorch's own connecting."""
        port = self.port()
        # From torch 2.14, rank 0 serves a store of its own unless these name the one it is given.
        with _environment(MASTER_ADDR=host, MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="True"):
            store = proceed(int(port))
        # Without a fresh prefix, a second group would read the first one's addresses.
        return dist.PrefixStore(f"attempt{next(self._attempts)}", store)


def wait_for_all(folder: LaunchFolder, rank: Rank) -> None:
    """Start together, as forked ranks do, so that a group with a short timeout can be formed."""
    arrivals = [folder.path / f"arrived{each}" for each in range(folder.load().world_size)]
    arrivals[rank].touch()
    while not all(file.exists() for file in arrivals):
        time.sleep(0.005)


def prepare(folder: LaunchFolder, rank: Rank, is_script: bool) -> None:
    """Make `init_process_group` work in this rank, as many times as it is called."""
    if not _STORE_HAS_LIBUV:
        elastic.connect_without_libuv()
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
    listener = listen()
    draft = folder.port.with_suffix(".draft")
    draft.write_text(str(listener.getsockname()[1]))
    draft.replace(folder.port)
    _served.append(store_on(listener))


def listen() -> socket.socket:
    """A socket for a store, which left to itself would listen on every interface."""
    return socket.create_server((HOST, 0), backlog=128)


def store_on(listener: socket.socket) -> dist.TCPStore:
    """A store that takes over this socket, and serves for as long as it is held."""
    port = listener.getsockname()[1]
    return dist.TCPStore(
        HOST,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=_STORE_HAS_LIBUV,
    )
