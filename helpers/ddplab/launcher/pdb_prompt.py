"""pdb in a rank, whose prompt is on the launcher's terminal. `console` is the other end."""

import os
import pdb
from multiprocessing.connection import Connection
from typing import Any

from ddplab.launcher import channel
from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.frames import is_hidden

_name = ""


def name_this_process(name: str) -> None:
    global _name
    _name = name


class _Terminal:
    """The launcher's stdin and stdout, as a file."""

    encoding = "utf-8"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def write(self, text: str) -> int:
        self._connection.send(("write", text))
        return len(text)

    def readline(self) -> str:
        self._connection.send(("read", None))
        return self._connection.recv()

    def flush(self) -> None:
        """Nothing is held back."""

    def isatty(self) -> bool:
        return False


def install(folder: LaunchFolder, name: str) -> None:
    """Serve every `Pdb`: those of `breakpoint()`, `pdb.set_trace()` and `dist.breakpoint()`."""
    name_this_process(name)
    interact, get_stack = pdb.Pdb.interaction, pdb.Pdb.get_stack

    def interaction(debugger: Any, *args: Any) -> None:
        # Under a nested `debug`, or with streams of the script's choice, there is nothing to do.
        if not debugger.use_rawinput or not folder.console.exists():
            return interact(debugger, *args)
        with channel.connect(folder.console, (os.getpid(), _name)) as connection:
            connection.recv()  # it is this rank's turn
            before = debugger.stdin, debugger.stdout
            debugger.stdin = debugger.stdout = _Terminal(connection)
            debugger.use_rawinput, debugger.prompt = False, f"(Pdb {_name}) "
            debugger.skip = {*(debugger.skip or ()), "ddplab.*"}
            try:
                interact(debugger, *args)
            finally:
                debugger.stdin, debugger.stdout = before
                debugger.use_rawinput = True
            is_stepping = debugger.stoplineno != -1 and not debugger.quitting
            connection.send(("leave", is_stepping))

    def without_our_frames(debugger: Any, *args: Any) -> tuple[list[Any], int]:
        stack, index = get_stack(debugger, *args)
        kept = [
            entry
            for entry in stack
            if entry is stack[index] or not is_hidden(entry[0].f_code.co_filename)
        ]
        return kept, kept.index(stack[index]) if stack else 0

    pdb.Pdb.interaction = interaction  # type: ignore[method-assign, assignment]
    pdb.Pdb.get_stack = without_our_frames  # type: ignore[method-assign, assignment]
