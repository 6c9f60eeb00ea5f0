"""End a rank under torchrun safely, whatever the code that it ran has left behind.

A gloo thread needs the GIL to let go of a collective's tensors, and may get to that well after the
collective has returned. That is harmless if `destroy_process_group` frees the group, since it then
waits for the threads without the GIL. It doesn't free a group that something else holds, and then:

- If the last holder is a DDP model, its destructor waits with the GIL, and the rank hangs.
- If the group lasts until Python shuts down, the thread is refused the GIL, and the rank aborts.
  `torch.distributed.nn` holds it that long, in default arguments, if it is first imported after
  `init_process_group`, as the first DDP model or optimizer does.

A script of one's own can see to it that nothing holds the group. One that runs a student's code
can't, so it does what a launched rank does: it never frees a group, and never shuts Python down.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ddplab.display import shell
from ddplab.instrument import torch_private


@contextmanager
def safe_exit() -> Iterator[None]:
    """A block that ends the process when it is left, with no exit handlers and no shutdown.

    Enter it before `init_process_group`.
    """
    if shell():
        raise RuntimeError(
            "safe_exit is for a script under torchrun. Here it would end the kernel."
        )
    groups = []

    def hold(_name: str, _place: object, _size: int, _ranks: object, create: Callable) -> Any:
        groups.append(create())
        return groups[-1]

    torch_private.intercept_group_creation(hold)
    status = 1
    try:
        yield
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
