"""With `STRICT` in its environment, a rank under torchrun fails if gloo outlives its group.

Such a rank can abort or hang at its end, as `ddplab.safe_exit` explains, but only when one of
gloo's threads is late. This makes that rare failure a certain one.
"""

import atexit
import contextlib
import os
from pathlib import Path

STRICT = {"PYTHONPATH": str(Path(__file__).parent)}
PF_EXITING = 4  # a thread that has been joined may be listed for a moment longer


def gloo_threads():
    threads = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name, _, fields = (task / "stat").read_text().rpartition(")")
            if "gloo" in name and not int(fields.split()[6]) & PF_EXITING:
                threads.append(int(task.name))
    return threads


def watch():
    import torch.distributed as dist

    destroy, outlived = dist.destroy_process_group, []

    def destroy_and_look():
        destroy()
        outlived.extend(gloo_threads())

    def judge():
        if outlived or gloo_threads():
            os.write(2, b"destroy_process_group did not end gloo's threads.\n")
            os._exit(1)

    dist.destroy_process_group = destroy_and_look
    atexit.register(judge)


if os.environ.get("TORCHELASTIC_RUN_ID") not in (None, "ddplab"):  # the second is `ddplab run`
    watch()
