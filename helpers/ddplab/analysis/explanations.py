"""A sentence of explanation for each of PyTorch's common errors."""

import re

from ddplab.trace.events import Raised

_NO_SUCH_GPU = (
    "GPUs are numbered from 0 on each node, so choose one by the local rank, and start no "
    "more ranks on a node than it has GPUs."
)
_ASKS_FOR_GPU = (
    "Torch not compiled with CUDA",
    "_cuda_setDevice",
    "Found no NVIDIA driver",
    "No CUDA GPUs",
    "no CUDA-capable device",
    "without ATen_cuda library",
    "Cannot access accelerator device",
    "Tried to instantiate dummy base class",
    "does not match the current compilation's accelerator",
    "no accelerator support is found",
    "not linked with support for cuda",
    "with arguments from the 'CUDA' backend",
    "No supported gpu backend found",  # Lightning's
    "`CUDAAccelerator` can not run on your system",
)
_SIMULATE = "To try a script for GPUs without any, use `ddplab run --simulated-gpus N`."

# The first pattern that is found in an error's message applies.
_EXPLANATIONS = {
    r"Expected to have finished reduction": (
        "Some parameters got no gradient in the step before, so DDP never finished averaging. "
        "Remove or freeze them, or pass find_unused_parameters=True."
    ),
    r"Expected to mark a variable ready only once": (
        "One parameter got two gradients in a step. Use it only inside forward, call backward "
        "once for each forward, and pass use_reentrant=False to checkpoint."
    ),
    r'Unexpected key\(s\) in state_dict: "module\.': (
        'The state was saved from the DDP wrapper, which puts the prefix "module." before every '
        "key. Save model.module.state_dict(). With strict=False, nothing would be loaded."
    ),
    r'Missing key\(s\) in state_dict: "module\.': (
        'The DDP wrapper expects the prefix "module." before every key, and this state has none. '
        "Load it into model.module, or before wrapping."
    ),
    r"'DistributedDataParallel' object has no attribute": (
        "The wrapper doesn't pass on your model's attributes. They are on model.module."
    ),
    r"DDP expects same model|appears not to match (sizes|strides) of the same param": (
        "The ranks built different models. Look for a size that depends on the rank or its data."
    ),
    r"device_ids and output_device arguments only work with": (
        "device_ids is for a model that is already on that GPU. Move it first; on the CPU, leave "
        "device_ids out."
    ),
    r"(?s)DataLoader worker.*Default process group has not been initialized": (
        "A spawned loader worker is never in the group. Ask for the rank before the loader starts, "
        "and keep it in the dataset."
    ),
    r"Default process group has not been initialized": (
        "Every rank must join the group first, with dist.init_process_group."
    ),
    r"initialize the default process group twice": (
        "This rank has joined already. launch does that unless it is given init=False."
    ),
    r"doesn't have NCCL built in|ProcessGroupNCCL is only supported with GPUs": (
        f'NCCL needs GPUs and a CUDA build of PyTorch. On the CPU, use "gloo". {_SIMULATE}'
    ),
    r"doesn't have MPI built in": (
        'This build of PyTorch lacks that backend. On the CPU, use "gloo".'
    ),
    r"Invalid backend|Unknown (c10d )?backend": (
        'A backend is a communication library, not a device: "gloo" for the CPU, "nccl" for GPUs.'
    ),
    r"No backend type associated with device type cpu": (
        "This group takes only tensors on a GPU. With no backend named, PyTorch chooses the "
        "machine's GPU, a Mac's too. For tensors on the CPU, pass \"gloo\" to init_process_group."
    ),
    r"use_libuv was requested": (
        "PyTorch for Windows has no libuv in its store. Pass use_libuv=False to TCPStore."
    ),
    r"No module named '(resource|fcntl)'|module 'signal' has no attribute 'SIG(KILL|XFSZ|USR)": (
        "Linux and macOS have that, and Windows doesn't. Run this in WSL."
    ),
    r"invalid device ordinal": _NO_SUCH_GPU,
    r"Duplicate GPU detected": (
        "Two ranks are on one GPU. Call torch.cuda.set_device with the local rank first."
    ),
    r"busy or unavailable": (
        "No CUDA context could be made on that GPU. Look for a missing set_device; `ddplab doctor` "
        "checks exclusive compute mode, MIG and the scheduler's grant."
    ),
    r"Attempting to deserialize object on a CUDA device": (
        'These tensors were saved from a GPU, and this process has none. Pass map_location="cpu". '
        + _SIMULATE
    ),
    "|".join(_ASKS_FOR_GPU): f"This code asks for a GPU, and this process has none. {_SIMULATE}",
    r"CUDA_HOME environment variable|No module named '(triton|flash_attn|apex|xformers|cupy)'": (
        "That is for custom CUDA kernels, which need a real GPU and can't be simulated. For a dry "
        "run, switch to PyTorch's own operators."
    ),
    r"(has no attribute|cannot import name) 'ProcessGroupNCCL'": (
        "This build of PyTorch lacks NCCL, and NCCL's own options can't be simulated. Leave them "
        "out for a dry run."
    ),
    r"If capturable=True": (
        "capturable=True is for CUDA graphs, which need a real GPU and can't be simulated."
    ),
    r"SyncBatchNorm (expected input tensor to be on|layers only work with) GPU": (
        "SyncBatchNorm needs GPUs. On the CPU, keep BatchNorm or use GroupNorm."
    ),
    r"sampler option is mutually exclusive with shuffle": (
        "With a sampler, the sampler shuffles. Take shuffle=True off the DataLoader."
    ),
    r"Sampler' object has no attribute 'set_epoch'": (
        "This loader has no DistributedSampler, so every rank would read all of the data."
    ),
    r"Expected parameter `\w+`\s+of type (List\[)?torch\.Tensor": (
        "Collectives move tensors. Put the number in one, or use the _object form of the call."
    ),
    r"Timed out waiting|failed to pass monitoredBarrier|wait timeout after": (
        "Another rank didn't reach this call within the group's timeout. It is slow, or it took "
        "another path."
    ),
}
_UNFINISHED = (
    "Expected to have finished reduction in the prior iteration before starting a new one."
)


def explain(error: Raised) -> str:
    """The advice for this error, or "" if it isn't a common one."""
    if error.refusal:  # ddplab raised it, and the other refusals' messages hold their own advice
        return _NO_SUCH_GPU if error.refusal.reason == "no-such-gpu" else ""
    return next((text for key, text in _EXPLANATIONS.items() if re.search(key, error.message)), "")


def asks_for_gpu(error: Raised) -> bool:
    """Whether it is one of PyTorch's errors for a GPU that isn't there."""
    return any(words in error.message for words in _ASKS_FOR_GPU)


def unused_indices(message: str) -> list[int]:
    """The positions of the parameters that DDP's "finished reduction" error complains of."""
    found = re.search(r"indices which did not receive grad for rank \d+: ([\d ]+)", message)
    return list(map(int, found[1].split())) if found else []


def naming_unused(names: list[str]) -> str:
    """That error's first sentence, and the names in place of its paragraphs of guesses."""
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"{_UNFINISHED}\nParameters without a gradient: {', '.join(names[:10])}{more}"
