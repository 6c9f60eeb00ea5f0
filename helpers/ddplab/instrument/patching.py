"""The list of everything in PyTorch that ddplab patches, and the one way to patch it.

Each patch first compares PyTorch's parameters with those listed here, so that a release which has
changed them gets an error, and never a wrong record.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

DDP = "torch.nn.parallel:DistributedDataParallel"
LOADER_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
NEW_PROCESS_GROUP = "torch.distributed.distributed_c10d:_new_process_group_helper"
RENDEZVOUS = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
SUBPROCESS_HANDLER = (
    "torch.distributed.elastic.multiprocessing.subprocess_handler:SubprocessHandler"
)
CASTS = ("float", "double", "half", "bfloat16")

# A signature is the parameters' names. A last "..." stands for any more, which a patch ignores.
_OPERATORS = {
    "allreduce_": "tensors, process_group, reduce_op, ...",
    "allreduce_coalesced_": "tensors, process_group, reduce_op, ...",
    "broadcast_": "tensors, process_group, root_rank, ...",
    "reduce_": "tensors, process_group, reduce_op, root_rank, ...",
    "allgather_": "output_tensors, input_tensors, process_group, ...",
    "_allgather_base_": "output_tensor, input_tensor, process_group, ...",
    "allgather_coalesced_": "output_lists, input_list, process_group, ...",
    "allgather_into_tensor_coalesced_": "outputs, inputs, process_group, ...",
    "gather_": "output_tensors, input_tensors, process_group, root_rank, ...",
    "scatter_": "output_tensors, input_tensors, process_group, root_rank, ...",
    "reduce_scatter_": "output_tensors, input_tensors, process_group, reduce_op, ...",
    "_reduce_scatter_base_": "output_tensor, input_tensor, process_group, reduce_op, ...",
    "reduce_scatter_tensor_coalesced_": "outputs, inputs, process_group, reduce_op, ...",
    "alltoall_": "output_tensors, input_tensors, process_group, ...",
    "alltoall_base_": "output, input, process_group, output_split_sizes, input_split_sizes, ...",
    "barrier": "tensor, process_group, ...",
    "monitored_barrier_": "tensor, process_group, ...",
    "send": "tensors, process_group, dst, tag",
    "recv_": "tensors, process_group, src, tag",
    "recv_any_source_": "tensors, process_group, tag",
}

# Calls that simulated GPUs refuse, whatever their arguments. They don't start CUDA, and so would
# give a made-up answer or an odd error.
NEED_A_REAL_GPU = (
    *(
        f"torch.cuda:{name}"
        for name in torch.cuda.memory.__all__
        if name.islower() and hasattr(torch.cuda, name)
    ),
    "torch.cuda:device.__enter__",
    "torch.cuda:Stream.__new__",
    "torch.cuda:Event.__new__",
    "torch.accelerator:synchronize",
    "torch:Tensor.pin_memory",
    "torch.nn:DataParallel.__init__",
)

# What only the course's checks patch, to hold a result back or to notice a wait.
FOR_CHECKS = {
    **{
        f"torch.distributed:ProcessGroup.{method}": "self, tensors, ..."
        for method in ("allreduce", "allreduce_coalesced", "broadcast", "send", "recv")
    },
    "torch.distributed:ProcessGroup.recv_anysource": "self, arg0, arg1",
    "torch:Future.wait": "self",
    "torch:save": "obj, f, ...",
    "torch.distributed:init_process_group": "...",  # its decorators hide its signature
}

# Each target, as "module:attribute", and its signature.
SIGNATURES = {
    # Communication.
    **{f"torch:ops.c10d.{name}.default": signature for name, signature in _OPERATORS.items()},
    "torch.distributed:Work.wait": "self, timeout",
    NEW_PROCESS_GROUP: (
        "group_size, group_rank, global_ranks_in_group, backend, store, group_name, "
        "backend_options, timeout, ..."
    ),
    "torch.distributed.rendezvous:_create_c10d_store": "hostname, port, ...",
    # torchrun's agent.
    f"{SUBPROCESS_HANDLER}._popen": "self, args, env",
    f"{RENDEZVOUS}:_delay": "seconds",
    f"{RENDEZVOUS}:_BackendRendezvousStateHolder.__init__": (
        "self, backend, settings, cache_duration"
    ),
    f"{RENDEZVOUS}:get_method_name": "depth",
    # Training.
    f"{DDP}.__init__": "self, module, device_ids, output_device, ...",
    f"{DDP}.forward": "self, *inputs, **kwargs",
    "torch.nn:Module.__call__": "self, *args, **kwargs",
    "torch.autograd:_engine_run_backward": "t_outputs, *args, **kwargs",
    # Data.
    f"{LOADER_ITERATOR}.__init__": "self, loader",
    f"{LOADER_ITERATOR}._reset": "self, loader, first_iter",
    f"{LOADER_ITERATOR}._next_index": "self",
    f"{LOADER_ITERATOR}.__next__": "self",
    "torch.utils.data:DistributedSampler.__iter__": "self",
    # Simulated GPUs.
    "torch.cuda:_lazy_init": "",
    "torch.cuda:is_available": "",
    "torch.cuda:device_count": "",
    "torch.cuda:current_device": "",
    "torch.cuda:set_device": "device",
    "torch.accelerator:is_available": "",
    "torch.accelerator:current_accelerator": "check_available",
    "torch.accelerator:device_count": "",
    "torch.accelerator:current_device_index": "",
    "torch.accelerator:set_device_index": "device",
    **dict.fromkeys(("torch:load", "torch.serialization:load"), "f, map_location, ..."),
    "torch:device": "...",  # a compiled class, which states no signature
    "torch:Tensor.to": "*args, **kwargs",
    "torch:Tensor.cuda": "device, ...",
    "torch:Tensor.cpu": "memory_format",
    **{f"torch:Tensor.{name}": "memory_format" for name in CASTS},
    "torch.nn:Module.to": "self, *args, **kwargs",
    "torch.nn:Module.cuda": "self, device",
    "torch.nn:Module.cpu": "self",
    **{f"torch.nn:Module.{name}": "self" for name in CASTS},
    **dict.fromkeys(NEED_A_REAL_GPU, "..."),
    **FOR_CHECKS,
}

# What stands in each patched target's place in this process.
applied: dict[str, Any] = {}


class UnsupportedTorch(RuntimeError):
    """This PyTorch lacks something that ddplab needs, or has changed its signature."""


def find(target: str) -> Any:
    """The object that "module:attribute" names in PyTorch."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        raise _unsupported(target, f", which torch {torch.__version__} doesn't have") from None


def patch(target: str, wrap: Callable[[Any], Any]) -> None:
    """Put `wrap(original)` in the target's place. A second patch wraps the first."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    replacement = wrap(_checked(target))
    setattr(find(f"{module}:{owner}"), name, replacement)
    applied[target] = replacement


@contextmanager
def patched(target: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Like `patch`, until the block ends."""
    original = find(target)
    patch(target, wrap)
    try:
        yield
    finally:
        patch(target, lambda _: original)


def patch_operator(
    name: str, library: torch.library.Library, make_kernel: Callable[[Any, list[str]], Any]
) -> None:
    """Give a c10d operator the dispatcher kernel `make_kernel(redispatch, parameter_names)`."""
    target = f"torch:ops.c10d.{name}.default"
    parameters = _parameters(_checked(target))
    applied[target] = make_kernel(find(f"{target}.redispatch"), parameters)
    library.impl(name, applied[target], "BackendSelect", with_keyset=True)


def _checked(target: str) -> Any:
    """The target, if its signature is the listed one."""
    original, expected = find(target), SIGNATURES[target]
    if expected == "..." or original is applied.get(target):
        return original
    found = ", ".join(_parameters(original))
    open_ended = expected.endswith("...") and f"{found}, ".startswith(expected.removesuffix("..."))
    if found != expected and not open_ended:
        raise _unsupported(
            target, f"({expected}), which in torch {torch.__version__} takes ({found})"
        )
    return original


def _parameters(function: Any) -> list[str]:
    if schema := getattr(function, "_schema", None):  # an operator
        return [argument.name for argument in schema.arguments]
    if inspect.isfunction(function):
        stars: dict[Any, str] = {
            inspect.Parameter.VAR_POSITIONAL: "*",
            inspect.Parameter.VAR_KEYWORD: "**",
        }
        parameters = inspect.signature(function).parameters.values()
        return [stars.get(parameter.kind, "") + parameter.name for parameter in parameters]
    # A compiled function gives its signature only in its docstring: that of its first overload.
    text = (function.__doc__ or "").strip()
    first_line = text.rpartition("Overloaded function.\n\n1. ")[2].partition("\n")[0]
    return re.findall(r"(?:^\w+\(|, )(\**\w+)", first_line)


def _unsupported(target: str, change: str) -> UnsupportedTorch:
    return UnsupportedTorch(
        f"ddplab needs {target.replace(':', '.')}{change}. "
        "Install a tested release: pip install torch==2.13.0"
    )
