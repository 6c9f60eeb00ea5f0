"""How a rank ended, from the exception that ended it."""

import re
import traceback

from torch.multiprocessing.spawn import ProcessRaisedException
from torch.nn.parallel import DistributedDataParallel

from ddplab.analysis import explanations
from ddplab.trace.events import Died, Ending, Raised, Refusal
from ddplab.trace.frames import traceback_text
from ddplab.trace.sites import Sites, library_call

_AFTER_FRAMES = re.compile(r'^  File ".*\n(?:    .*\n)*', re.MULTILINE)


def ending_of(error: BaseException, sites: Sites) -> Ending:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
    stack = sites.own_lines((code.co_filename, line) for code, line in frames)
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code)
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        return Died(code % 256, next(iter(stack), None))
    library = library_call((code.co_filename, code.co_qualname) for code, _ in frames)
    name, message = type(error).__name__, _error_message(error)
    return Raised(name, message, stack, traceback_text(error), Refusal.of(error), library)


def _error_message(error: BaseException) -> str:
    if type(error).__name__ == "CheckpointException":  # its text is every rank's whole traceback
        causes = (cause for cause, _ in getattr(error, "failures", {}).values())
        return "; ".join(dict.fromkeys(f"{type(cause).__name__}: {cause}" for cause in causes))
    message = str(error).strip()
    if isinstance(error, ProcessRaisedException):  # its text is a child's whole traceback
        return f"in child {error.error_index}, " + _AFTER_FRAMES.split(message)[-1]
    # DDP knows its unused parameters by position, and only the rank can turn those into names.
    if unused := explanations.unused_indices(message):
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if isinstance(wrapper := frame.f_locals.get("self"), DistributedDataParallel):
                names = [
                    name
                    for name, parameter in wrapper.module.named_parameters()
                    if parameter.requires_grad and name not in wrapper.parameters_to_ignore
                ]
                return explanations.naming_unused([n for i, n in enumerate(names) if i in unused])
    return message
