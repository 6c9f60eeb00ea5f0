"""The watchdog: a small process that spawns one rank, and kills it when its own stdin closes.

The rank can't watch for that itself: a thread never runs while compiled code holds the GIL.
The first line on stdin names the launch's folder and the rank. A spare waits long for that line.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from ddplab.launcher import processes
from ddplab.launcher.spec import LaunchFolder


def main() -> None:
    processes.adopt_orphans()
    child = subprocess.Popen(
        processes.python_running(sys.argv[1]),
        stdin=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    )
    for stream in (1, 2):  # the pipes must end with the rank
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    assert child.stdin
    asked = b""
    if assignment := sys.stdin.buffer.readline():
        with contextlib.suppress(OSError), child.stdin:  # the caller learns of a death by itself
            child.stdin.write(assignment)
        asked = sys.stdin.buffer.read(1)
    with contextlib.suppress(psutil.NoSuchProcess):  # Windows keeps no zombies
        processes.kill_tree([psutil.Process(child.pid)])
    code = child.wait()
    if sys.platform == "linux":
        processes.end_children()  # the orphans that it adopted
    if assignment:
        path, rank = json.loads(assignment)
        if asked:
            LaunchFolder(Path(path)).exit_code(rank).write_text(str(code))
        else:  # the caller is dead
            shutil.rmtree(path, ignore_errors=True)
    os._exit(0)
