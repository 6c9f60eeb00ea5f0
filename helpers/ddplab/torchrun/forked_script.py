"""What `python -u script.py` does, in a process that was forked with PyTorch already loaded."""

import builtins
import gc
import os
import signal
import sys
import time
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from ddplab.launcher import interpreter

# An interpreter with PyTorch takes a while to shut down, in which its peers reach their own errors.
# A rank that failed at once would have the agent end them before they have printed anything.
_SECONDS_BEFORE_FAILING = 0.2


def run(script: str) -> NoReturn:
    """Run the script as `__main__`, shut down as Python does, and exit with Python's status."""
    preloaded = set(sys.modules) - {"__main__", "__mp_main__"}
    status = _execute(script)
    interpreter.run_exit_handlers()
    interpreter.flush_files()  # the collector may close a file before the buffer around it
    for name in sys.modules.keys() - preloaded:  # finalizes the script's globals
        del sys.modules[name]
    gc.collect()
    interpreter.flush_files()
    interpreter.flush_c_streams()
    if status != 0:
        time.sleep(_SECONDS_BEFORE_FAILING)
    if status is None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit((status or 0) % 256)


def _execute(script: str) -> int | None:
    """The exit status, or None after a KeyboardInterrupt, which Python ends by SIGINT."""
    loader = SourceFileLoader("__main__", script)
    main = vars(sys.modules["__main__"])
    main.update(
        __file__=script,
        __cached__=None,
        __loader__=loader,
        __builtins__=builtins,
        __annotations__={},
    )
    try:
        exec(compile(loader.get_data(script), script, "exec"), main)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        assert error.__traceback__
        error.__traceback__ = error.__traceback__.tb_next  # without this frame
        sys.excepthook(type(error), error, error.__traceback__)
        return None if isinstance(error, KeyboardInterrupt) else 1
    return 0
