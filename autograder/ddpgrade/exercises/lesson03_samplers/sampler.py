"""The whole sampler, which must match DistributedSampler index for index."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.exercises.lesson03_samplers.oracle import (
    explain_borrowing,
    require_ints,
    shown,
    switch_off_torchs_sampler,
    torch_shards,
)
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.words import counted


@dataclass(frozen=True)
class _Case:
    size: int
    options: dict[str, Any]

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        return f"ShardSampler({counted(self.size, 'sample')}{options})"


# What is passed to set_epoch before each pass. None stands for no call.
_EPOCHS = (None, None, 4, 1)


def _sample_each(answer: Answer, cases: list[_Case]) -> list[tuple[int, list[list[Any]]]]:
    switch_off_torchs_sampler()
    torch.manual_seed(9000 + dist.get_rank())
    outcomes = []
    for case in cases:
        sampler = answer([f"sample {index}" for index in range(case.size)], **case.options)
        length, passes = len(sampler), []
        for epoch in _EPOCHS:
            if epoch is not None:
                sampler.set_epoch(epoch)
            passes.append(list(islice(sampler, 4 * case.size + 8)))  # it may never end
        outcomes.append((length, passes))
    return outcomes


def _explain(error: LaunchError) -> Wrong | None:
    if "returned non-iterator" in str(error):
        return Wrong("__iter__ must return an iterator.", "iter(some_list) makes one.")
    if "RecursionError" in error.diagnosis.cause:
        return Wrong(
            "a method calls itself without end.",
            *str(error).splitlines(),
            "list(self) asks len(self) how much room to make, so __len__ can't use either. Work "
            "the length out from the size, the world size and drop_last.",
        )
    return explain_borrowing(error)


@exercise(
    id="ShardSampler",
    hints=[
        "Do the work in __iter__, which runs anew for every pass, after set_epoch has had its "
        "say. set_epoch only has to remember the number.",
        "Three steps, in this order: choose the order of all indices, even it out, deal it. "
        "Without shuffle, the order is list(range(size)). __iter__ returns iter(...) of the hand.",
        "__len__ is the length of this rank's hand: the evened-out list's over the world size. "
        "Don't work it out from len(self) or list(self), which would call __len__ again.",
    ],
)
def shard_sampler(trial: Trial) -> None:
    ranks, seed = trial.world_size, trial.randint(5, 500)
    uneven = ranks * trial.randint(4, 5) + 1
    cases = [
        _Case(uneven, {"shuffle": False}),
        _Case(uneven, {"shuffle": False, "drop_last": True}),
        _Case(ranks * 6, {}),
        _Case(ranks * 6, {"seed": seed}),
        _Case(uneven, {}),
        _Case(ranks * 7 - 1, {"seed": seed, "drop_last": True}),
        _Case(1, {}),
    ]
    by_rank = trial.run(_sample_each, cases, explain=_explain).results
    for case, outcomes in zip(cases, zip(*by_rank, strict=True), strict=True):
        for rank, (length, passes) in enumerate(outcomes):
            _judge_passes(case, rank, ranks, passes)
            if length != len(passes[0]):
                raise Wrong(
                    "len() disagrees with what it yields.",
                    f"{case} on rank {rank} of {ranks} yields {len(passes[0])} indices, and its "
                    f"len() is {length}. A loader counts its batches from that.",
                )


def _judge_passes(case: _Case, rank: int, ranks: int, passes: list[list[Any]]) -> None:
    def torchs(epoch: int, **changes: Any) -> list[int]:
        return torch_shards(case.size, ranks, epoch, **case.options | changes)[rank]

    for number, (epoch, indices) in enumerate(zip(_EPOCHS, passes, strict=True)):
        require_ints(indices, "A sampler yields indices; the loader fetches the samples.")
        expected = torchs(epoch or 0)
        if indices == expected:
            continue
        when = "before any set_epoch" if epoch is None else f"after set_epoch({epoch})"
        seen = (
            f"{case} on rank {rank} of {ranks}, {when}:",
            f"  yours   {shown(indices)}",
            f"  torch's {shown(expected)}",
        )
        if number == 1:
            raise Wrong("a second pass differs from the first.", *seen, "Only set_epoch may do so.")
        if number > 1 and indices == passes[0]:
            raise Wrong("set_epoch changes nothing.", *seen, "When is the order worked out?")
        if number > 1:
            raise Wrong("set_epoch gives another epoch's order.", *seen)
        for name, default in {"shuffle": True, "seed": 0, "drop_last": False}.items():
            if name in case.options and indices == torchs(0, **{name: default}):
                raise Wrong(f"it ignores {name}.", *seen)
        if len(indices) != len(expected):
            raise Wrong("a rank gets the wrong number of indices.", *seen)
        if case.options.get("shuffle", True) and sorted(indices) == sorted(
            torchs(0, shuffle=False)
        ):
            raise Wrong(
                "the shards are those of the unshuffled list.",
                *seen,
                "Samples must be able to move between ranks: shuffle before you deal.",
            )
        raise Wrong(
            "the indices differ from DistributedSampler's.",
            *seen,
            "Check the order of the three steps, and that the epoch starts at 0.",
        )
