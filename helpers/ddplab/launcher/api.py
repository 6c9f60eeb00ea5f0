"""`launch`: the one way that the course starts ranks."""

from collections.abc import Callable
from typing import Any, Literal

from ddplab.display import brief_interrupts, show_diagnosis, show_note, show_output
from ddplab.launcher import arguments, debugging, placement, serialization
from ddplab.launcher.execution import execute
from ddplab.launcher.output import Output
from ddplab.launcher.run import LaunchError, Run
from ddplab.launcher.spec import LaunchSpec
from ddplab.link import Link


@brief_interrupts()
def launch(
    fn: Callable[..., Any],
    *args: Any,
    world_size: int = 2,
    nodes: int = 1,
    init: bool = True,
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: float | None = 60,
    simulated_gpus: int | None = None,
    link: Link | None = None,
    start_method: Literal["fork", "spawn"] | None = None,
    quiet: bool = False,
    diagnose: bool = True,
    findings: bool = True,
    debug_rank: int | None = None,
    debug_port: int = 5678,
) -> Run:
    """Run `fn(*args)` in `world_size` fresh processes, with the variables that torchrun sets.

    Each rank gets its own copy of the arguments and of the globals that `fn` uses. What the
    ranks print is shown in rank order when they are done, and then any silent bug that was found.
    A failure raises `LaunchError`.

    Args:
        world_size: the number of ranks, up to 16.
        nodes: pretend that the ranks are spread evenly over this many machines.
        init: join the default process group first. With False, `fn` does that itself.
        backend: gloo on the CPU, with real GPUs hidden, unless "nccl" asks for one GPU a rank.
        timeout: seconds that the ranks may run; None for no limit.
        simulated_gpus: give each node this many made-up GPUs, to practise placement.
        link: make every call take as long as it would on this emulated link.
        start_method: "spawn" starts an interpreter for each rank, which takes seconds. By default
            Linux forks them from a process that has PyTorch loaded, and elsewhere a notebook
            keeps some started ahead.
        quiet: show neither output nor findings; they are still in `run.output` and `run.findings`.
        diagnose: with False, a hang or a silent bug takes the course that it takes in PyTorch.
        findings: with False, silent bugs aren't looked for, which saves a little time.
        debug_rank: this rank waits for a debugger on `debug_port`, and nothing times out.
    """
    arguments.check_call(fn, args)
    arguments.check_cluster(world_size, nodes, backend, simulated_gpus)
    arguments.check_link(link, nodes, backend)
    arguments.check_options(init, timeout)
    method = arguments.choose_start_method(start_method, backend)
    if method == "spawn" and not start_method and backend != "nccl":
        method = "spare"
    debug = debugging.request(debug_rank, debug_port, world_size)
    gpus = placement.gpus_for_nccl(world_size) if backend == "nccl" else []
    packed = serialization.pack_call(fn, args)
    spec = LaunchSpec(
        code=packed.code,
        sources=packed.sources,
        environments=[
            placement.environment(rank, world_size, nodes, gpus) for rank in range(world_size)
        ],
        nodes=nodes,
        init=init,
        backend=backend or "gloo",
        simulated_gpus=simulated_gpus,
        link=link,
        timeout=timeout,
        diagnose=diagnose,
        findings=findings and diagnose,
        debug=debug,
    )
    if debug:
        show_note(debug.invitation())
    if link and not quiet:
        show_note(f"The ranks communicate over {link}.")
    outputs = [Output() for _ in range(world_size)]
    try:
        run = execute(spec, packed.definitions, method, outputs, None if quiet else show_output)
    except LaunchError as error:
        _show_findings(error.run, quiet)
        raise error.with_traceback(None) from None
    _show_findings(run, quiet)
    return run


def _show_findings(run: Run, quiet: bool) -> None:
    for finding in () if quiet else run.findings:
        show_diagnosis(finding, "caution")
    for note in () if quiet else run.unwatched:
        show_note(note)
