"""Run a script under the real torchrun, from a notebook, listening on loopback only.

Stock torchrun serves its stores on every interface, whatever address it is given. Here the agents
meet through a file, and a rendezvous plugin (in `plugins`) serves the ranks' store.
"""

import contextlib
import itertools
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ddplab.display import brief_interrupts, labelled, show_error, show_note, show_output
from ddplab.launcher import placement
from ddplab.launcher.arguments import choose_start_method
from ddplab.launcher.output import Output
from ddplab.torchrun.agents import AgentSpec, ForkedAgents, SpawnedAgents, run_agents

LOOPBACK = "127.0.0.1"
START_METHOD_VARIABLE = "DDPLAB_TORCHRUN_START_METHOD"

_ERROR_LINES_SHOWN = 12
_ENTRY_POINTS = """\
[torchrun.handlers]
loopback = ddplab.torchrun.plugins:loopback
[torchrun.logs_specs]
by_rank = ddplab.torchrun.plugins:LogsByRank
"""


@dataclass(frozen=True)
class Attempt:
    """One start of all the ranks: what each wrote to stdout, and to stderr."""

    output: list[str]
    errors: list[str]


@dataclass(frozen=True, repr=False)
class TorchrunJob:
    """What a job wrote: an attempt for the start and for each restart, and each agent's log."""

    attempts: list[Attempt]
    agent_logs: list[str]

    def _ipython_display_(self) -> None:
        """Display nothing in a notebook, where `torchrun` has already shown the output."""


class TorchrunError(RuntimeError):
    """The job failed or ran out of time. `job` holds everything that it wrote."""

    def __init__(self, cause: str, job: TorchrunJob) -> None:
        errors = job.attempts[-1].errors if job.attempts else []
        evidence = labelled([text.splitlines()[-_ERROR_LINES_SHOWN:] for text in errors])
        from_agent = max(job.agent_logs, key=len).splitlines()[-2 * _ERROR_LINES_SHOWN :]
        super().__init__("\n".join([cause, *(evidence or from_agent)]))
        self.job = job

    def _render_traceback_(self) -> list[str]:
        return show_error(f"TorchrunError: {self}")


class TorchrunTimeout(TorchrunError):
    """The job ran out of time."""


@brief_interrupts()
def torchrun(
    script: str | os.PathLike[str],
    *args: object,
    nproc_per_node: int = 2,
    nnodes: int = 1,
    max_restarts: int = 0,
    timeout: float = 120,
    quiet: bool = False,
    start_method: Literal["fork", "spawn"] | None = None,
) -> TorchrunJob:
    """Do what `torchrun --nproc-per-node N script args` does, on the CPU, and wait for it.

    Each of the `nnodes` is an agent of its own on this machine. The ranks' stdout is shown in
    rank order at the end, unless `quiet`. A failure, or `timeout` seconds, raises `TorchrunError`.

    On Linux the agents and ranks are forked from a process that has PyTorch loaded. Elsewhere, or
    with `start_method="spawn"`, it runs the stock command, whose fresh interpreters take seconds.
    The environment variable DDPLAB_TORCHRUN_START_METHOD changes the default.
    """
    if not Path(script).is_file():
        raise FileNotFoundError(f"There is no script {os.fspath(script)!r}.")
    if min(nproc_per_node, nnodes) < 1 or max_restarts < 0 or not timeout > 0:
        raise ValueError(
            "nproc_per_node, nnodes and timeout must be positive, and max_restarts not negative."
        )
    method = choose_start_method(start_method or os.environ.get(START_METHOD_VARIABLE) or None)
    with tempfile.TemporaryDirectory(prefix="ddplab-", ignore_cleanup_errors=True) as path:
        folder = Path(path).absolute()
        agents = ForkedAgents(folder) if method == "fork" else SpawnedAgents()
        options = [
            f"--nproc-per-node={nproc_per_node}",
            f"--nnodes={nnodes}",
            f"--max-restarts={max_restarts}",
            "--rdzv-backend=loopback",
            f"--rdzv-endpoint={folder / 'rendezvous'}",
            f"--rdzv-conf=store_type=file,parent={agents.parent}",
            f"--local-addr={LOOPBACK}",
            "--logs-specs=by_rank",
            f"--log-dir={folder}",
        ]
        command = [*options, os.path.abspath(script), *map(str, args)]
        spec = AgentSpec(command, _environment(folder), os.getcwd())
        logs = [folder / f"agent-{node}.log" for node in range(nnodes)]
        try:
            succeeded = run_agents(agents, spec, logs, timeout)
        finally:  # what was printed before an interrupt is worth seeing too
            job = TorchrunJob(_attempts(folder, nnodes * nproc_per_node), list(map(_read, logs)))
            if not quiet:
                _show(job)
    if succeeded is None:
        raise TorchrunTimeout(f"torchrun was stopped after {round(timeout, 1):g} seconds.", job)
    if not succeeded:
        raise TorchrunError("The script failed under torchrun.", job)
    return job


def _environment(folder: Path) -> dict[str, str]:
    # The plugins are declared for this job alone, so that a plain torchrun never loads them.
    declaration = folder / "plugins" / "ddplab_torchrun-0.dist-info"
    declaration.mkdir(parents=True)
    (declaration / "METADATA").write_text("Name: ddplab-torchrun\nVersion: 0\n")
    (declaration / "entry_points.txt").write_text(_ENTRY_POINTS)
    # A launched rank's settings; the agent overwrites those that say which rank it is.
    inherited = placement.environment(rank=0, world_size=1, nodes=1, gpus=[])
    paths = [str(declaration.parent), *filter(None, [inherited.get("PYTHONPATH")])]
    return {
        # torchrun reads options from PET_ variables, and PET_STANDALONE would replace ours.
        **{name: value for name, value in inherited.items() if not name.startswith("PET_")},
        "PYTHONPATH": os.pathsep.join(paths),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }


def log_file(folder: Path, attempt: int, rank: int, stream: str) -> Path:
    return folder / f"attempt-{attempt}-rank-{rank}.{stream}"


def _attempts(folder: Path, world_size: int) -> list[Attempt]:
    attempts = []
    for attempt in itertools.count():
        out, err = (
            [log_file(folder, attempt, rank, stream) for rank in range(world_size)]
            for stream in ("out", "err")
        )
        if not any(file.exists() for file in out):
            break
        attempts.append(Attempt(list(map(_read, out)), list(map(_read, err))))
    return attempts


def _read(path: Path) -> str:
    kept = Output()
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while chunk := file.read(1 << 20):
            kept.add(chunk)
    return "\n".join(kept.lines())


def _show(job: TorchrunJob) -> None:
    for restart, attempt in enumerate(job.attempts):
        if restart:
            show_note(f"torchrun restarted every rank (restart {restart})")
        show_output([text.splitlines() for text in attempt.output])
