"""The recording of one rank, from the making of its file to the end of its process."""

import atexit
import contextlib
import functools
import os
import signal
import socket
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ddplab.recording import process
from ddplab.recording.as_main import after_import
from ddplab.recording.identity import Identity
from ddplab.trace.events import COMMUNICATION, Died, Ending, Raised, Returned, Started, Unwatched
from ddplab.trace.frames import traceback_text
from ddplab.trace.record_folder import create_file
from ddplab.trace.record_format import Ended, Header
from ddplab.trace.record_writer import RecordSender
from ddplab.trace.sites import Sites

_LONGEST_TEXT, _DEEPEST_STACK = 2000, 20


class Recording:
    """Makes the rank's file, and starts watching when the script imports torch.

    Until then the script can still set the variables that torch reads as it is imported.
    """

    def __init__(self, folder: Path, who: Identity) -> None:
        self._rank, self._pid = who.rank, os.getpid()
        self._began, self._zero = time.time(), time.perf_counter()
        self._sites = Sites({}, os.getcwd())
        self._watching = contextlib.ExitStack()
        self._is_watching = False
        path, fd = create_file(folder, who.rank, who.restarts)
        header = Header(
            **who._asdict(),
            host=socket.gethostname(),
            pid=self._pid,
            cwd=os.getcwd()[:1000],
            began=self._began,
            created=os.fstat(fd).st_mtime,
        )
        self._send = RecordSender(fd, header)
        self._send(Started(self._pid))
        process.keep_from_children(fd, process.note_signals(path))
        process.start_pulse(fd, self._send, self._sites, self._now)
        atexit.register(self._at_exit)  # the first to be registered runs last
        self._note_immediate_exit()
        after_import("torch", self._watch)

    def _now(self) -> float:
        return time.perf_counter() - self._zero

    def _watch(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            from ddplab.instrument.watching import watching

            began = time.time() - self._now()  # the clock may have been set since
            self._watching.enter_context(watching(self._rank, self._send, self._sites, began))
            self._is_watching = True
        except Exception as error:
            self._send(Unwatched(COMMUNICATION, f"{type(error).__name__}: {str(error)[:300]}"))
            print(f"ddplab: rank {self._rank} goes on unwatched: {error}", file=sys.stderr)

    def script_raised(self, error: BaseException) -> None:
        """Note it at once: a rank that has failed may hang, or be killed, as it shuts down."""
        if os.getpid() != self._pid:
            return
        with contextlib.suppress(Exception):
            now = self._now()
            handler = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
            frames = traceback.walk_tb(error.__traceback__)
            terminated = any(frame.f_code is handler for frame, _ in frames)
            ending = self._ending(error)
            if terminated or not isinstance(ending, Returned):
                self._finish(Ended(ending, now, terminated))

    def _ending(self, error: BaseException) -> Ending:
        frames = traceback.walk_tb(error.__traceback__)
        stack = self._sites.own_lines([(f.f_code.co_filename, line) for f, line in frames][::-1])
        if isinstance(error, SystemExit):
            code = error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
            return Died(code, next(iter(stack), None)) if code else Returned(b"")
        ending: Ending = Raised(type(error).__name__, str(error), stack)
        if self._is_watching:
            from ddplab.instrument.endings import ending_of

            ending = ending_of(error, self._sites)
        if isinstance(ending, Raised):
            lines = (replace(s, text=s.text[:200]) for s in ending.stack[:_DEEPEST_STACK])
            ending = replace(
                ending,
                message=ending.message[: _LONGEST_TEXT + 1],
                stack=tuple(lines),
                traceback=traceback_text(error)[-4 * _LONGEST_TEXT :],
            )
        return ending

    def _finish(self, ended: Ended) -> None:
        with contextlib.suppress(Exception):
            self._watching.close()
        self._send.flush(self._now())
        self._send.end(ended)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._finish(Ended(Returned(b""), self._now()))
            self._send.close()  # a shutdown would freeze the pulse's thread, even in a write
            if self._is_watching:
                process.let_gloo_finish()

    def _note_immediate_exit(self) -> None:
        """`os._exit` runs no exit handler, and would look like SIGKILL."""
        leave = os._exit

        @functools.wraps(leave)
        def noted_exit(status: int) -> NoReturn:
            with contextlib.suppress(Exception):
                if os.getpid() == self._pid:
                    frames = traceback.walk_stack(sys._getframe())
                    site = self._sites.innermost((f.f_code.co_filename, n) for f, n in frames)
                    ending = Died(status % 256, site) if status % 256 else Returned(b"")
                    self._send.pulse(self._now())
                    self._send.end(Ended(ending, self._now()))
            leave(status)

        os._exit = noted_exit
