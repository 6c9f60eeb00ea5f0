"""Running the launch that `script` planned, and gathering what its report needs."""

import tempfile
import time
from collections.abc import Container
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ddplab.analysis import Analysis, main_process
from ddplab.analysis.communication import formed_a_group
from ddplab.launcher.console import Console
from ddplab.launcher.execution import make_run
from ddplab.launcher.output import Output, StreamedOutput
from ddplab.launcher.own_ranks import OwnRanks
from ddplab.launcher.run import Run
from ddplab.launcher.spawned import SpawnedRanks
from ddplab.launcher.spec import LaunchFolder, LaunchSpec
from ddplab.launcher.supervisor import Supervisor


@dataclass(frozen=True)
class ScriptRun:
    """`run` is that of the group which failed, or else of the last that the script formed."""

    run: Run
    analysis: Analysis  # of all its groups
    group_formed: bool
    stacks: dict[str, str]  # whole, by who stood there


def run_script(
    spec: LaunchSpec, whole_stacks: bool = False, shown: Container[int] | None = None
) -> ScriptRun:
    """Run a script in fresh interpreters that see real GPUs. `shown` are the local ranks heard."""
    with tempfile.TemporaryDirectory(prefix="ddplab-", ignore_cleanup_errors=True) as path:
        folder = LaunchFolder(Path(path).absolute())
        spec = replace(spec, began=time.time())
        folder.save(spec)
        with closing(Console(folder)) as console:

            def supervise(spec: LaunchSpec, folder: LaunchFolder, main: bool = False) -> Supervisor:
                outputs = [StreamedOutput()] if main else _outputs(spec, shown)
                return Supervisor(spec, folder, outputs, None, console.is_in_use, whole_stacks)

            first = supervise(spec, folder, main=spec.own_ranks)
            if not spec.own_ranks:
                return _result([(first, first.run(SpawnedRanks(folder)))])
            ranks = OwnRanks(first, supervise)
            first.run(ranks)
    groups = [(group.supervisor, group.analysis) for group in ranks.groups.values()]
    return _result(groups, first)


def _outputs(spec: LaunchSpec, shown: Container[int] | None) -> list[Output]:
    size = spec.world_size
    return [
        StreamedOutput(f"[rank {rank:>{len(str(size - 1))}}] ")
        if shown is None or rank % (size // spec.nodes) in shown
        else Output()
        for rank in range(size)
    ]


def _result(groups: list[tuple[Supervisor, Analysis]], main: Supervisor | None = None) -> ScriptRun:
    # A group that was only stopped has failed for the sake of another, or of the main process.
    failed = [(a.diagnosis.kind == "timeout", n) for n, (_, a) in enumerate(groups) if a.diagnosis]
    nothing = Analysis(None, [], [], [])
    supervisor, chosen = groups[min(failed)[1] if failed else -1] if groups else (main, nothing)
    assert supervisor
    diagnosis, stacks = chosen.diagnosis, supervisor.stacks_by_rank()
    if main and (own := main_process.failure(main.analyzer.history.ranks[0])):
        only_stopped = diagnosis and diagnosis.kind == "timeout" and own.kind != "timeout"
        if diagnosis is None or only_stopped:
            diagnosis = own
            stacks = {"the main process": main.stacks[0]} if main.stacks.get(0) else {}
    checked = [
        f"group {number} of {len(groups)}: " * (len(groups) > 1) + line
        for number, (_, analysis) in enumerate(groups, 1)
        for line in analysis.checked
    ]
    findings = list(dict.fromkeys(found for _, each in groups for found in each.findings))
    findings.sort(key=lambda finding: finding.level != "bug")
    unwatched = list(dict.fromkeys(line for _, each in groups for line in each.unwatched))
    analysis = Analysis(diagnosis, findings, checked, unwatched)
    run = make_run(supervisor, analysis, [None] * supervisor.spec.world_size)
    formed = any(formed_a_group(each.analyzer.history) for each, _ in groups)
    return ScriptRun(run, analysis, formed, stacks)
