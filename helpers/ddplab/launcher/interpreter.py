"""What Python does when it starts and when it exits, for a process that is forked or killed."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import multiprocessing
import os
import sys
import tempfile
import threading
import types
from collections.abc import Mapping, Sequence

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def start_afresh(
    environment: Mapping[str, str], cwd: str, path: Sequence[str], argv: Sequence[str]
) -> None:
    """Make this process look newly started with these, with an empty `__main__` and new seeds."""
    import numpy.random
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    tempfile.tempdir = None
    sys.path[:] = path
    sys.argv[:] = argv
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()
    sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    multiprocessing.current_process().authkey = os.urandom(32)
    threads = os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(max(int(threads), 1) if threads.isdigit() else 1)
    dist.set_debug_level_from_env()
    # Forked ranks would all draw the same numbers, which hides the bugs of real ones.
    torch.default_generator.seed()
    numpy.random.seed()


def redirect_output(stdout_fd: int, stderr_fd: int, stdout_errors: str = "strict") -> None:
    """Send stdout and stderr, C's included, to these descriptors, unbuffered as by `python -u`."""
    os.dup2(stdout_fd, 1)
    os.dup2(stderr_fd, 2)
    for fd in {stdout_fd, stderr_fd} - {1, 2}:
        os.close(fd)
    for name, fd, errors in (("stdout", 1, stdout_errors), ("stderr", 2, "backslashreplace")):
        raw = io.FileIO(fd, "w", closefd=False)
        stream = io.TextIOWrapper(raw, "utf-8", errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def move_output(fd: int) -> None:
    """Send stdout and stderr to this descriptor from now on, leaving `sys.stdout` as it is."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.reconfigure(write_through=True, line_buffering=True)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def run_exit_handlers() -> None:
    """Wait for the threads that aren't daemons, and call what `atexit` has registered."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def flush_files() -> None:
    """Flush every file that Python has open for writing."""
    for candidate in gc.get_objects():
        if type(candidate) in _BUFFERED_FILES:
            with contextlib.suppress(ValueError, OSError):
                candidate.flush()


def flush_c_streams() -> None:
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)
