"""Hiding a Mac's GPU from a rank on the CPU, as CUDA_VISIBLE_DEVICES hides NVIDIA's.

PyTorch takes that GPU for its default accelerator. `init_process_group()` with no backend then
makes a group that refuses tensors on the CPU, and `fully_shard` with no mesh moves the model.
"""

import torch

from ddplab.instrument.patching import find, patch


def hide() -> None:
    """From now on, PyTorch finds no `mps` in this process. Without one, it changes nothing."""
    built_for = torch.accelerator.current_accelerator()  # which asks no driver
    if built_for is None or built_for.type != "mps":
        return
    # PyTorch has no setting for it.
    patch("torch:_C._get_accelerator", lambda _: lambda check=None: torch.device("cpu"))
    patch("torch:_C._mps_is_available", lambda _: lambda: False)
    find("torch.backends.mps:is_available.cache_clear")()
    patch("torch.accelerator:current_accelerator", lambda _: lambda check_available=False: None)
