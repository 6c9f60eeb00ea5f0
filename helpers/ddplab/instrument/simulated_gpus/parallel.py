"""DDP, device meshes and FSDP, which run on the CPU while the script gives them GPUs."""

import os
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ddplab.instrument.patching import find
from ddplab.instrument.simulated_gpus import callers
from ddplab.instrument.simulated_gpus.devices import Device, half_moved, tensors_in
from ddplab.instrument.simulated_gpus.nccl import Nccl
from ddplab.instrument.simulated_gpus.node import Node
from ddplab.instrument.simulated_gpus.places import CPU, Place, Places, put, storage_of
from ddplab.instrument.targets.gpus import FSDP1, MESH
from ddplab.instrument.targets.training import DDP

_move_inputs = find("torch.distributed.utils:_to_kwargs")


class Parallel:
    """Each method stands in for a PyTorch function, and gets that function first."""

    def __init__(self, node: Node, places: Places, nccl: Nccl) -> None:
        self._node, self._places, self._nccl = node, places, nccl
        self._input_hooks: WeakKeyDictionary[nn.Module, RemovableHandle] = WeakKeyDictionary()

    def install(self) -> None:
        warnings.filterwarnings("ignore", "DTensor random operators .* on cpu device mesh")
        callers.around(f"{DDP}.__init__", self._wrap)
        callers.around(f"{DDP}._passing_sync_batchnorm_handle", self._allow_sync_batch_norm)
        callers.around(f"{MESH}.__init__", self._make_mesh)
        callers.around("torch.distributed.fsdp:fully_shard", self._fully_shard)
        callers.around(f"{FSDP1}.__init__", self._wrap_in_fsdp1)

    def _wrap(
        self,
        original: Any,
        wrapper: DistributedDataParallel,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        parameters = [value for name, value in module.named_parameters() if name not in ignored]
        places = {self._places.of(parameter) for parameter in parameters}
        gpus = {place.gpu for place in places if place.certain}
        if None in gpus and len(gpus) > 1:
            raise half_moved(gpus)
        group = args[3] if len(args) > 3 else kwargs.get("process_group")
        if gpus == {None} or (device_ids and (len(device_ids) > 1 or len(gpus) > 1)):
            # PyTorch's own checks apply as they are.
            original(wrapper, module, device_ids, output_device, *args, **kwargs)
        else:
            inputs_gpu = self._node.cuda_argument(device_ids[0]) if device_ids else None
            original(wrapper, module, None, None, *args, **kwargs)
            if inputs_gpu is not None:  # with these, DDP's own code moves the inputs there
                output_gpu = inputs_gpu if output_device is None else self._node.gpu(output_device)
                vars(wrapper).update(
                    device_type="cuda", device_ids=[inputs_gpu], output_device=output_gpu
                )
            if len(gpus) == 1:
                wrapper.device = Device("cuda", *gpus)
        for gpu in gpus:
            if gpu is not None:
                self._node.used(gpu, "model")
        if len(gpus) == 1 and kwargs.get("device_mesh") is None:
            self._nccl.communicates("DistributedDataParallel", group, [Place(gpus.pop())])

    def _allow_sync_batch_norm(self, original: Any, wrapper: Any, module: nn.Module) -> None:
        if {self._places.of(parameter) for parameter in module.parameters()} == {CPU}:
            original(wrapper, module)

    def _make_mesh(
        self, original: Any, mesh: DeviceMesh, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        original(mesh, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)
        if device_type == "cuda":
            self._node.has_mesh = True
            if not self._node.has_chosen and not self._node.has_tensors:  # as a real mesh does
                local_rank = os.environ.get("LOCAL_RANK", dist.get_rank() % self._node.visible())
                self._node.set_device(int(local_rank))
            if self._node.has_chosen:
                self._nccl.communicates("DeviceMesh", None, [Place(self._node.current)])

    def _fully_shard(self, original: Any, module: Any, **kwargs: Any) -> Any:
        if kwargs.get("mesh") is None:
            if not dist.is_initialized():
                dist.init_process_group()
            kwargs["mesh"] = init_device_mesh("cuda", (dist.get_world_size(),))
        if getattr(kwargs.get("offload_policy"), "pin_memory", False):
            kwargs["offload_policy"] = type(kwargs["offload_policy"])(pin_memory=False)
        sharded = original(module, **kwargs)
        if self._node.has_mesh:
            for each in module if isinstance(module, list) else [module]:
                self._take_to_gpu(each, self._node.current)
        return sharded

    def _wrap_in_fsdp1(
        self, original: Any, wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        gpu = self._node.gpu("cuda" if kwargs.get("device_id") is None else kwargs["device_id"])
        self._node.has_mesh = True
        original(wrapper, module, *args, **kwargs | {"device_id": Device("cpu")})
        if gpu is not None:  # else FSDP is wrapping an inner module
            self._take_to_gpu(wrapper, gpu)

    def _take_to_gpu(self, module: nn.Module, gpu: int) -> None:
        """FSDP moves a module's state and inputs to its GPU, which on the CPU it leaves out."""
        self._node.used(gpu, "model")
        for tensor in tensors_in(module):
            put(storage_of(tensor), Place(gpu, False))
        device = torch.device("cuda", gpu)

        def move_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
            moved_args, moved_kwargs = _move_inputs(args, kwargs, device, False)
            return (moved_args[0], moved_kwargs[0]) if moved_args else None

        for inner in module.modules():  # only the outermost module moves its inputs
            if hook := self._input_hooks.pop(inner, None):
                hook.remove()
        self._input_hooks[module] = module.register_forward_pre_hook(
            move_inputs, prepend=True, with_kwargs=True
        )
