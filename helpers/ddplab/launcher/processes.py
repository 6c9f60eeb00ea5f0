"""Starting interpreters, and killing and reaping processes so that none outlives its launch."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from ddplab.launcher import windows_job

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 5
_ROUNDS_OF_KILLING = 10


def python_running(function: str, *args: str) -> list[str]:
    """The command that calls one of our functions, named as "module:function", in a new Python.

    `-P` keeps this folder off the path, where a module of ours could hide one of Python's.
    """
    return [sys.executable, "-P", str(Path(__file__).with_name("entry.py")), function, *args]


def without_venv_launcher(
    command: list[str], environment: Mapping[str, str]
) -> tuple[list[str], Mapping[str, str]]:
    """The same command and environment, for a Python that alone holds its stdout and stderr.

    On Windows a venv's python.exe runs the real one as its child, and keeps both open meanwhile.
    """
    real = getattr(sys, "_base_executable", sys.executable)
    if sys.platform != "win32" or real == sys.executable:
        return command, environment
    return [real, *command[1:]], {**environment, "__PYVENV_LAUNCHER__": sys.executable}


def out_of_reach_of_ctrl_c() -> dict[str, Any]:
    """`Popen`'s options for a process that an interrupt of its caller must not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def die_with_parent() -> None:
    """On Linux, have this process killed when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, 9)


def adopt_orphans() -> None:
    """Keep hold of any descendant whose own parent dies.

    On Linux this process becomes its parent. On Windows it ends when this process does.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    windows_job.end_descendants_with_this_process()


def stop_preempting() -> None:
    """Keep this thread, and those that it starts, from interrupting another when they wake.

    Where ranks outnumber cores, that nearly halves the time of a small gloo collective. A policy
    that the user chose is left alone.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may refuse
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def kill_tree(processes: Iterable[psutil.Process]) -> None:
    """Kill these processes, their descendants and the process groups that they lead.

    It returns when the processes and their descendants are dead, and leaves the reaping to their
    parents. One that has already ended is skipped, even if another process now has its pid.
    """
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.suspend()  # so that it starts nothing while its children are being killed
            try:
                kill_tree(process.children())
            finally:
                kill_group(process.pid)  # an orphan is in no tree, but stays in its group
                process.kill()
            deadline = time.monotonic() + _SECONDS_TO_DIE
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)


def kill_group(pid: int) -> None:
    """Send SIGKILL to the process group that `pid` leads, if there is one."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def reap_group(pid: int) -> int:
    """Wait until the killed group is gone, and return its leader's exit code."""
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    return code


def end_children(keep: Container[int] = ()) -> None:
    """Kill and reap this process's children, adopted ones included, except the pids in `keep`."""
    for _ in range(_ROUNDS_OF_KILLING):  # one that ends meanwhile leaves its own children to us
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return  # there are none, and the search of all processes is saved
        if not (
            strays := [child for child in psutil.Process().children() if child.pid not in keep]
        ):
            return
        kill_tree(strays)
        reap_children(keep)


def zombie_code(pid: int) -> int | None:
    """On Linux, the exit code of a process that has ended and that its parent has yet to reap."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] == b"Z":
            return os.waitstatus_to_exitcode(int(fields[49]))
    return None


def reap_children(keep: Container[int] = ()) -> None:
    """Reap this process's dead children, adopted ones included, except the pids in `keep`."""
    for child in psutil.Process().children():
        if child.pid not in keep:
            with contextlib.suppress(psutil.Error):
                child.wait(0)
