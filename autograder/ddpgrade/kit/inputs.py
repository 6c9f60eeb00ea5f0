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


def arguments_of(rank: int, args: Iterable[Any]) -> list[Any]:
    return [arg[rank] if isinstance(arg, PerRank) else arg for arg in args]
