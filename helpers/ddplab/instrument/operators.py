"""Reading a c10d operator's arguments: which call it is, and what it moves."""

from typing import Any, NamedTuple

import torch

from ddplab.instrument import torch_private
from ddplab.trace.events import Group, Shape


class Operator(NamedTuple):
    """How to read one c10d operator's arguments."""

    op: str  # the name in torch.distributed
    payload: str | None  # the argument that holds this rank's tensors
    common: str | None  # the argument whose shapes must be the same on every rank


OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", "tensors", "tensors"),
    "broadcast_": Operator("broadcast", "tensors", "tensors"),
    "reduce_": Operator("reduce", "tensors", "tensors"),
    "allgather_": Operator("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": Operator("all_gather_single", "input_tensor", "input_tensor"),
    "allgather_coalesced_": Operator("all_gather_coalesced", "input_list", "input_list"),
    "allgather_into_tensor_coalesced_": Operator("all_gather_coalesced", "inputs", "inputs"),
    "gather_": Operator("gather", "input_tensors", "input_tensors"),
    "scatter_": Operator("scatter", "output_tensors", "output_tensors"),
    "reduce_scatter_": Operator("reduce_scatter", "input_tensors", "input_tensors"),
    "_reduce_scatter_base_": Operator("reduce_scatter_single", "input_tensor", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter_coalesced", "inputs", "inputs"),
    "alltoall_": Operator("all_to_all", "input_tensors", None),
    "alltoall_base_": Operator("all_to_all_single", "input", "input"),
    "barrier": Operator("barrier", None, None),
    "monitored_barrier_": Operator("monitored_barrier", None, None),
    "send": Operator("send", "tensors", "tensors"),
    "recv_": Operator("recv", "tensors", "tensors"),
    "recv_any_source_": Operator("recv", "tensors", "tensors"),
}


def describe(name: str, arguments: dict[str, Any], group: Group) -> dict[str, Any]:
    """The fields of a `Call` that follow from the operator's arguments."""
    operator = OPERATORS[name]
    own = payload(name, arguments)
    common = _tensors(arguments[operator.common]) if operator.common else []
    if arguments.get("input_split_sizes") or arguments.get("output_split_sizes"):
        common = []  # uneven by design
    peer = next((arguments[key] for key in ("root_rank", "src", "dst") if key in arguments), None)
    if peer is not None and 0 <= peer < len(group.ranks):
        peer = group.ranks[peer]
    reduction = arguments.get("reduce_op")
    return {
        "op": operator.op,
        "shapes": _shapes(own),
        "common_shapes": _shapes(common),
        "dtype": str(own[0].dtype).removeprefix("torch.") if own else None,
        "bytes": sum(tensor.numel() * tensor.element_size() for tensor in own),
        "peer": peer,
        "tag": arguments.get("tag", 0),
        "reduction": None if reduction is None else torch_private.reduction_name(reduction),
    }


def payload(name: str, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """This rank's tensors."""
    argument = OPERATORS[name].payload
    return _tensors(arguments[argument]) if argument else []


def all_to_all_pieces(name: str, arguments: dict[str, Any], members: int) -> list[int]:
    """The bytes that an all-to-all has for each member. Any other call has no pieces."""
    if name == "alltoall_":
        return [tensor.nbytes for tensor in arguments["input_tensors"]]
    if name == "alltoall_base_":
        rows = arguments["input_split_sizes"] or [1] * members
        return [arguments["input"].nbytes * own // max(sum(rows), 1) for own in rows]
    return []


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in _tensors(item)]


def _shapes(tensors: list[torch.Tensor]) -> tuple[Shape, ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors)
