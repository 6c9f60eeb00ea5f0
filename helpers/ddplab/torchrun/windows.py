"""What torchrun's agent and its ranks need in order to work on Windows.

A stock rank can't connect to the agent's store there. And the stock agent stops a rank with Ctrl-C,
which goes to every process of the console, the agent and the caller included.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence

import psutil

from ddplab.instrument import elastic
from ddplab.launcher import processes
from ddplab.recording.as_main import hide_our_frames, run_as_main


def adapt_agent() -> None:
    """In an agent: start each rank through `run_script`, and stop it by killing it."""
    processes.adopt_orphans()
    elastic.replace_rank_start(_start_rank)


class _RankProcess(subprocess.Popen[bytes]):
    def send_signal(self, sig: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes.kill_tree([psutil.Process(self.pid)])


def _start_rank(
    command: Sequence[str], environment: dict[str, str], stdout: str, stderr: str
) -> _RankProcess:
    python, unbuffered, *script_and_args = command
    _, *entry = processes.python_running(f"{__name__}:run_script", *script_and_args)
    # The logs are read as UTF-8, and Windows would write them in the user's code page.
    environment = environment | {"PYTHONIOENCODING": "utf-8"}
    with open(stdout, "wb") as out, open(stderr, "wb") as err:
        return _RankProcess([python, unbuffered, *entry], env=environment, stdout=out, stderr=err)


def run_script() -> None:
    """In a rank: do what `python SCRIPT ARGS` does, with a store that it can connect to."""
    elastic.connect_without_libuv()
    script, *args = sys.argv[1:]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))  # which `-P` leaves out
    try:
        run_as_main(script, False, args)
    except Exception:
        hide_our_frames()
        raise
