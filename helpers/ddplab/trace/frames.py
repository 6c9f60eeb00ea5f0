"""Tracebacks as the user would see them without ddplab."""

import traceback

from ddplab.trace.sites import is_ours


def is_hidden(filename: str) -> bool:
    """Whether a frame is one of ddplab's, or of the machinery that imports and runs a script."""
    return is_ours(filename) or filename.startswith("<frozen")


def traceback_text(error: BaseException) -> str:
    """The error's traceback and those of its causes, without such frames."""
    whole = traceback.TracebackException.from_exception(error)
    parts = [whole]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not is_hidden(frame.filename)]
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    return "".join(whole.format())
