"""Starting a job's torchrun agents, waiting for them, and ending all that they started."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import psutil

from ddplab.launcher.forked import ForkedProcesses
from ddplab.launcher.processes import kill_tree, out_of_reach_of_ctrl_c

_POLL_SECONDS = 0.02
_TRACE_SECONDS = 0.1


@dataclass(frozen=True)
class AgentSpec:
    """The arguments of the torchrun command, and the surroundings that it runs in."""

    FILE: ClassVar[str] = "agent-spec"

    arguments: list[str]
    environment: dict[str, str]
    cwd: str


class SpawnedAgents:
    """Agents that are the stock command, whose ranks are fresh interpreters."""

    def __init__(self) -> None:
        self.parent = os.getpid()
        self.processes: list[psutil.Popen] = []

    def start(self, spec: AgentSpec, log_fds: list[int]) -> None:
        for fd in log_fds:
            agent = psutil.Popen(
                [sys.executable, "-P", "-m", "torch.distributed.run", *spec.arguments],
                env=spec.environment,
                cwd=spec.cwd,
                stdin=subprocess.DEVNULL,
                stdout=fd,
                stderr=fd,
                **out_of_reach_of_ctrl_c(),
            )
            self.processes.append(agent)

    def poll(self) -> list[int | None]:
        return [agent.poll() for agent in self.processes]

    def reap(self) -> None:
        for agent in self.processes:
            agent.wait()


class ForkedAgents:
    """Agents that the fork server forks, whose ranks are forked too: see `forked_agent`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._forked = ForkedProcesses("ddplab.torchrun.forked_agent", folder, whole_trees=True)
        self.parent = self._forked.server.process.pid
        self.processes: list[psutil.Process] = []
        self._codes: list[int | None] = []

    def start(self, spec: AgentSpec, log_fds: list[int]) -> None:
        (self._folder / AgentSpec.FILE).write_bytes(pickle.dumps(spec))
        self._forked.start([[fd] for fd in log_fds])
        self.processes = [psutil.Process(pid) for pid in self._forked.pids]
        self._codes = [None] * len(self.processes)

    def poll(self) -> list[int | None]:
        # An interrupt in the middle of a request ends the fork server, which then deletes the
        # job's output. So it is asked only for the exit code of an agent that has ended.
        agents = zip(self.processes, self._codes, strict=True)
        if any(code is None and _has_ended(agent) for agent, code in agents):
            self._codes = self._forked.poll()
        return self._codes

    def reap(self) -> None:
        self._forked.stop()


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_agents(
    agents: SpawnedAgents | ForkedAgents, spec: AgentSpec, logs: list[Path], timeout: float
) -> bool | None:
    """Run an agent for each log, and return whether all succeeded, or None if time ran out.

    However it ends, no process of the job is left.
    """
    descendants: set[psutil.Process] = set()  # remembered, as an orphan can't be traced later
    traced = time.monotonic()
    deadline = traced + timeout
    try:
        with contextlib.ExitStack() as files:
            agents.start(spec, [files.enter_context(log.open("wb")).fileno() for log in logs])
        while (now := time.monotonic()) < deadline:
            codes = agents.poll()
            if any(codes):
                return False
            if None not in codes:
                return True
            if now > traced + _TRACE_SECONDS:
                traced = now
                for agent in agents.processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendants.update(agent.children(recursive=True))
            time.sleep(_POLL_SECONDS)
        return None
    finally:
        kill_tree([*agents.processes, *descendants])
        agents.reap()
