"""Which node and GPUs each rank gets, expressed as torchrun's environment variables."""

import os
import socket
import sys

import psutil

from ddplab.trace.events import Rank

_NO_GPUS = "-1" if sys.platform == "win32" else ""  # Windows drops a variable that is set to ""


def environment(rank: Rank, world_size: int, nodes: int, gpus: list[str] | None) -> dict[str, str]:
    """The caller's environment as `rank` sees it.

    `gpus` is empty for a run on the CPU, and None to leave the choice to the program.
    """
    per_node = world_size // nodes
    node, local_rank = divmod(rank, per_node)
    placed = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
        "MASTER_ADDR": "127.0.0.1",
        # Rank 0 serves the store before any code runs, so env:// only has to connect to it.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "MPLBACKEND": "agg",
    }
    if gpus is not None:
        own = gpus[node * per_node : (node + 1) * per_node]
        placed["CUDA_VISIBLE_DEVICES"] = ",".join(own) or _NO_GPUS
    if interface := _loopback_interface():
        placed |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return {"OMP_NUM_THREADS": "1", **os.environ, **{k: str(v) for k, v in placed.items()}}


def _loopback_interface() -> str | None:
    if sys.platform == "win32":  # gloo knows it by the name that psutil gives, not by `socket`'s
        for name, addresses in psutil.net_if_addrs().items():
            if name.isascii() and any(found.address == "127.0.0.1" for found in addresses):
                return name
        return None
    return "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"


def gpus_for_nccl(world_size: int) -> list[str]:
    """One GPU a rank, named as CUDA_VISIBLE_DEVICES names them, or the reason there are none."""
    import torch
    import torch.distributed as dist

    instead = "Leave backend out to run on the CPU; simulated_gpus=N practises GPU placement."
    if not dist.is_nccl_available():
        raise RuntimeError(
            f'backend="nccl" needs a CUDA build of PyTorch on Linux, and torch {torch.__version__} '
            f"was built without NCCL. {instead}"
        )
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if count < world_size:
        limit = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible!r})"
        raise RuntimeError(
            f'backend="nccl" needs one GPU a rank: {world_size} wanted, {count} visible{limit}. '
            f"{instead}"
        )
    names = [name.strip() for name in visible.split(",")] if visible else map(str, range(count))
    return list(names)[:world_size]
