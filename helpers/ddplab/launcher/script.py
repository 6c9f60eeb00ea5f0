"""Running an unmodified torchrun script on recorded ranks."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ddplab.launcher import arguments, debugging, interpreter, placement, serialization
from ddplab.launcher.execution import execute
from ddplab.launcher.output import StreamedOutput
from ddplab.launcher.run import Run
from ddplab.launcher.spec import LaunchSpec


def run_script(
    script: Path,
    args: Sequence[str],
    *,
    world_size: int,
    nodes: int = 1,
    timeout: float | None = None,
    debug_rank: int | None = None,
    debug_port: int = 5678,
    simulated_gpus: int | None = None,
) -> Run:
    """Run a script on ranks that are fresh interpreters and see real GPUs, as under torchrun."""
    if not script.is_file():
        raise ValueError(f"There is no script {str(script)!r}.")
    arguments.check_cluster(world_size, nodes, None, simulated_gpus)
    arguments.check_options(False, timeout)
    debug = debugging.request(debug_rank, debug_port, world_size)
    if debug:
        print(debug.invitation(), flush=True)
    # As under torchrun, which some libraries recognise by the run id.
    elastic = {"TORCHELASTIC_RUN_ID": "ddplab", "TORCHELASTIC_RESTART_COUNT": "0"}
    elastic |= {"TORCHELASTIC_MAX_RESTARTS": "0", "ROLE_NAME": "default"}
    spec = LaunchSpec(
        code=serialization.pack_call(_as_main, (os.path.abspath(script),)).code,
        environments=[
            placement.environment(rank, world_size, nodes, gpus=None) | elastic
            for rank in range(world_size)
        ],
        nodes=nodes,
        init=False,
        timeout=timeout,
        debug=debug,
        is_script=True,
        simulated_gpus=simulated_gpus,
        path=[str(script.resolve().parent), *sys.path[0 if sys.flags.safe_path else 1 :]],
        argv=[str(script), *args],
    )
    outputs = [StreamedOutput(rank, world_size) for rank in range(world_size)]
    return execute(spec, [], "spawn", outputs)


def _as_main(path: str) -> None:
    main = vars(sys.modules["__main__"])
    main["__file__"] = path
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), main)
        interpreter.run_exit_handlers()
    except SystemExit as stop:
        interpreter.run_exit_handlers()
        if stop.code:
            raise
    finally:
        interpreter.flush_files()
