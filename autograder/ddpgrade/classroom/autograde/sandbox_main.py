"""The first process in a submission's sandbox. It is started as a script.

It forks the kernel. When the judge first asks for ranks, it ends the kernel and becomes the rank
host.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn


def _limit(memory: int, disk: int, tasks: int) -> None:
    """Hard limits, for what grows faster than the grader polls. Children inherit them."""
    if sys.platform != "linux":
        return
    import resource

    limits = {resource.RLIMIT_DATA: memory, resource.RLIMIT_FSIZE: disk, resource.RLIMIT_CORE: 0}
    if tasks:
        limits[resource.RLIMIT_NPROC] = tasks
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))


def _preload(exercises: list[str]) -> None:
    """Import PyTorch and the checks once, for the kernel and the ranks, which are forked."""
    from ddplab.launcher import forkserver

    forkserver.preload()
    from ddpgrade.checking.registry import find

    for exercise in exercises:
        with contextlib.suppress(Exception):  # the judge reports it
            find(exercise)


def _run_kernel(inbox: Path, warm: bool) -> NoReturn:
    from ddpgrade.classroom.autograde import grading_kernel
    from ddplab.launcher import forked

    try:
        os.environ["JPY_PARENT_PID"] = str(os.getppid())  # it exits if that process is killed
        if warm:
            forked.warm_up(from_this_process=True)
        grading_kernel.serve(inbox)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait_for_first_request(listener: socket.socket, kernel: int) -> Connection:
    """End as the kernel did if it ends first, since the grader watches only this process."""
    # Without a sandbox, nothing else ends us if the grader is killed before it has connected.
    parent = int(os.environ.get("DDPGRADE_GRADER", os.getppid()))

    def wait_for(channel: socket.socket) -> None:
        while not select.select([channel], [], [], 0.1)[0]:
            if os.getppid() != parent:
                os.kill(kernel, signal.SIGKILL)
            ended, status = os.waitpid(kernel, os.WNOHANG)
            if ended:
                os._exit(128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else 1)

    wait_for(listener)
    grader, _ = listener.accept()
    listener.close()
    wait_for(grader)
    return Connection(grader.detach())


def main() -> None:
    inbox, scratch, memory, disk, tasks, *exercises = sys.argv[1:]
    shutil.copytree(Path(inbox, "files"), scratch, dirs_exist_ok=True)
    os.chdir(scratch)
    _limit(int(memory), int(disk), int(tasks))

    import psutil

    from ddpgrade.classroom.autograde import rank_host
    from ddplab.launcher import forked, processes

    warm = bool(exercises) and sys.platform == "linux"  # elsewhere it isn't safe to fork PyTorch
    if warm:
        _preload(exercises)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(Path(inbox, rank_host.SOCKET)))
    listener.listen()
    if not (kernel := os.fork()):
        listener.close()
        _run_kernel(Path(inbox), warm)
    try:
        if warm:
            forked.warm_up(from_this_process=True)
        connection = _wait_for_first_request(listener, kernel)
        processes.kill_tree([psutil.Process(kernel)])
        os.waitpid(kernel, 0)
        with contextlib.suppress(EOFError, ConnectionError):
            rank_host.serve(connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
