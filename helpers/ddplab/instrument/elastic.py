"""Patches of torchrun's agent, for an agent that is forked from a process with PyTorch loaded."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ddplab.instrument.torch_private import _find

_HANDLER = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
_RENDEZVOUS = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"


def replace_worker_start(start: Callable[[Sequence[str], dict[str, str], str, str], Any]) -> None:
    """Make the agent call `start(command, environment, stdout_path, stderr_path)` for each rank.

    It returns what the agent uses of a `subprocess.Popen`: `pid`, `poll` and `wait`.
    """
    _find(_HANDLER, "SubprocessHandler._popen")

    def popen(self: Any, args: Sequence[str], env: dict[str, str]) -> Any:
        return start(args, env, self._stdout.name, self._stderr.name)

    _find(_HANDLER, "SubprocessHandler")._popen = popen


def poll_rendezvous_every(seconds: float) -> None:
    """Make an agent that waits for the others look this often, and not once a second."""
    delay = _find(_RENDEZVOUS, "_delay")
    holder = _find(_RENDEZVOUS, "_BackendRendezvousStateHolder")
    module = vars(importlib.import_module(_RENDEZVOUS))
    module["_delay"] = functools.partial(lambda period, seconds: delay(period), seconds)
    module["_BackendRendezvousStateHolder"] = functools.partial(holder, cache_duration=0)


def name_rendezvous_events_cheaply() -> None:
    """The rendezvous names its events with `inspect.stack`, which searches every loaded module."""
    _find(_RENDEZVOUS, "get_method_name")
    module = vars(importlib.import_module(_RENDEZVOUS))
    module["get_method_name"] = lambda depth=2: sys._getframe(depth).f_code.co_name
