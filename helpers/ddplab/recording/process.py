"""Signs of a recorded rank's life and death that no event gives, and its safe shutdown."""

import _thread
import contextlib
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from ddplab.trace.record_format import PULSE_SECONDS
from ddplab.trace.record_writer import RecordSender
from ddplab.trace.sites import Sites

_REST_SECONDS = 0.02


def note_signals(path: Path) -> int:
    """Have a fatal signal append the stack to the file, and then take its usual course.

    A handler in Python would not run while the rank waits in a collective. Returns the descriptor.
    """
    fd = os.open(path, os.O_WRONLY | os.O_APPEND)
    if not faulthandler.is_enabled():  # or the user has asked for those stacks elsewhere
        faulthandler.enable(fd, all_threads=False)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, fd, all_threads=False, chain=True)
    return fd


def keep_from_children(*fds: int) -> None:
    """A forked child must neither hold the file's lock nor report its own death there."""

    def replace() -> None:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            for fd in unreplaced:
                os.dup2(nowhere.fileno(), fd, inheritable=False)
        unreplaced.clear()

    unreplaced = list(fds)
    os.register_at_fork(after_in_child=replace)


def start_pulse(fd: int, send: RecordSender, sites: Sites, now: Callable[[], float]) -> None:
    """Note once a second that the process is alive, and at which line."""
    main = threading.get_ident()

    def beat() -> None:
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX)
        while True:
            time.sleep(PULSE_SECONDS)
            with contextlib.suppress(Exception):
                send.pulse(now(), sites.innermost(_stack(main)))
                os.close(os.dup(fd))  # at which NFS sends what it has cached to its server

    _thread.start_new_thread(beat, ())  # unlike a `Thread`, the script never sees it


def _stack(thread: int) -> list[tuple[str, int]]:
    # `_current_frames` holds a lock that every new thread state needs. A collection in there could
    # run finalizers, which may give the GIL to a thread that then waits for that lock.
    collecting = gc.isenabled()
    gc.disable()
    try:
        frames = traceback.walk_stack(sys._current_frames()[thread])
        return [(frame.f_code.co_filename, line or 0) for frame, line in frames]
    finally:
        if collecting:
            gc.enable()


def let_gloo_finish() -> None:
    """Give gloo's threads the GIL until they are idle, before Python shuts down.

    The recorder holds the process groups, so `destroy_process_group` has not waited for those
    threads. One that still needs the GIL would abort the rank, as `ddplab.safe_exit` explains.
    """
    idle = 0
    for _ in range(500):
        time.sleep(_REST_SECONDS)
        idle = 0 if _gloo_is_running() else idle + 1
        if idle == 3:
            return


def _gloo_is_running() -> bool:
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            name, _, rest = (task / "stat").read_bytes().rpartition(b") ")
            if b"gloo_runloop" in name and rest.startswith((b"R", b"D")):
                return True
    return False
