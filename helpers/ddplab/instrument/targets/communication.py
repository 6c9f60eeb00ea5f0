"""What is patched to record collectives, waits and new groups."""

NEW_PROCESS_GROUP = "torch.distributed.distributed_c10d:_new_process_group_helper"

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

ALL_REDUCE_METHOD = "torch.distributed:ProcessGroup.allreduce"
FUNCTIONAL_ALL_REDUCES = ("_c10d_functional.all_reduce", "_c10d_functional.all_reduce_")

# Only while DDP's buckets are recorded in outline.
FOR_OUTLINE = {
    ALL_REDUCE_METHOD: "self, tensors, ...",
    **{f"torch:ops.{name}.default": "input, reduce_op, ..." for name in FUNCTIONAL_ALL_REDUCES},
}

# Only on an emulated link.
FUNCTIONAL_WAIT = "_c10d_functional.wait_tensor"
FOR_LINK = {f"torch:ops.{FUNCTIONAL_WAIT}.default": "tensor"}

SIGNATURES = {
    **FOR_OUTLINE,
    **FOR_LINK,
    **{f"torch:ops.c10d.{name}.default": signature for name, signature in _OPERATORS.items()},
    "torch.distributed:Work.wait": "self, timeout",
    NEW_PROCESS_GROUP: (
        "group_size, group_rank, global_ranks_in_group, backend, store, group_name, "
        "backend_options, timeout, ..."
    ),
}
