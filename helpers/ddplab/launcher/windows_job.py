"""Windows' way to end a process's descendants, orphans included: a job object."""

import ctypes
import struct
import sys

_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits, with only its LimitFlags set.
_LIMITS = struct.pack("16xI124x", _KILL_ON_JOB_CLOSE)


def end_descendants_with_this_process() -> None:
    """Have all that this process starts from now on killed when it ends, however it ends.

    If Windows refuses, nothing changes.
    """
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
        # The job's only handle stays open here, and closes with the process.
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, _LIMITS, len(_LIMITS))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))
