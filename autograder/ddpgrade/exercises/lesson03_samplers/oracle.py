"""Torch's sampler as the judge of the student's, and kept out of the student's reach."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch.utils.data import DistributedSampler

from ddpgrade.kit import Wrong
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.words import brief

_BORROWED = "DistributedSampler is switched off in this exercise"
_ITEMS_SHOWN = 14


def torch_shards(size: int, world_size: int, epoch: int = 0, **options: Any) -> list[list[int]]:
    """The indices that DistributedSampler gives each rank."""
    dataset: Any = range(size)
    shards = []
    for rank in range(world_size):
        sampler: DistributedSampler[int] = DistributedSampler(dataset, world_size, rank, **options)
        sampler.set_epoch(epoch)
        shards.append(list(sampler))
    return shards


def switch_off_torchs_sampler() -> None:
    """In a rank: an answer that only calls the oracle would pass without the work being done."""

    def refuse(self: Any) -> NoReturn:
        raise RuntimeError(_BORROWED)

    DistributedSampler.__iter__ = refuse  # type: ignore[method-assign]


def explain_borrowing(error: LaunchError) -> Wrong | None:
    if _BORROWED not in str(error):
        return None
    return Wrong("it uses DistributedSampler.", "That is the thing you are building here.")


def require_ints(indices: Sequence[Any], advice: str = "") -> None:
    for index in indices:
        if type(index) is not int:
            evidence = f"One of them is {brief(index)}. {advice}".strip()
            raise Wrong("the indices must be Python ints.", evidence)


def shown(items: Sequence[Any]) -> str:
    """A list as it appears in a verdict."""
    more = f", ... ({len(items)} in all)" if len(items) > _ITEMS_SHOWN else ""
    return f"[{', '.join(map(brief, items[:_ITEMS_SHOWN]))}{more}]"
