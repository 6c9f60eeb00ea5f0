"""The warm server: it imports PyTorch once, then forks fresh ranks on request.

It never computes and never touches CUDA, which is what makes forking it safe. When its socket
closes, for whatever reason, it ends every rank and exits.
"""

import contextlib
import gc
import importlib
import os
import shutil
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from ddplab.launcher import processes
from ddplab.launcher.spec import LaunchFolder


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    processes.adopt_orphans()
    _preload()
    launches: dict[Path, list[int]] = {}
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            connection.send("ready")
            _serve(connection, launches)
    finally:
        for path, pids in launches.items():
            _end(pids)
            shutil.rmtree(path, ignore_errors=True)
    os._exit(0)  # an orderly shutdown of PyTorch takes a second and has nothing to save


def _preload() -> None:
    # A collection would write to every object, and so unshare the pages that ranks inherit.
    gc.disable()
    from ddplab.instrument import torch_private

    importlib.import_module("ddplab.launcher.worker")
    for module in torch_private.LAZY_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _serve(connection: Connection, launches: dict[Path, list[int]]) -> None:
    while True:
        request, path, world_size = connection.recv()
        if request == "start":
            pids = launches[path] = []
            for rank in range(world_size):
                pids.append(_fork(connection, LaunchFolder(path), rank))
            connection.send(pids)
        else:
            connection.send(_end(launches.pop(path)))


def _fork(connection: Connection, folder: LaunchFolder, rank: int) -> int:
    from ddplab.launcher.worker import run

    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        message, pipes, _, _ = socket.recv_fds(channel, 1, 2)
    if not message:
        raise EOFError
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        connection.close()
        run(folder, rank, *pipes)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.setpgid(pid, pid)  # on both sides, so that the group exists whichever runs first
    for fd in pipes:
        os.close(fd)
    return pid


def _end(pids: list[int]) -> list[int]:
    for pid in pids:
        processes.kill_group(pid)
    return [processes.reap_group(pid) for pid in pids]
