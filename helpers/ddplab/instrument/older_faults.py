"""Works around the faults of a torch before 2.12 that the lessons would run into.

Only a launched function gets this. A script must behave here as it would under torchrun.
"""

import copyreg
import traceback
import warnings

import torch

from ddplab import torch_versions


def mend() -> None:
    if not torch_versions.is_older(torch.__version__, "2.12"):
        return
    # A distributed checkpoint sends an error's frames to the other ranks. From Python 3.13 they
    # hold code, so every error would be reported as "cannot pickle code objects".
    copyreg.pickle(
        traceback.FrameSummary,
        lambda frame: (traceback.FrameSummary, (frame.filename, frame.lineno, frame.name)),
    )
    # PyTorch gives these however it is used.
    warnings.filterwarnings("ignore", "TypedStorage is", module=r"torch\.distributed\.checkpoint")
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
