"""Every private PyTorch name that ddplab relies on, so that a new release breaks one file."""

import functools
import importlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddplab.trace import events


class UnsupportedTorch(RuntimeError):
    """This PyTorch lacks something that ddplab needs."""


def _find(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        raise UnsupportedTorch(
            f"ddplab needs {module}.{path}, which torch {torch.__version__} doesn't have. "
            "Install a tested release: pip install torch==2.13.0"
        ) from None


_c10d = "torch.distributed.distributed_c10d"
_DDP = "DistributedDataParallel"
_op_names = _find("torch", "_C._dispatch_get_all_op_names")
_BACKEND_SELECT = _find("torch", "_C.DispatchKey.BackendSelect")
_BELOW_BACKEND_SELECT = _find("torch", "_C._dispatch_keyset_full_after")(_BACKEND_SELECT)
_library = torch.library.Library("c10d", "IMPL")

# The id of the backward pass that this thread is in, or -1.
backward_pass: Callable[[], int] = _find("torch", "_C._current_graph_task_id")
# Runs a function when the current backward pass has computed every gradient.
after_backward: Callable[[Callable[[], None]], None] = _find(
    "torch", "autograd.Variable._execution_engine.queue_callback"
)
unbox_group: Callable[[Any], dist.ProcessGroup] = _find("torch.distributed", "ProcessGroup.unbox")
unbox_work: Callable[[Any], dist.Work] = _find("torch.distributed", "Work.unbox")
# Counts a tensor's changes in place.
version: Callable[[torch.Tensor], int] = _find("torch", "Tensor._version.__get__")
# The index in an argument of `torch.cuda.set_device`, or the error that it raises.
cuda_index: Callable[[Any], int] = _find("torch.cuda", "_get_device_index")

# The Python function that is running when DDP's C++ code issues a collective.
DDP_CALLERS = {
    _find(f"torch.{module}", function).__name__: origin
    for module, function, origin in [
        ("distributed.utils", "_verify_param_shape_across_processes", events.DDP_CONSTRUCTION),
        ("distributed.utils", "_sync_params_and_buffers", events.DDP_CONSTRUCTION),
        ("nn.parallel", f"{_DDP}._distributed_broadcast_coalesced", events.DDP_BUFFER_BROADCAST),
        ("nn.parallel", f"{_DDP}._pre_forward", events.DDP_BUCKET_REBUILD),
        ("autograd.graph", "_engine_run_backward", events.DDP_GRADIENT_SYNC),
    ]
}

# Imported by the first optimizer or DDP model of a process, at a cost of seconds.
LAZY_MODULES = ("torch._dynamo", "torch.profiler._cupti_monitor")

Interceptor = Callable[[str, dict[str, Any], Callable[[], Any]], Any]


def intercept_c10d(names: set[str], interceptor: Interceptor) -> None:
    """Route the named operators through `interceptor(name, arguments, proceed)`.

    A dispatcher kernel sees the calls that DDP makes from C++, which a patch of
    `torch.distributed` would miss.
    """

    def register(name: str) -> None:
        path = f"ops.c10d.{name}.default"
        redispatch = _find("torch", f"{path}.redispatch")
        parameters = [argument.name for argument in _find("torch", f"{path}._schema").arguments]

        def kernel(keys: Any, *args: Any) -> Any:
            arguments = dict(zip(parameters, args, strict=False))
            below = keys & _BELOW_BACKEND_SELECT
            return interceptor(name, arguments, lambda: redispatch(below, *args))

        _library.impl(name, kernel, "BackendSelect", with_keyset=True)

    present = set(_op_names())
    for name in names:
        if f"c10d::{name}" in present:
            register(name)


def reduction_name(boxed: Any) -> str:
    return dist.ReduceOp.RedOpType(boxed.op()).name


def intercept_group_creation(
    interceptor: Callable[[str, int | None, int, list[int], Callable[[], Any]], Any],
) -> None:
    """Route `init_process_group` and `new_group` through `interceptor`.

    It gets the group's name, this rank's place in it, its size, its ranks (none for the default
    group) and a function that proceeds.
    """
    create = _find(_c10d, "_new_process_group_helper")

    def intercepted(
        size: int, rank: int | None, ranks: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        name = args[2] if len(args) > 2 else kwargs["group_name"]
        return interceptor(
            name, rank, size, ranks, lambda: create(size, rank, ranks, *args, **kwargs)
        )

    vars(importlib.import_module(_c10d))["_new_process_group_helper"] = intercepted


def intercept_store_connection(
    interceptor: Callable[[str, int, Callable[[int], dist.Store]], dist.Store],
) -> None:
    """Route env:// and tcp:// rendezvous through `interceptor(host, port, connect_to_port)`."""
    module = "torch.distributed.rendezvous"
    connect = _find(module, "_create_c10d_store")

    def intercepted(host: str, port: int, *args: Any, **kwargs: Any) -> dist.Store:
        return interceptor(host, port, lambda chosen: connect(host, chosen, *args, **kwargs))

    vars(importlib.import_module(module))["_create_c10d_store"] = intercepted


def replace_group_timeouts(timeout: timedelta) -> None:
    """Give every group this timeout, whatever the program asks for."""
    create = _find(_c10d, "_new_process_group_helper")

    def patient(*args: Any, **kwargs: Any) -> Any:
        return create(*args, **kwargs | {"timeout": timeout})

    vars(importlib.import_module(_c10d))["_new_process_group_helper"] = patient


def intercept_backward(interceptor: Callable[[Callable[[], Any]], Any]) -> None:
    """Route `backward` and `autograd.grad` through `interceptor(proceed)`."""
    run = _find("torch.autograd", "_engine_run_backward")
    vars(torch.autograd)["_engine_run_backward"] = lambda *args, **kwargs: interceptor(
        functools.partial(run, *args, **kwargs)
    )


def intercept_loaders(
    begin: Callable[[Any, Any, Callable[[], None]], None],
    request: Callable[[Any, Callable[[], Any]], Any],
    deliver: Callable[[Any, Callable[[], Any]], Any],
) -> None:
    """Route a DataLoader's iterator through these. Each gets it first, and `proceed` last.

    `begin` starts a pass, and gets the loader too; `request` takes a batch's indices from the
    sampler; `deliver` hands over a batch.
    """
    module, name = "torch.utils.data.dataloader", "_BaseDataLoaderIter"
    create, reset, next_index, next_batch = (
        _find(module, f"{name}.{method}")
        for method in ("__init__", "_reset", "_next_index", "__next__")
    )

    def again(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        begin(iterator, loader, lambda: reset(iterator, loader, first_iter))

    base = _find(module, name)
    base.__init__ = lambda self, loader: begin(self, loader, lambda: create(self, loader))
    base._reset = again
    base._next_index = lambda self: request(self, lambda: next_index(self))
    base.__next__ = lambda self: deliver(self, lambda: next_batch(self))


def has_parts(module: torch.nn.Module) -> bool:
    """False for a loss or a transform: it has neither layers nor parameters. Must be quick."""
    return bool(module._modules or module._parameters)


def replace_cuda_start(replacement: Callable[[], None]) -> None:
    """Call `replacement` wherever PyTorch would start CUDA."""
    _find("torch.cuda", "_lazy_init")
    torch.cuda._lazy_init = replacement
