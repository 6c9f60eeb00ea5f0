"""With `STRICT` in its environment, a rank under torchrun fails if gloo outlives its group.

Such a rank can abort or hang at its end, as `ddplab.safe_exit` explains, but only when one of
gloo's threads is late. This makes that rare failure a certain one.

Python loads this file as it starts, so it guards the stock command's ranks and not forked ones.
"""

import atexit
import contextlib
import os
from pathlib import Path

STRICT = {"PYTHONPATH": str(Path(__file__).parent)}
PF_EXITING = 4  # a thread that has been joined may be listed for a moment longer


def living_threads():
    threads = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            fields = (task / "stat").read_text().rpartition(")")[2]
            if not int(fields.split()[6]) & PF_EXITING:
                threads.add(int(task.name))
    return threads


def follow_gloo_threads():
    """Return a function that gives the living threads of the groups made from now on.

    They are known by their ids: a thread takes gloo's name only once it runs, which may be late.
    """
    from ddplab.instrument import torch_private

    started = set()

    def note(_name, _place, _size, _ranks, create):
        earlier = living_threads()
        group = create()
        started.update(living_threads() - earlier)
        return group

    torch_private.intercept_group_creation(note)
    return lambda: started & living_threads()


def watch():
    import torch.distributed as dist

    gloo_threads = follow_gloo_threads()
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
