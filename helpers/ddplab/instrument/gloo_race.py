"""Keeps DTensor's gathers away from a race in gloo, which corrupts the heap in torch 2.13.

A gloo group has two threads. When either ends a collective, it writes the collective's name to a
string that they share, without a lock. A C++ string holds up to 15 characters in itself, so most
names do no harm. "ALLGATHER_COALESCED" is on the heap, and both threads may free it.

That is the gather which `full_tensor` and `redistribute` make, with one tensor. A plain gather
moves the same bytes, and is named "ALLGATHER".
"""

from collections.abc import Callable
from typing import Any

import torch

from ddplab.instrument.patching import find

_plain_gather = find("torch:ops.c10d._allgather_base_.default.redispatch")


def avoiding(operator: str, redispatch: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in place of this c10d operator's `redispatch`."""

    def gather(
        keys: Any, outputs: list[torch.Tensor], inputs: list[torch.Tensor], *group_and_async: Any
    ) -> Any:
        # Several tensors would get several handles, and the caller expects one.
        if len(outputs) == len(inputs) == 1 and inputs[0].is_cpu:
            _, work = _plain_gather(keys, outputs[0], inputs[0], *group_and_async)
            return work
        return redispatch(keys, outputs, inputs, *group_and_async)

    return gather if operator == "allgather_into_tensor_coalesced_" else redispatch
