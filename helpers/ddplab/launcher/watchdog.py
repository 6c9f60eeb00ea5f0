"""A small process that starts one rank as a fresh interpreter, and ends it when stdin closes.

The rank can't watch for that itself: a thread never runs while compiled code holds the GIL.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ddplab.launcher import processes
from ddplab.launcher.job import Folder


def main() -> None:
    path, rank = sys.argv[1:]
    processes.adopt_orphans()
    child = subprocess.Popen(
        processes.python_running("ddplab.launcher.worker", path, rank),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    for stream in (1, 2):  # the pipes must end with the rank
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    asked = sys.stdin.buffer.read(1)
    code = _end(child)
    if asked:
        Folder(Path(path)).exit_code(int(rank)).write_text(str(code))
    else:  # the caller is dead
        shutil.rmtree(path, ignore_errors=True)
    os._exit(0)


def _end(child: "subprocess.Popen[bytes]") -> int:
    if sys.platform != "win32":
        processes.kill_group(child.pid)
        return processes.reap_group(child.pid)
    import psutil

    with contextlib.suppress(psutil.Error):
        for worker in psutil.Process(child.pid).children(recursive=True):
            worker.kill()
    child.kill()
    return child.wait()
