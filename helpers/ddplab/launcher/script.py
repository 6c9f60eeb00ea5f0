"""What `ddplab run` starts: a script's ranks as torchrun would, or its one main process."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ddplab.launcher import arguments, debugging, placement, script_source, serialization
from ddplab.launcher.script_main import run_as_main
from ddplab.launcher.spec import LaunchSpec
from ddplab.link import Link

_DEFAULT_WORLD_SIZE = 2
# What a script that starts its own ranks takes from a rank's environment.
_FOR_ANY_SCRIPT = ("OMP_NUM_THREADS", "MPLBACKEND", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass(frozen=True)
class Script:
    """A script and how to run it. None leaves a choice to ddplab."""

    name: str  # a path, or a module's name
    args: Sequence[str] = ()
    is_module: bool = False
    world_size: int | None = None
    nodes: int = 1
    own_ranks: bool | None = None
    timeout: float | None = None
    debug_rank: int | None = None
    debug_port: int = 5678
    simulated_gpus: int | None = None
    link: Link | None = None
    variables: Mapping[str, str] = field(default_factory=dict)  # set by torchrun's options


def plan(script: Script) -> tuple[LaunchSpec, list[str]]:
    """The launch of a script, and what to tell the user before it starts."""
    root = Path.cwd() if script.is_module else Path(script.name).resolve().parent
    path = [str(root), *sys.path[0 if sys.flags.safe_path else 1 :]]
    source = script_source.read(_main_file(script, root, path), root)
    own_ranks = _has_own_ranks(script, source)
    arguments.check_cluster(1, 1, None, script.simulated_gpus)
    world_size = script.world_size
    if world_size is None:
        world_size = (script.simulated_gpus or 0) * max(script.nodes, 1) or _DEFAULT_WORLD_SIZE
    arguments.check_options(False, script.timeout)
    arguments.check_link(script.link, script.nodes)
    notes = [f"the ranks communicate over {script.link}."] if script.link else []
    if script.simulated_gpus:
        notes.append(
            f"the GPUs are simulated, {script.simulated_gpus} a node. Everything runs on the CPU, "
            "so this says nothing about speed or GPU memory."
        )
    if sys.platform == "win32" and source.has_breakpoint and script.debug_rank is None:
        notes.append("on Windows a rank has no prompt for pdb. Use --debug-rank, or WSL.")
    if own_ranks and sys.platform == "win32":
        raise ValueError(
            "A script that starts its own ranks can't be watched on Windows. Use WSL, or "
            "--no-own-ranks if it can also run under torchrun."
        )
    if own_ranks:
        environments = [_main_environment(script)]
        notes.append(_own_ranks_note(script, source))
        world_size = arguments.MAX_WORLD_SIZE
    else:
        arguments.check_cluster(world_size, script.nodes, None, None)
        environments = [_rank_environment(script, rank, world_size) for rank in range(world_size)]
    debug = debugging.request(script.debug_rank, script.debug_port, world_size)
    name = script.name if script.is_module else os.path.abspath(script.name)
    spec = LaunchSpec(
        code=serialization.pack_call(run_as_main, (name, script.is_module)).code,
        environments=environments,
        nodes=script.nodes,
        init=False,
        timeout=script.timeout,
        debug=debug,
        is_script=True,
        own_ranks=own_ranks,
        has_breakpoint=source.has_breakpoint,
        simulated_gpus=script.simulated_gpus,
        link=script.link,
        path=path,
        argv=[script.name, *script.args],
    )
    return spec, notes


def _main_file(script: Script, root: Path, path: list[str]) -> Path:
    if not script.is_module:
        if not Path(script.name).is_file():
            raise ValueError(f"There is no script {script.name!r}.")
        return Path(script.name).resolve()
    top = script.name.partition(".")[0]
    if not top or not (PathFinder.find_spec(top, path) or find_spec(top)):
        raise ValueError(f"There is no module {script.name!r}.")
    if script.name.endswith(".py") and Path(script.name).is_file():
        raise ValueError(f"-m takes a module's name, and {script.name!r} is a file.")
    base = root.joinpath(*script.name.split("."))
    return base / "__main__.py" if base.is_dir() else Path(f"{base}.py")


def _has_own_ranks(script: Script, source: script_source.ScriptSource) -> bool:
    if script.own_ranks is not None:
        return script.own_ranks
    # A script that can do either is taken for torchrun's, where the user or the source suggests it.
    meant_for_torchrun = script.world_size not in (None, 1) or not source.starts_them_itself
    return bool(source.starts_ranks_at) and not (source.reads_rank and meant_for_torchrun)


def _own_ranks_note(script: Script, source: script_source.ScriptSource) -> str:
    if script.nodes != 1:
        raise ValueError("--nodes can't split the ranks of a script that starts them itself.")
    where = f" ({source.starts_ranks_at})" if source.starts_ranks_at else ""
    note = f"the script starts its own ranks{where}, so it runs once, and they are watched."
    if script.world_size not in (None, 1):
        note += " It also chooses how many there are."
    if script.own_ranks is None and source.reads_rank:
        note += " --no-own-ranks runs it as torchrun would."
    return note


def _main_environment(script: Script) -> dict[str, str]:
    of_rank = placement.environment(0, 1, 1, gpus=None)
    shared = {name: of_rank[name] for name in _FOR_ANY_SCRIPT if name in of_rank}
    address = {name: value for name, value in script.variables.items() if name[:7] == "MASTER_"}
    return {**os.environ, **shared, **address, "PYTHONUNBUFFERED": "1"}


def _rank_environment(script: Script, rank: int, world_size: int) -> dict[str, str]:
    # As under torchrun, which some libraries recognise by the run id.
    elastic = {"TORCHELASTIC_RUN_ID": "ddplab", "TORCHELASTIC_RESTART_COUNT": "0"}
    elastic |= {"TORCHELASTIC_MAX_RESTARTS": "0", "ROLE_NAME": "default"}
    elastic |= {"ROLE_RANK": str(rank), "ROLE_WORLD_SIZE": str(world_size)}
    chosen = {name: value for name, value in script.variables.items() if name != "MASTER_ADDR"}
    return placement.environment(rank, world_size, script.nodes, gpus=None) | elastic | chosen
