"""The launcher's terminal, lent to one rank's pdb at a time. `pdb_prompt` is the other end."""

import contextlib
import os
import sys
import threading
from multiprocessing.connection import Connection

from ddplab.launcher.channel import Channel
from ddplab.launcher.spec import LaunchFolder

# A rank that steps keeps the terminal, unless its step takes longer: it may be waiting in a
# collective for a rank that is waiting for the terminal.
_STEP_SECONDS = 2.0


class Console:
    """Gives each stopped rank its turn, and passes on what is typed and printed."""

    def __init__(self, folder: LaunchFolder) -> None:
        self._waiting: list[tuple[int, str, Connection]] = []
        self._changed = threading.Condition()
        self._serving = False
        self._channel = None
        with contextlib.suppress(OSError):  # then pdb finds no input, and the diagnosis says so
            self._channel = Channel(folder.console, self._receive)

    def is_in_use(self) -> bool:
        return self._serving

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def _receive(self, caller: tuple[int, str], connection: Connection) -> None:
        with self._changed:
            self._waiting.append((*caller, connection))
            self._changed.notify()
            if not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        stepping = None
        while turn := self._next_turn(stepping):
            pid, name, connection = turn
            if pid != stepping:
                others = ", ".join(sorted(name for _, name, _ in self._waiting))
                queue = others and f" Waiting for the prompt: {others}."
                _write(f"ddplab: {name} has stopped in pdb.{queue}\n")
            stepping = None
            with connection, contextlib.suppress(EOFError, OSError):  # the rank was killed
                stepping = pid if _converse(name, connection) else None

    def _next_turn(self, stepping: int | None) -> tuple[int, str, Connection] | None:
        with self._changed:
            if stepping:
                self._changed.wait_for(
                    lambda: any(pid == stepping for pid, _, _ in self._waiting), _STEP_SECONDS
                )
            self._waiting.sort(key=lambda turn: turn[0] != stepping)
            self._serving = bool(self._waiting)
            return self._waiting.pop(0) if self._waiting else None


def _converse(name: str, connection: Connection) -> bool:
    """Serve one stop. True if the rank left it by a step, and so will stop again."""
    connection.send("begin")
    ended = False
    while True:
        match connection.recv():
            case "write", text:
                _write(text)
            case "read", _:
                if line := _read_line():
                    _write("" if os.isatty(0) else line)
                elif not ended:  # a second request comes from within `interact`, which "" ends
                    _write(f"\nddplab: there is no more input, so {name} goes on.\n")
                connection.send(line or ("" if ended else "continue\n"))
                ended = not line and not ended
            case "leave", is_stepping:
                return is_stepping


def _read_line() -> str:
    # Not through sys.stdin, whose lock a waiting thread would hold while Python shuts down.
    line = b""
    with contextlib.suppress(OSError):
        while sys.stdin and not line.endswith(b"\n") and (byte := os.read(0, 1)):
            line += byte
    return line.decode(errors="replace").rstrip("\r\n") + "\n" if line else ""


def _write(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
