"""What a script can ask about a simulated GPU: its name, its abilities and its memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ddplab.instrument.patching import find
from ddplab.instrument.simulated_gpus import callers
from ddplab.instrument.simulated_gpus.node import Node
from ddplab.instrument.simulated_gpus.places import allocated, peak


@dataclass(frozen=True)
class Properties:
    """Made up, and modern enough for a script to choose bfloat16 and TF32."""

    uuid: str
    name: str = "simulated GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 80 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def install(node: Node) -> None:
    def properties(device: Any = None) -> Properties:
        return Properties(f"simulated-{node.cuda_argument(device)}")

    def statistics(device: Any = None) -> dict[str, Any]:
        gpu = node.cuda_argument(device)
        sizes = {"all": {"current": allocated[gpu], "peak": peak[gpu]}}
        kinds = ("allocated", "reserved", "active", "requested")
        return {f"{kind}_bytes": sizes for kind in kinds} | {"num_alloc_retries": 0, "num_ooms": 0}

    def reset_peak(device: Any = None) -> None:
        gpu = node.cuda_argument(device)
        peak[gpu] = allocated[gpu]

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return Properties.total_memory - allocated[
            node.cuda_argument(device)
        ], Properties.total_memory

    def summary(device: Any = None, abbreviated: bool = False) -> str:
        gpu = node.cuda_argument(device)
        return f"cuda:{gpu} (simulated): {allocated[gpu]} bytes in tensors, and {peak[gpu]} at most"

    answers: dict[str, Callable[..., Any]] = {
        "torch.cuda:get_device_properties": properties,
        "torch.cuda:get_device_name": lambda device=None: properties(device).name,
        "torch.cuda:get_device_capability": lambda device=None: (properties(device).major, 0),
        "torch.cuda:is_bf16_supported": lambda including_emulation=True: True,
        "torch.cuda:is_tf32_supported": lambda: True,
        "torch.cuda:can_device_access_peer": lambda device, peer_device: True,
        "torch.cuda:is_current_stream_capturing": lambda: False,
        "torch.cuda:memory_summary": summary,
        "torch.cuda:mem_get_info": free_and_total,
        "torch.accelerator:get_memory_info": free_and_total,
        "torch.accelerator:reset_peak_memory_stats": reset_peak,
    }
    for target, function in answers.items():
        callers.answer(target, function)
    callers.replace("torch.cuda.nccl:version", lambda: (2, 27, 0, "simulated"))
    find("torch.utils.flop_counter:")  # imported with a CUDA version, it complains about Triton
    callers.replace("torch.version:cuda", torch.version.cuda or "12.8.0+simulated")
    # PyTorch works out the other statistics from these.
    callers.replace("torch.cuda.memory:memory_stats_as_nested_dict", statistics)
    for module in ("torch.cuda", "torch.cuda.memory"):
        callers.replace(f"{module}:reset_peak_memory_stats", reset_peak)
    for module in ("torch.accelerator", "torch.accelerator.memory"):
        callers.replace(f"{module}:memory_stats", torch.cuda.memory_stats)
