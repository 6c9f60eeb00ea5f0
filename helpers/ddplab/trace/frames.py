"""Tracebacks as the user would see them without ddplab."""

import inspect
import traceback
from itertools import pairwise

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


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether the program's handler of a signal raised it, while other code was running.

    Such a handler is given the frame that it has interrupted.
    """
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        given = inspect.getargvalues(frame)
        values = [*map(given.locals.get, given.args), *given.locals.get(given.varargs or "", ())]
        if any(isinstance(a, int) and b is frame.f_back for a, b in pairwise(values)):
            return True
    return False
