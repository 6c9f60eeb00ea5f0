"""PyTorch's own torchrun agent, in a process that the fork server has forked.

The agent does all that it does under the command: it meets the other agents, watches its ranks,
and ends and restarts them. Only the start of a rank differs. The agent has threads, so it can't
fork safely. Before it has any, it forks a template process, which forks each rank and hands it
over to the agent as a child.
"""

import os
import pickle
import subprocess
import sys
import sysconfig
import time
import traceback
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil
import torch.distributed.run
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

from ddplab.instrument import elastic
from ddplab.launcher import interpreter, processes
from ddplab.torchrun import forked_script, plugins
from ddplab.torchrun.agents import AgentSpec

_POLL_SECONDS = 0.02
_INSTALLED = sysconfig.get_paths().values()


def _python_path() -> list[str]:
    """The folders that PYTHONPATH puts on `sys.path`."""
    value = os.environ.get("PYTHONPATH")
    return [os.path.abspath(entry) for entry in value.split(os.pathsep)] if value else []


def run(folder: Path, node: int, log_fd: int) -> NoReturn:
    """The entry point of an agent that the fork server has just forked."""
    status = 1
    try:
        interpreter.redirect_output(log_fd, log_fd)
        processes.adopt_orphans()
        _run_agent(pickle.loads((folder / AgentSpec.FILE).read_bytes()))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            processes.kill_tree(psutil.Process().children())
        finally:
            os._exit(status)  # never unwind into the fork server's code


def _run_agent(spec: AgentSpec) -> None:
    # The fork server's own PYTHONPATH may be older than the caller's.
    stale = _python_path()
    standard = [entry for entry in sys.path if entry not in stale or entry in _INSTALLED]
    interpreter.start_afresh(spec.environment, spec.cwd, standard, ["torchrun", *spec.arguments])
    sys.path[:] = path = list(dict.fromkeys([*_python_path(), *standard]))
    template = _fork_template(path)

    def start_rank(command: Sequence[str], env: dict[str, str], out: str, err: str) -> _Rank:
        _python, _unbuffered, *argv = command
        template.send((argv, env, out, err))
        return _Rank(template.recv())

    elastic.replace_rank_start(start_rank)
    elastic.speed_up_rendezvous(_POLL_SECONDS)
    # torchrun looked for rendezvous plugins when the fork server imported it.
    rendezvous_handler_registry.register("loopback", plugins.loopback())
    torch.distributed.run.main(spec.arguments)


class _Rank:
    """A child process, with the part of `subprocess.Popen`'s interface that the agent uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            if ended:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"rank process {self.pid}", timeout)
            time.sleep(0.002)
        return code


def _fork_template(path: list[str]) -> Connection:
    """Start the template process. It answers each request for a rank with that rank's pid."""
    ours, theirs = Pipe()
    agent = os.getpid()
    if os.fork():
        theirs.close()
        return ours
    try:
        ours.close()
        while True:
            request = theirs.recv()
            if intermediate := os.fork():
                os.waitpid(intermediate, 0)
                continue
            # The intermediate process exits at once, and so the agent adopts the rank.
            intermediate = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == intermediate:
                time.sleep(0.0005)
            _run_rank(theirs, agent, path, *request)
    except EOFError:  # the agent is gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _run_rank(
    connection: Connection,
    agent: int,
    path: list[str],
    argv: list[str],
    environment: dict[str, str],
    stdout: str,
    stderr: str,
) -> NoReturn:
    processes.die_with_parent()
    if os.getppid() != agent:
        os._exit(1)
    os.setsid()  # the agent signals a rank's whole process group
    with connection:
        connection.send(os.getpid())
    interpreter.redirect_output(os.open(stdout, os.O_WRONLY), os.open(stderr, os.O_WRONLY))
    script = argv[0]
    folder = [] if environment.get("PYTHONSAFEPATH") else [str(Path(script).resolve().parent)]
    interpreter.start_afresh(environment, os.getcwd(), [*folder, *path], argv)
    forked_script.run(script)
