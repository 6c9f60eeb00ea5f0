"""Sharing out whole parameters, so that no rank gets much more than its part."""

from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief, listed


def _assign_each(answer: Answer, cases: list[list[int]], world_size: int) -> list[Any]:
    return [answer(list(sizes), world_size) for sizes in cases]


def _cases(trial: Trial) -> list[list[int]]:
    def layers(count: int, small_each: int) -> list[int]:
        return [
            trial.randint(800, 1000) if place == 0 else trial.randint(10, 30)
            for _ in range(count)
            for place in range(1 + small_each)
        ]

    ranks = trial.world_size
    cases = [
        layers(4 * ranks, ranks - 1),  # dealt in turn, all the large ones meet on rank 0
        sorted(layers(4 * ranks, 2), reverse=True),
        *(layers(20 * ranks, small_each) for small_each in (1, 2, 3, 4)),
        [trial.randint(5, 50)],
    ]
    return cases + [sorted(sizes, reverse=True) for sizes in cases]


@exercise(
    hints=[
        "The number of parameters that a rank owns doesn't matter. What does?",
        "Keep a running total of elements for each rank. Which rank should get the next parameter?",
        "Start from loads = [0] * world_size. For each size, the owner is "
        "loads.index(min(loads)); note it, and add the size to its load.",
    ],
)
def assign_owners(trial: Trial) -> None:
    cases = _cases(trial)
    by_rank = trial.run(_assign_each, cases, trial.world_size).results
    for sizes, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        expect_type(results, list, "a list")
        for rank, owners in enumerate(results):
            _require_form(sizes, owners, trial.world_size)
            if owners != results[0]:
                raise Wrong(
                    "the ranks disagree on who owns what.",
                    f"Rank 0 returned {brief(results[0])} and rank {rank} {brief(owners)}.",
                    "Each rank works the list out alone, so it may depend on the arguments only.",
                )
        when_sorted = by_rank[0][cases.index(sorted(sizes, reverse=True))]
        _require_balance(sizes, results[0], when_sorted, trial.world_size)


def _require_form(sizes: list[int], owners: list[Any], world_size: int) -> None:
    if len(owners) != len(sizes):
        raise Wrong(
            "it must return one owner for each parameter.",
            f"For {len(sizes)} sizes it returned a list of {len(owners)}: {brief(owners)}.",
        )
    for owner in owners:
        if not isinstance(owner, Integral) or not 0 <= int(owner) < world_size:
            raise Wrong(
                "an owner must be a rank.",
                f"With {world_size} ranks that is an int from 0 to {world_size - 1}, and the list "
                f"has {brief(owner)}.",
            )


def _loads(sizes: Sequence[int], owners: Sequence[int], world_size: int) -> list[int]:
    pairs = list(zip(sizes, owners, strict=True))
    return [sum(size for size, owner in pairs if owner == rank) for rank in range(world_size)]


def _require_balance(
    sizes: list[int], owners: list[int], when_sorted: Any, world_size: int
) -> None:
    limit = sum(sizes) // world_size + max(sizes)
    loads = _loads(sizes, owners, world_size)
    if max(loads) <= limit:
        return
    seen = (
        f"For the sizes {brief(sizes)}, the ranks own {listed(loads)} elements. An even share "
        f"plus the largest parameter is {limit}."
    )
    counts = Counter(owners)
    if len(counts) == 1:
        raise Wrong("one rank owns everything.", seen)
    if owners == [index % world_size for index in range(len(owners))]:
        raise Wrong("it deals the parameters out in turn, whatever their size.", seen)
    if owners == sorted(owners) and max(counts.values()) - min(counts.values()) <= 1:
        raise Wrong("the ranks own equally many parameters, not equally many elements.", seen)
    even_if_sorted = max(_loads(sorted(sizes, reverse=True), owners, world_size)) <= limit
    if even_if_sorted and owners == when_sorted:
        raise Wrong(
            "the shares are uneven.",
            seen,
            "They would be even if the sizes were sorted. Is the list in the order of `sizes`?",
        )
    raise Wrong("the shares are uneven.", seen)
