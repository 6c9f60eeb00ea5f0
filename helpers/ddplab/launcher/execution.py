"""Running one launch: from starting its ranks to a `Run`, or a `LaunchError`."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddplab.analysis import Analysis
from ddplab.analysis.diagnosis import Diagnosis
from ddplab.display.errors import without_frames
from ddplab.display.views import problem_html
from ddplab.launcher import pool, serialization
from ddplab.launcher.forked import ForkedProcesses
from ddplab.launcher.live_status import LiveStatus
from ddplab.launcher.output import Output, readable, without_gloo_abort
from ddplab.launcher.run import LaunchError, Run
from ddplab.launcher.spawned import SpawnedRanks
from ddplab.launcher.spec import LaunchFolder, LaunchSpec
from ddplab.launcher.supervisor import Supervisor
from ddplab.trace.events import Raised, Returned


def execute(
    spec: LaunchSpec,
    definitions: list[Any],
    method: str,
    outputs: Sequence[Output],
    show: Callable[[list[list[str]]], None] | None = None,
) -> Run:
    """Run the launch. `show` gets the ranks' output however it ends, even by an interrupt.

    `method` is "fork", "spawn", or "spare" to spawn only the ranks that the pool has none for.
    """
    with (
        tempfile.TemporaryDirectory(prefix="ddplab-", ignore_cleanup_errors=True) as path,
        pool.lend(spec.world_size if method == "spare" else 0) as spares,
        closing(LiveStatus()) as status,
    ):
        folder = LaunchFolder(Path(path).absolute())
        entry = "run_like_spare" if method == "spare" else "run_spawned"
        ranks = (
            ForkedProcesses("ddplab.launcher.worker", folder.path)
            if method == "fork"
            else SpawnedRanks(folder, [spare.watchdog for spare in spares], entry)
        )
        folder.save(replace(spec, began=time.time()))
        supervisor = Supervisor(spec, folder, outputs, status)
        diagnosis = None
        try:
            analysis = supervisor.run(ranks, [spare.read_ends for spare in spares])
            diagnosis = analysis.diagnosis
        finally:
            if show:
                show(_output(supervisor, diagnosis))

    if supervisor.interrupted.is_set():
        raise _interrupt(diagnosis)
    known = supervisor.analyzer.history.ranks
    results = [
        serialization.unpack_result(rank.ending.value, definitions)
        if isinstance(rank.ending, Returned)
        else None
        for rank in known
    ]
    run = make_run(supervisor, analysis, results)
    if diagnosis:
        tracebacks = {
            rank: "\n".join(readable(ending.traceback.splitlines(), spec.sources))
            for rank, ending in enumerate(rank.ending for rank in known)
            if isinstance(ending, Raised)
        }
        raise LaunchError(diagnosis, run, tracebacks)
    return run


def make_run(supervisor: Supervisor, analysis: Analysis, results: list[Any]) -> Run:
    known = supervisor.analyzer.history.ranks
    return Run(
        results=results,
        output=["\n".join(lines) for lines in _output(supervisor, analysis.diagnosis)],
        trace=[rank.trace for rank in known],
        spans=[list(rank.spans) for rank in known],
        gpu_requests=[rank.gpu_requests for rank in known],
        findings=analysis.findings,
        checked=analysis.checked,
        unwatched=analysis.unwatched,
        nodes=supervisor.spec.nodes,
        simulated_gpus=supervisor.spec.simulated_gpus,
        diagnosis=analysis.diagnosis,
        link=supervisor.spec.link,
    )


def _output(supervisor: Supervisor, diagnosis: Diagnosis | None) -> list[list[str]]:
    output = [readable(kept.lines(), supervisor.spec.sources) for kept in supervisor.outputs]
    if diagnosis and diagnosis.kind == "mismatch":
        return [without_gloo_abort(lines) for lines in output]
    return output


def _interrupt(diagnosis: Diagnosis | None) -> KeyboardInterrupt:
    """The interrupt that was held back, with the line that each rank had reached."""
    interrupt = KeyboardInterrupt()
    if diagnosis:
        interrupt.add_note(str(diagnosis))
        without_frames(interrupt, str(diagnosis), lambda: problem_html(diagnosis, "caution"))
    return interrupt
