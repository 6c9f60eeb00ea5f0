"""The fork server: a process that imports PyTorch once, and forks ranks and agents on request.

It never computes and never touches CUDA, which is what makes forking it safe. When its socket
closes, for whatever reason, it ends all that it has forked, and exits. `forked` is its client.
"""

import contextlib
import gc
import importlib
import os
import shutil
import socket
import sys
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from ddplab.launcher import preloading, processes


@dataclass(frozen=True)
class _Children:
    """The processes that were forked for one request."""

    whole_trees: bool
    pids: list[int] = field(default_factory=list)


def main() -> None:
    run(Connection(int(sys.argv[1])))


def run(connection: Connection) -> NoReturn:
    processes.adopt_orphans()
    preload()
    running: dict[Path, _Children] = {}  # by their temporary folder
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            connection.send("ready")
            _serve(connection, running)
    finally:
        for folder in list(running):
            _stop(running, folder)
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # an orderly shutdown of PyTorch takes a second and has nothing to save


def preload() -> None:
    preloading.preload("ddplab.launcher.worker")


def _serve(connection: Connection, running: dict[Path, _Children]) -> None:
    while True:
        match connection.recv():
            case "start", folder, [module, *others], count, whole_trees:
                for name in {module, *others} - sys.modules.keys():
                    with contextlib.suppress(Exception):  # each child tries again, and reports it
                        importlib.import_module(name)
                    gc.freeze()
                children = running[folder] = _Children(whole_trees)
                for index in range(count):
                    children.pids.append(_fork(connection, module, folder, index))
                connection.send(children.pids)
            case "poll", folder:
                connection.send([_exit_code(pid) for pid in running[folder].pids])
            case "stop", folder:
                connection.send(_stop(running, folder))


def _fork(connection: Connection, module: str, folder: Path, index: int) -> int:
    """Fork a process that calls the module's `run(folder, index, *descriptors)`."""
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        message, fds, _, _ = socket.recv_fds(channel, 1, 2)
    if not message:
        raise EOFError
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            connection.close()
            importlib.import_module(module).run(folder, index, *fds)
        except BaseException:
            os.write(fds[-1], traceback.format_exc().encode())
        finally:
            os._exit(1)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.setpgid(pid, pid)  # on both sides, so that the group exists whichever runs first
    for fd in fds:
        os.close(fd)
    return pid


def _exit_code(pid: int) -> int | None:
    """None while the child runs. It is left unreaped, so that no other process gets its pid."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _stop(running: dict[Path, _Children], folder: Path) -> list[int]:
    children = running.pop(folder)
    if children.whole_trees:
        processes.kill_tree(map(psutil.Process, children.pids))
    for pid in children.pids:
        processes.kill_group(pid)
    codes = [processes.reap_group(pid) for pid in children.pids]
    others = {pid for other in running.values() for pid in other.pids}
    if any(other.whole_trees for other in running.values()):
        processes.reap_children(keep=others)  # an orphan may be theirs, and goes when they do
    else:
        processes.end_children(keep=others)  # those that left their rank's group, as by setsid
    return codes
