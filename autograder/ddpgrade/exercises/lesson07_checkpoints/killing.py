"""Killing a rank with SIGKILL: at once, or part of the way through writing a file."""

import os
import signal
import sys
from collections.abc import Callable

import torch.distributed as dist

from ddpgrade.kit import Wrong
from ddpgrade.kit.crashes import Crash

_LESS_THAN_ANY_CHECKPOINT = 512  # bytes
_STOPPED_WRITER = 73  # an exit code. A SIGKILL could as well have come from the machine.

OTHER_WRITER = Crash(
    lambda error: any(died.code == _STOPPED_WRITER for died in error.diagnosis.died.values()),
    "rank 0 isn't the only one to write.",
    "Another rank began to write a file, and the check stopped it there.",
    "Two writers can spoil one file, and several files can't be replaced as one.",
    show="nothing",
)


def require_signals() -> None:
    if sys.platform == "win32":
        raise Wrong(
            "this check can't run on Windows.",
            "It kills ranks with signals that Windows doesn't have. Use WSL, Linux or macOS.",
            "Your answer has not been looked at.",
            kind="unusable",
        )


def die(*_: object) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_writing(size: int, how: Callable[..., None] = die) -> None:
    """From now on, this process is killed when a file that it writes would exceed `size` bytes.

    The operating system keeps count, so it makes no difference how the file is written.
    """
    import resource

    sys.dont_write_bytecode = True  # or an import could be the write that ends it
    signal.signal(signal.SIGXFSZ, how)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def let_only_rank_0_write() -> None:
    """Any other rank that writes a checkpoint is ended, which `OTHER_WRITER` explains."""
    if dist.get_rank() != 0:
        die_after_writing(_LESS_THAN_ANY_CHECKPOINT, lambda *_: os._exit(_STOPPED_WRITER))
