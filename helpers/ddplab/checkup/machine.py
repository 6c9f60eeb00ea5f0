"""Cores, memory and backends, and a real all-reduce."""

import sys
from collections.abc import Iterator
from typing import Literal

from ddplab.analysis.words import counted
from ddplab.checkup.remark import Remark
from ddplab.launcher.api import launch
from ddplab.launcher.capacity import capacity

_GIB = 2**30
_ENOUGH_MEMORY = 2 * _GIB


def resources() -> Iterator[Remark]:
    cores, memory = capacity()
    text = f"{counted(cores, 'core')}, {memory / _GIB:.1f} GiB of memory"
    if memory < _ENOUGH_MEMORY:
        remedy = "Allow 2 GiB or more, and shut down the kernels of lessons that you aren't using."
        yield Remark("caution", "Machine", f"{text}: ranks may be killed for lack of it.", remedy)
    elif cores < 2:
        remedy = "Allow two cores or more before you time anything. Results are right on one."
        yield Remark("caution", "Machine", f"{text}: the ranks have to take turns.", remedy)
    else:
        yield Remark("ok", "Machine", text)
    if sys.platform == "win32":
        text = "On Windows, lesson 07's kills and the emulated link of lessons 09, 10, 14 and 15 "
        remedy = "For the whole course, and much faster launches, install it in WSL."
        yield Remark("caution", "Machine", f"{text}don't run.", remedy)


def backends() -> Iterator[Remark]:
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_gloo_available()):
        remedy = "Install a build from pytorch.org/get-started; they all have it."
        yield Remark("problem", "Backends", "This PyTorch was built without gloo.", remedy)
    elif dist.is_nccl_available():
        yield Remark("ok", "Backends", "gloo for the CPU, NCCL for GPUs")
    else:
        yield Remark("ok", "Backends", "gloo for the CPU; this build has no NCCL")


def all_reduce(backend: Literal["gloo", "nccl"] = "gloo", ranks: int = 2) -> Iterator[Remark]:
    what = f"{counted(ranks, 'rank')} on {backend}"
    remedy = {
        "gloo": "Ranks talk over the loopback interface and write to the temporary folder: see "
        "that no firewall or sandbox forbids either, and that the disk isn't full.",
        "nccl": "Run again with NCCL_DEBUG=INFO for NCCL's own account. In a container, raise "
        "--shm-size. If NCCL_P2P_DISABLE=1 cures it, ask your administrator about PCI ACS.",
    }[backend]
    try:
        sums = launch(_add_up, backend, world_size=ranks, backend=backend, quiet=True).results
    except (RuntimeError, OSError, ValueError) as error:
        printed = "\n".join(getattr(getattr(error, "run", None), "output", [])).splitlines()[-8:]
        yield Remark("problem", "All-reduce", "\n".join([f"{what}: {error}", *printed]), remedy)
        return
    expected = ranks * (ranks + 1) / 2
    if sums == [expected] * ranks:
        yield Remark("ok", "All-reduce", f"{what} got the right sum")
    else:
        yield Remark("problem", "All-reduce", f"{what} got {sums}, not {expected}.", remedy)


def _add_up(backend: str) -> float:
    import torch
    import torch.distributed as dist

    value = torch.tensor(dist.get_rank() + 1.0, device="cuda" if backend == "nccl" else "cpu")
    dist.all_reduce(value)
    return value.item()
