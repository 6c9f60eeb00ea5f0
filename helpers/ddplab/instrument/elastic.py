"""Patches of torchrun's agent, for an agent that is forked from a process with PyTorch loaded."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ddplab.instrument.patching import patch
from ddplab.instrument.targets.launching import RENDEZVOUS, SUBPROCESS_HANDLER


def replace_rank_start(start: Callable[[Sequence[str], dict[str, str], str, str], Any]) -> None:
    """Make the agent call `start(command, environment, stdout_path, stderr_path)` for each rank.

    It returns what the agent uses of a `subprocess.Popen`: `pid`, `poll` and `wait`.
    """

    def popen(self: Any, args: Sequence[str], env: dict[str, str]) -> Any:
        return start(args, env, self._stdout.name, self._stderr.name)

    patch(f"{SUBPROCESS_HANDLER}._popen", lambda _: popen)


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
