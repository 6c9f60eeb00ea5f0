"""Stopping one rank under a debugger, while the others wait for as long as it takes."""

import importlib
import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ddplab.launcher.same_user import SameUserSocket
from ddplab.trace.events import Rank

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Debugging:
    """The rank that waits for a debugger, and the port on which it listens."""

    rank: Rank
    port: int

    def invitation(self) -> str:
        return (
            f"Rank {self.rank} will wait for a debugger on {HOST}:{self.port}, and then stop at "
            "breakpoint() and at your own breakpoints. Nothing times out meanwhile."
        )

    def prepare(self, rank: Rank) -> None:
        """In the chosen rank, wait for a debugger to attach. The others ignore breakpoints."""
        sys.breakpointhook = lambda *args, **kwargs: None
        if rank == self.rank:
            os.environ["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"
            import debugpy

            debugpy.configure(subProcess=False)  # loader workers run free
            _admit_only_this_user()
            # The usual adapter is a daemon of its own, which would outlive a killed rank.
            debugpy.listen((HOST, self.port), in_process_debug_adapter=True)
            debugpy.wait_for_client()
            sys.breakpointhook = debugpy.breakpoint


def _admit_only_this_user() -> None:
    """Give debugpy our socket to listen on. Whoever attaches can run any code."""
    importlib.import_module("debugpy.server")  # which makes its copy of pydevd importable
    pydevd: Any = importlib.import_module("pydevd")
    create = pydevd.create_server_socket  # if debugpy changes, fail rather than listen unguarded
    pydevd.create_server_socket = lambda host, port: SameUserSocket(
        fileno=create(host, port).detach()
    )


def lift_group_timeouts() -> None:
    """Let this rank wait for a week in a collective, whatever timeout the program asks for."""
    from ddplab.instrument import torch_private

    torch_private.replace_group_timeouts(timedelta(days=7))


def request(rank: Any, port: Any, world_size: int) -> Debugging | None:
    """The checked `debug_rank` and `debug_port` of a launch, or None if it has no debugger."""
    if rank is None:
        return None
    if type(rank) is not int or not 0 <= rank < world_size:
        raise ValueError(f"The rank to debug must be from 0 to {world_size - 1}, not {rank!r}.")
    if type(port) is not int or not 1 <= port <= 65535:
        raise ValueError(f"The debugger's port must be from 1 to 65535, not {port!r}.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ValueError(f"The debugger can't listen on port {port}: {reason}.") from None
    return Debugging(rank, port)


def refuse_breakpoint(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "a rank has no terminal for breakpoint(). Choose a rank to attach a debugger to, with "
        "launch(..., debug_rank=0), or run a script with `ddplab run`, which gives it a prompt."
    )
