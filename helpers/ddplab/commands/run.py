"""`ddplab run`: a script on this machine, with its diagnosis and findings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ddplab.commands import torchrun_options
from ddplab.commands.report import Allow, JsonFile, ReportOptions, Strict, report
from ddplab.launcher.run import Run
from ddplab.launcher.script import Script, plan
from ddplab.launcher.script_run import ScriptRun, run_script
from ddplab.link import from_options

_LINK = "LATENCY,BANDWIDTH"


class RunCommand(TyperCommand):
    """Takes torchrun's options out of the command line, and leaves them in the context's `obj`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours = {
            name: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for name in (*option.opts, *option.secondary_opts)
        }
        with _refusing():
            args, ctx.obj = torchrun_options.separate(args, ours)
        return super().parse_args(ctx, args)


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Its own.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", help="The world size: 2, or one for each simulated GPU."),
    ] = None,
    nproc_per_node: Annotated[
        str | None, typer.Option(metavar="N", help="As for torchrun: a number, gpu, cpu or auto.")
    ] = None,
    nodes: Annotated[int, typer.Option(help="Split the ranks over pretended nodes.")] = 1,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module.")] = False,
    own_ranks: Annotated[
        bool | None,
        typer.Option(help="Whether SCRIPT starts its ranks itself. By default its source tells."),
    ] = None,
    simulated_gpus: Annotated[
        int | None,
        typer.Option(metavar="N", help="Run a CUDA script on the CPU, with N made-up GPUs a node."),
    ] = None,
    link: Annotated[
        str | None,
        typer.Option(metavar=_LINK, help="Emulate a link: seconds, and bytes a second."),
    ] = None,
    between_nodes: Annotated[
        str | None, typer.Option(metavar=_LINK, help="Emulate another link between the nodes.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(help="Stop after this many seconds.")] = None,
    stacks: Annotated[
        bool, typer.Option("--stacks", help="After a failure, show each rank's whole stack.")
    ] = False,
    timeline: Annotated[Path | None, typer.Option(help="Save the timeline as this PNG.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Save this JSON trace, for Perfetto.")] = None,
    debug_rank: Annotated[int | None, typer.Option(help="This rank waits for a debugger.")] = None,
    debug_port: Annotated[int, typer.Option(help="The debugger's port, on loopback.")] = 5678,
    strict: Strict = False,
    allow: Allow = None,
    json_file: JsonFile = None,
) -> None:
    """Run SCRIPT on this machine, and explain its hangs, errors and silent bugs.

    It also takes torchrun's options, and says so if it can't honour one.
    """
    torchrun: torchrun_options.TorchrunOptions = context.obj
    with _refusing():
        options = ReportOptions(strict, allow or (), json_file)
        options.check_pictures(timeline, trace)
        if nproc_per_node is not None:
            if ranks is not None:
                raise ValueError("-n and --nproc-per-node both give the number of ranks. Use one.")
            ranks = nodes * torchrun_options.ranks_per_node(nproc_per_node, simulated_gpus)
        spec, notes = plan(
            Script(
                script,
                args or [],
                is_module=module,
                world_size=ranks,
                nodes=nodes,
                own_ranks=own_ranks,
                timeout=timeout,
                debug_rank=debug_rank,
                debug_port=debug_port,
                simulated_gpus=simulated_gpus,
                link=from_options(link, between_nodes),
                variables=torchrun.variables,
            )
        )
        for note in (*notes, *torchrun.notes):
            typer.echo(f"ddplab: {note}", err=True)
        if spec.debug:
            print(spec.debug.invitation(), flush=True)
        done = run_script(replace(spec, in_outline=not (timeline or trace)), stacks, torchrun.shown)
    code = report(
        done.analysis,
        done.run.world_size,
        options,
        _notes(done, spec.own_ranks, stacks),
        simulated_gpus,
        group_formed=done.group_formed,
        stacks=done.stacks,
    )
    if trace:
        done.run.save_trace(trace)
    if timeline:
        _save_timeline(done.run, timeline)
    raise typer.Exit(code)


def _notes(done: ScriptRun, own_ranks: bool, stacks: bool) -> list[str]:
    diagnosis, notes = done.analysis.diagnosis, []
    if done.run.link:
        notes.append(f"Its times are those of {done.run.link}.")
    if not done.group_formed and (diagnosis is None or diagnosis.kind == "died"):
        notes.append(
            "No process group was formed, so nothing distributed was tested. The script's output "
            "may say why."
        )
        if not done.run.simulated_gpus:
            notes.append("If it looked for GPUs and found none, try --simulated-gpus 2.")
        if own_ranks:
            notes.append("Ranks that it starts through subprocess or torchrun are not seen.")
    elif diagnosis and not stacks:
        notes.append("--stacks shows the whole stacks.")
    return notes


def _save_timeline(run: Run, file: Path) -> None:
    figure = run.timeline()
    if run.simulated_gpus:
        figure.axes[0].set_title("On simulated GPUs: these are the CPU's times", size=9)
    figure.savefig(file)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        typer.echo(f"ddplab: {error}", err=True)
        raise typer.Exit(2) from None
