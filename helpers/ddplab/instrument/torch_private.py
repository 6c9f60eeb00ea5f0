"""The private names of PyTorch that ddplab uses, and interceptors for its private functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ddplab.instrument import gloo_race
from ddplab.instrument.patching import applied, find, patch, patch_operator
from ddplab.instrument.targets.communication import (
    FUNCTIONAL_ALL_REDUCES,
    FUNCTIONAL_WAIT,
    NEW_PROCESS_GROUP,
)
from ddplab.instrument.targets.training import DDP
from ddplab.trace import events

Function = TypeVar("Function", bound=Callable[..., Any])

_BACKEND_SELECT = find("torch:_C.DispatchKey.BackendSelect")
BELOW_KERNEL = find("torch:_C._dispatch_keyset_full_after")(_BACKEND_SELECT)
_FRAME_ACTION = find("torch:_C._dynamo.eval_frame._FrameAction")
_FRAME_STRATEGY = find("torch:_C._dynamo.eval_frame._FrameExecStrategy")
_set_frame_strategy = find("torch:_C._dynamo.eval_frame.set_code_exec_strategy")
_CPU = find("torch:_C.DispatchKey.CPU")
_dispatch_keys = find("torch:_C._dispatch_keys")
_dispatch_modes = find("torch:_C._len_torch_dispatch_stack")
_function_transform = find("torch:_C._functorch.peek_interpreter_stack")
_libraries: dict[str, torch.library.Library] = {}  # an operator has our kernel while this lives

# The id of the backward pass that this thread is in, or -1.
backward_pass: Callable[[], int] = find("torch:_C._current_graph_task_id")
# Runs a function when the current backward pass has computed every gradient.
after_backward: Callable[[Callable[[], None]], None] = find(
    "torch:autograd.Variable._execution_engine.queue_callback"
)
unbox_group: Callable[[Any], dist.ProcessGroup] = find("torch.distributed:ProcessGroup.unbox")
unbox_work: Callable[[Any], dist.Work] = find("torch.distributed:Work.unbox")
# A handle that is complete when the future is.
work_from_future: Callable[[Any], dist.Work] = find(
    "torch:_C._distributed_c10d._create_work_from_future"
)
# The place in its group of the rank whose message a recv has received.
source_rank: Callable[[dist.Work], int] = find("torch.distributed:Work._source_rank")
# Counts a tensor's changes in place.
version: Callable[[torch.Tensor], int] = find("torch:Tensor._version.__get__")
# The index in an argument of `torch.cuda.set_device`, or the error that it raises.
cuda_index: Callable[[Any], int] = find("torch.cuda:_get_device_index")

# The innermost Python code while a backward pass runs on the CPU.
BACKWARD_CODE = find("torch.autograd.graph:_engine_run_backward").__code__

# The Python function that is running when DDP's C++ code issues a collective.
DDP_CALLERS = {
    find(target).__name__: origin
    for target, origin in {
        "torch.distributed.utils:_verify_param_shape_across_processes": events.DDP_CONSTRUCTION,
        "torch.distributed.utils:_sync_params_and_buffers": events.DDP_CONSTRUCTION,
        f"{DDP}._distributed_broadcast_coalesced": events.DDP_BUFFER_BROADCAST,
        f"{DDP}._pre_forward": events.DDP_BUCKET_REBUILD,
        "torch.autograd.graph:_engine_run_backward": events.DDP_GRADIENT_SYNC,
    }.items()
}

# Imported by the first optimizer, DDP model or sharded checkpoint of a process, which is slow.
LAZY_MODULES = ("torch._dynamo", "torch.profiler._cupti_monitor", "torch.distributed.checkpoint")


def outside_dynamo(function: Function, with_callees: bool = True) -> Function:
    """Keep `torch.compile` from taking a function of ours, as it starts, for one to compile."""
    callees = _FRAME_ACTION.SKIP if with_callees else _FRAME_ACTION.DEFAULT
    _set_frame_strategy(function.__code__, _FRAME_STRATEGY(_FRAME_ACTION.SKIP, callees))
    return function


def intercept_c10d(name: str, make_kernel: Callable[[Callable[..., Any], list[str]], Any]) -> None:
    """Give an operator the kernel `make_kernel(redispatch, parameter_names)`.

    A dispatcher kernel sees the calls that DDP makes from C++, which a patch of
    `torch.distributed` would miss. It goes on with `redispatch(keys & BELOW_KERNEL, *args)`.
    """
    _libraries[name] = torch.library.Library("c10d", "IMPL")
    patch_operator(
        f"c10d.{name}",
        _libraries[name],
        lambda redispatch, names: make_kernel(gloo_race.avoiding(name, redispatch), names),
    )


@contextmanager
def without_kernel(name: str) -> Iterator[None]:
    """Take our kernel off a c10d operator until the block ends."""
    _libraries.pop(name)._destroy()
    try:
        yield
    finally:
        library = _libraries[name] = torch.library.Library("c10d", "IMPL")
        patch_operator(
            f"c10d.{name}", library, lambda *_: applied[f"torch:ops.c10d.{name}.default"]
        )


def before_functional_all_reduce(function: Callable[[], Any]) -> None:
    """Call `function` first. DTensor and compiled code reach the group through these, in C++."""

    def make_kernel(redispatch: Any, parameters: list[str]) -> Callable[..., Any]:
        def kernel(keys: Any, *args: Any) -> Any:
            function()
            return redispatch(keys & BELOW_KERNEL, *args)

        return outside_dynamo(kernel)

    library = _libraries["functional"] = torch.library.Library("_c10d_functional", "IMPL")
    for name in FUNCTIONAL_ALL_REDUCES:
        patch_operator(name, library, make_kernel)


def after_functional_wait(function: Callable[[], Any]) -> None:
    """Call `function` whenever DTensor or compiled code has waited for a collective."""

    def make_kernel(redispatch: Any, parameters: list[str]) -> Callable[..., Any]:
        def kernel(keys: Any, tensor: torch.Tensor) -> Any:
            result = redispatch(keys & BELOW_KERNEL, tensor)
            function()
            return result

        return outside_dynamo(kernel)

    library = _libraries[FUNCTIONAL_WAIT] = torch.library.Library("_c10d_functional", "IMPL")
    patch_operator(FUNCTIONAL_WAIT, library, make_kernel)


def collective_counter(group: dist.ProcessGroup | None) -> Callable[[], int]:
    """A function that gives how many collectives the group has begun; always 0 if it can't tell."""
    with suppress(AttributeError, RuntimeError):
        count = group._get_sequence_number_for_group  # type: ignore[union-attr]
        count()
        return count
    return lambda: 0


def reduction_name(boxed: Any) -> str:
    return dist.ReduceOp.RedOpType(boxed.op()).name


def intercept_group_creation(
    interceptor: Callable[[str, int | None, int, list[int], Callable[[], Any]], Any],
) -> None:
    """Route `init_process_group` and `new_group` through `interceptor`.

    It gets the group's name, this rank's place in it, its size, its ranks (none for the default
    group) and a function that proceeds.
    """

    def intercepted(
        create: Any, size: int, rank: int | None, ranks: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        name = args[2] if len(args) > 2 else kwargs["group_name"]
        return interceptor(
            name, rank, size, ranks, lambda: create(size, rank, ranks, *args, **kwargs)
        )

    _around(NEW_PROCESS_GROUP, intercepted)


def intercept_store_connection(
    interceptor: Callable[[str, int, Callable[[int], dist.Store]], dist.Store],
) -> None:
    """Route env:// and tcp:// rendezvous through `interceptor(host, port, connect_to_port)`."""

    def intercepted(connect: Any, host: str, port: int, *args: Any, **kwargs: Any) -> dist.Store:
        return interceptor(host, port, lambda chosen: connect(host, chosen, *args, **kwargs))

    _around("torch.distributed.rendezvous:_create_c10d_store", intercepted)


def replace_group_timeouts(timeout: timedelta) -> None:
    """Give every group this timeout, whatever the program asks for."""
    _around(
        NEW_PROCESS_GROUP,
        lambda create, *args, **kwargs: create(*args, **kwargs | {"timeout": timeout}),
    )


def is_traced() -> bool:
    """Whether something notes or transforms each operation, so that one of ours would count."""
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(capturing or torch.jit.is_tracing() or _dispatch_modes() or _function_transform())


def is_in_host_memory(tensor: torch.Tensor) -> bool:
    """`is_cpu`, whatever simulated GPUs make a tensor say."""
    return _dispatch_keys(tensor).has(_CPU)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def comm_hooks(wrapper: torch.nn.Module) -> list[Any]:
    """The communication hooks that were registered on a DDP wrapper."""
    return [hook for hook, _ in vars(wrapper)["_comm_hooks"]]


def is_normalization(module: torch.nn.Module) -> bool:
    """Whether a module's buffers are the running statistics of BatchNorm or InstanceNorm."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def has_parts(module: torch.nn.Module) -> bool:
    """Whether a module has layers or parameters, which a loss or a transform doesn't."""
    return bool(module._modules or module._parameters)


def _around(target: str, function: Callable[..., Any]) -> None:
    """Patch the target to call `function(original, *args, **kwargs)`."""
    patch(target, lambda original: lambda *args, **kwargs: function(original, *args, **kwargs))
