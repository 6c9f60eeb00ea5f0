"""`ddplab run`: a script on this machine, with its diagnosis and findings."""

from pathlib import Path
from typing import Annotated

import typer

from ddplab.analysis import Analysis
from ddplab.commands.report import Allow, JsonFile, ReportOptions, Strict, report
from ddplab.launcher.run import LaunchError
from ddplab.launcher.script import run_script


def run(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A script for torchrun.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Its own.")] = None,
    ranks: Annotated[int, typer.Option("-n", "--ranks", help="The world size.")] = 2,
    nodes: Annotated[int, typer.Option(help="Split the ranks over pretended nodes.")] = 1,
    timeout: Annotated[float | None, typer.Option(help="Stop after this many seconds.")] = None,
    timeline: Annotated[Path | None, typer.Option(help="Save the timeline as this PNG.")] = None,
    debug_rank: Annotated[int | None, typer.Option(help="This rank waits for a debugger.")] = None,
    debug_port: Annotated[int, typer.Option(help="The debugger's port, on loopback.")] = 5678,
    strict: Strict = False,
    allow: Allow = None,
    json_file: JsonFile = None,
    simulated_gpus: Annotated[
        int | None,
        typer.Option(metavar="N", help="Run a CUDA script on the CPU, with N made-up GPUs a node."),
    ] = None,
) -> None:
    """Run SCRIPT on this machine, and explain its hangs, errors and silent bugs."""
    try:
        options = ReportOptions(strict, allow or (), json_file)
        if timeline and (timeline.suffix.lower() != ".png" or not timeline.parent.is_dir()):
            raise ValueError(f"--timeline needs a .png file in an existing folder, not {timeline}.")
        done = run_script(
            script,
            args or [],
            world_size=ranks,
            nodes=nodes,
            timeout=timeout,
            debug_rank=debug_rank,
            debug_port=debug_port,
            simulated_gpus=simulated_gpus,
        )
    except LaunchError as error:
        done = error.run
    except ValueError as error:
        typer.echo(f"ddplab: {error}", err=True)
        raise typer.Exit(2) from None
    analysis = Analysis(done.diagnosis, done.findings, done.checked, done.unwatched)
    code = report(analysis, done.world_size, options, simulated_gpus=simulated_gpus)
    if timeline:
        done.timeline().savefig(timeline)
    raise typer.Exit(code)
