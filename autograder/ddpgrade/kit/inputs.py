"""Arguments that differ from rank to rank."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

Item = TypeVar("Item")


class PerRank(list[Item]):
    """A list with an item for each rank. As an argument of a trial, each rank gets its own item."""


def mine(by_rank: Sequence[Item]) -> Item:
    """In a rank: its own item. For a list inside an argument, where `PerRank` has no effect."""
    return by_rank[dist.get_rank()]


def check_lengths(args: Iterable[Any], world_size: int) -> None:
    """A check's own slip, which in a rank would look like the student's."""
    for arg in args:
        if isinstance(arg, PerRank) and len(arg) != world_size:
            raise ValueError(f"A PerRank has {len(arg)} items for {world_size} ranks.")


def arguments_of(rank: int, args: Iterable[Any]) -> list[Any]:
    return [arg[rank] if isinstance(arg, PerRank) else arg for arg in args]
