"""Patches of torchrun's agent, and of the way in which a rank reaches the agent's store."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddplab.instrument.patching import patch
from ddplab.instrument.targets.launching import CREATE_STORE, RENDEZVOUS, SUBPROCESS_HANDLER


def replace_rank_start(start: Callable[[Sequence[str], dict[str, str], str, str], Any]) -> None:
    """Make the agent call `start(command, environment, stdout_path, stderr_path)` for each rank.

    It returns what the agent uses of a `subprocess.Popen`: `pid`, `poll` and `wait`.
    """

    def popen(self: Any, args: Sequence[str], env: dict[str, str]) -> Any:
        return start(args, env, self._stdout.name, self._stderr.name)

    patch(f"{SUBPROCESS_HANDLER}._popen", lambda _: popen)


def connect_without_libuv() -> None:
    """Let a rank connect to a store that is served for it, in a build whose store lacks libuv.

    PyTorch makes that client with `use_libuv=True`, whatever USE_LIBUV says.
    """

    def create(
        original: Any, host: str, port: int, rank: int, size: int, timeout: timedelta, *rest: Any
    ) -> dist.Store:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return original(host, port, rank, size, timeout, *rest)
        return dist.TCPStore(host, port, size, is_master=False, timeout=timeout, use_libuv=False)

    patch(CREATE_STORE, lambda original: functools.partial(create, original))


def speed_up_rendezvous(poll_seconds: float) -> None:
    """Make an agent that waits for the others look every `poll_seconds`, not once a second."""
    patch(f"{RENDEZVOUS}:_delay", lambda delay: lambda seconds: delay(poll_seconds))
    patch(
        f"{RENDEZVOUS}:_BackendRendezvousStateHolder.__init__",
        lambda create: functools.partialmethod(create, cache_duration=0),
    )
    # The original gives the same name through `inspect.stack`, which searches every loaded module.
    patch(
        f"{RENDEZVOUS}:get_method_name",
        lambda _: lambda depth=2: sys._getframe(depth).f_code.co_name,
    )
