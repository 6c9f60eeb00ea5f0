"""The first process in a submission's sandbox. It is started as a script."""

import contextlib
import os
import shutil
import sys
from pathlib import Path


def _limit(memory: int, disk: int, tasks: int) -> None:
    """Hard limits, for what grows faster than the grader polls. Children inherit them."""
    if sys.platform != "linux":
        return
    import resource

    limits = {resource.RLIMIT_DATA: memory, resource.RLIMIT_FSIZE: disk, resource.RLIMIT_CORE: 0}
    if tasks:
        limits[resource.RLIMIT_NPROC] = tasks
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))


def main() -> None:
    inbox, scratch, memory, disk, tasks, *_ = sys.argv[1:]
    shutil.copytree(Path(inbox, "files"), scratch, dirs_exist_ok=True)
    os.chdir(scratch)
    _limit(int(memory), int(disk), int(tasks))

    import runpy

    runpy.run_path(str(Path(__file__).with_name("grading_kernel.py")))["serve"](Path(inbox))


if __name__ == "__main__":
    main()
