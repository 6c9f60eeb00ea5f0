"""Run a function, and not a file, as the script of a real torchrun job.

Each rank unpacks the function, calls it, and leaves what it returned in a file.
"""

import linecache
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ddplab.launcher import serialization
from ddplab.torchrun import TorchrunError, torchrun
from ddplab.trace.sites import Sites

_SCRIPT = """\
from ddplab.safe_exit import safe_exit
from ddplab.torchrun_function import _run_rank

with safe_exit():
    _run_rank({folder!r})
"""


@dataclass(frozen=True)
class Outcome:
    """What the ranks of the last attempt returned and printed, by rank."""

    results: list[Any]
    output: list[str]
    restarts: int


def call_under_torchrun(
    fn: Callable[..., Any],
    *args: Any,
    world_size: int = 2,
    nodes: int = 1,
    max_restarts: int = 0,
    timeout: float = 120,
    start_method: Literal["fork", "spawn"] | None = None,
) -> Outcome:
    """Run `fn(*args)` on each rank of a torchrun job. A failure raises `TorchrunError`.

    `fn` calls `init_process_group` itself, as a script would. `start_method` is `torchrun`'s.
    """
    if nodes < 1 or world_size % nodes:
        raise ValueError(f"{world_size} ranks can't be spread evenly over {nodes} nodes.")
    packed = serialization.pack_call(fn, args)
    with tempfile.TemporaryDirectory(prefix="ddplab-", ignore_cleanup_errors=True) as path:
        folder = Path(path).absolute()
        (folder / "call").write_bytes(pickle.dumps((sys.path, packed.sources, packed.code)))
        script = folder / "script.py"
        script.write_text(_SCRIPT.format(folder=str(folder)), encoding="utf-8")
        job = torchrun(
            script,
            nproc_per_node=world_size // nodes,
            nnodes=nodes,
            max_restarts=max_restarts,
            timeout=timeout,
            quiet=True,
            start_method=start_method,
        )
        files = [folder / f"result-{rank}" for rank in range(world_size)]
        if missing := [rank for rank, file in enumerate(files) if not file.exists()]:
            raise TorchrunError(f"Rank {missing[0]} ended its process without returning.", job)
        results = [serialization.unpack_result(f.read_bytes(), packed.definitions) for f in files]
    return Outcome(results, job.attempts[-1].output, len(job.attempts) - 1)


def _run_rank(path: str) -> None:
    from ddplab.launcher import apple_gpu  # it imports torch

    apple_gpu.hide()
    result = Path(path) / f"result-{os.environ['RANK']}"
    result.unlink(missing_ok=True)  # an earlier attempt's
    sys.path[:], sources, code = pickle.loads((Path(path) / "call").read_bytes())
    for filename, source in sources.items():
        linecache.cache[filename] = (0, None, list(source.lines), filename)
    try:
        fn, args, definitions = serialization.unpack_call(code)
        result.write_bytes(serialization.pack_result(fn(*args), definitions))
    except Exception as error:
        frames = [
            (f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)
        ]
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        if site := Sites(sources, os.getcwd()).innermost(reversed(frames)):
            print(f"at {site}  {site.text}", file=sys.stderr)
        sys.exit(1)
