"""Gives an older torch the names under which the lessons teach two collectives.

Only a launched function gets them. A script must fail here if it would fail under torchrun.
"""

from ddplab.instrument.patching import add_alias

# torch 2.13 renamed these, and warns of the old names.
_RENAMED = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


def add() -> None:
    for old, new in _RENAMED.items():
        add_alias(f"torch.distributed:{new}", f"torch.distributed:{old}")
