"""The watchdog: a small process that spawns one rank, and kills it when its own stdin closes.

The rank can't watch for that itself: a thread never runs while compiled code holds the GIL.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from ddplab.launcher import processes
from ddplab.launcher.spec import LaunchFolder


def main() -> None:
    path, rank = sys.argv[1:]
    processes.adopt_orphans()
    child = subprocess.Popen(
        processes.python_running("ddplab.launcher.worker:run_spawned", path, rank),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    for stream in (1, 2):  # the pipes must end with the rank
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    asked = sys.stdin.buffer.read(1)
    processes.kill_tree([psutil.Process(child.pid)])
    code = child.wait()
    if sys.platform == "linux":
        processes.end_children()  # the orphans that it adopted
    if asked:
        LaunchFolder(Path(path)).exit_code(int(rank)).write_text(str(code))
    else:  # the caller is dead
        shutil.rmtree(path, ignore_errors=True)
    os._exit(0)
