"""What is patched to simulate GPUs."""

import torch

CASTS = ("float", "double", "half", "bfloat16")

# Calls that are refused under `launch`, whatever their arguments. They don't start CUDA, and so
# would give a made-up answer or an odd error.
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

_BOTH = {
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
}

_UNDER_LAUNCH = {
    **_BOTH,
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
}

C10D = "torch.distributed.distributed_c10d"
MESH = "torch.distributed.device_mesh:DeviceMesh"
FSDP1 = "torch.distributed.fsdp:FullyShardedDataParallel"
TENSOR_TYPES = tuple(
    f"{kind}Tensor"
    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool")
)

# Calls of a script's that have no effect on what it computes.
DO_NOTHING = (
    "torch:Tensor.record_stream",
    "torch.cuda:empty_cache",
    "torch.cuda:ipc_collect",
    "torch.cuda:reset_accumulated_memory_stats",
    "torch.cuda:set_per_process_memory_fraction",
    "torch.cuda:set_sync_debug_mode",
    "torch.accelerator:empty_cache",
    "torch.accelerator:reset_accumulated_memory_stats",
    *(f"torch.cuda.profiler:{name}" for name in ("start", "stop")),
    *(
        f"torch.cuda.nvtx:{name}"
        for name in ("range_push", "range_pop", "range_start", "range_end", "mark")
    ),
)

# Calls that a script is refused, and what each is called in the refusal.
NOT_SIMULATED = {
    **{
        target: f"CUDA graphs ({target.replace(':', '.')})"
        for target in (
            "torch.cuda:CUDAGraph",
            "torch.cuda:graph",
            "torch.cuda:graph_pool_handle",
            "torch.cuda:make_graphed_callables",
            *["torch.accelerator:Graph"] * hasattr(torch.accelerator, "Graph"),  # after 2.10
        )
    },
    **{
        f"torch.cuda:{name}": f"the GPU's sensors (torch.cuda.{name})"
        for name in (
            "utilization",
            "memory_usage",
            "device_memory_used",
            "temperature",
            "power_draw",
            "clock_rate",
        )
    },
    **{
        target: f"CUDA's allocator ({target.replace(':', '.')})"
        for target in (
            "torch.cuda:MemPool",
            "torch.cuda:memory_snapshot",
            "torch.cuda.memory:_record_memory_history",
            "torch.cuda.memory:_dump_snapshot",
        )
    },
    "torch.cuda:_compile_kernel": "custom CUDA kernels",
    "torch.cuda.jiterator:_create_jit_fn": "custom CUDA kernels (jiterator)",
    "torch.cuda:ExternalStream": "another library's CUDA stream (torch.cuda.ExternalStream)",
    "torch.distributed:split_group": "NCCL's split_group (new_group works)",
    "torch.nn:DataParallel.__init__": "nn.DataParallel",
}

_GENERATORS = {
    "manual_seed": "seed",
    "manual_seed_all": "seed",
    "seed": "",
    "seed_all": "",
    "initial_seed": "",
    "get_rng_state": "device",
    "get_rng_state_all": "",
    "set_rng_state": "new_state, device",
    "set_rng_state_all": "new_states",
}

# Classes, values, and functions whose decorators hide their signatures.
UNREADABLE = (
    *(f"{module}:{name}" for module in ("torch", "torch.cuda") for name in ("Stream", "Event")),
    *(
        f"torch.cuda:{name}"
        for name in ("device", "device_of", "default_generators", *TENSOR_TYPES)
    ),
    "torch.version:cuda",
    "torch:Generator",
    "torch:get_device_module",
    "torch.accelerator:device_index",
    *(f"{module}:init_process_group" for module in ("torch.distributed", C10D)),
)

_UNDER_RUN = {
    **_BOTH,
    **dict.fromkeys((*DO_NOTHING, *NOT_SIMULATED, *UNREADABLE), "..."),
    "torch.cuda:init": "",
    "torch.cuda:is_initialized": "",
    "torch.accelerator:current_device_idx": "",
    "torch.accelerator:set_device_idx": "device",
    "torch:get_default_device": "",
    "torch:set_default_tensor_type": "t",
    "torch:compile": "model, ...",
    "torch:UntypedStorage.cuda": "self, device, non_blocking",
    # Properties and memory.
    "torch.cuda:get_device_properties": "device",
    "torch.cuda:get_device_name": "device",
    "torch.cuda:get_device_capability": "device",
    "torch.cuda:is_bf16_supported": "including_emulation",
    "torch.cuda:is_tf32_supported": "",
    "torch.cuda:can_device_access_peer": "device, peer_device",
    "torch.cuda:is_current_stream_capturing": "",
    "torch.cuda:memory_summary": "device, abbreviated",
    "torch.cuda:mem_get_info": "device",
    "torch.cuda:reset_peak_memory_stats": "device",
    "torch.cuda.memory:reset_peak_memory_stats": "device",
    "torch.cuda.memory:memory_stats_as_nested_dict": "device",
    "torch.cuda.nccl:version": "",
    "torch.accelerator:get_memory_info": "device_index",
    "torch.accelerator:reset_peak_memory_stats": "device_index",
    "torch.accelerator:memory_stats": "device_index",
    "torch.accelerator.memory:memory_stats": "device_index",
    # Streams.
    "torch.cuda:default_stream": "device",
    "torch.cuda:stream": "stream",
    **{
        f"{module}:{name}": parameter
        for module in ("torch.cuda", "torch.accelerator")
        for name, parameter in (
            ("current_stream", "device"),
            ("set_stream", "stream"),
            ("synchronize", "device"),
        )
    },
    # Random numbers.
    **{
        f"{module}:{name}": parameters
        for module in ("torch.cuda", "torch.cuda.random")
        for name, parameters in _GENERATORS.items()
    },
    "torch:get_rng_state": "",
    "torch:set_rng_state": "new_state",
    # Groups and parallel models.
    **{f"{module}:is_nccl_available": "" for module in ("torch.distributed", C10D)},
    **{
        f"{module}:barrier": "group, async_op, device_ids, ..."
        for module in ("torch.distributed", C10D)
    },
    f"{C10D}:_get_default_timeout": "backend",
    "torch.distributed:is_backend_available": "backend",
    "torch.nn.parallel:DistributedDataParallel._passing_sync_batchnorm_handle": "self, module",
    "torch.nn:SyncBatchNorm.forward": "self, input",
    f"{MESH}.__init__": "self, device_type, ...",
    "torch.distributed.fsdp:fully_shard": "module, mesh, ...",
    f"{FSDP1}.__init__": "self, module, ...",
}

SIGNATURES = _UNDER_LAUNCH | _UNDER_RUN
