"""The three steps of a sampler, each as a plain function."""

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
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import listed


def _scattered(trial: Trial, size: int) -> list[int]:
    """Distinct indices, none of which can be mistaken for a position."""
    return (torch.randperm(size + 30, generator=trial.generator)[:size] + size).tolist()


def _printable(result: Any) -> Any:
    """A generator can't leave its rank, and the verdict should be about the type."""
    return _Lazy() if hasattr(result, "__next__") else result


class _Lazy:
    def __repr__(self) -> str:
        return "an iterator"


def _deal_each(answer: Answer, cases: list[list[int]]) -> list[Any]:
    switch_off_torchs_sampler()
    place = dist.get_rank(), dist.get_world_size()
    return [_printable(answer(list(indices), *place)) for indices in cases]


@exercise(
    hints=[
        "With 4 ranks, rank 1 gets the items at positions 1, 5, 9 and so on. Where does it "
        "start, and how far does it jump?",
        "It is the position in the list that counts, not the value that stands there.",
        "A slice takes a start, a stop and a step: items[start::step] runs to the end.",
    ],
)
def deal_indices(trial: Trial) -> None:
    ranks = trial.world_size
    cases = [_scattered(trial, size) for size in (3 * ranks, trial.randint(2, 4) * ranks + 1, 1)]
    by_rank = trial.run(_deal_each, cases, explain=explain_borrowing).results
    for indices, hands in zip(cases, zip(*by_rank, strict=True), strict=True):
        expect_type(hands, list, "a list")
        size = len(indices)
        unpadded = torch_shards(size * ranks, ranks, shuffle=False)
        for rank, (hand, shard) in enumerate(zip(hands, unpadded, strict=True)):
            require_ints(hand)
            positions = [position for position in shard if position < size]
            expected = [indices[position] for position in positions]
            if hand == expected:
                continue
            seen = f"From {shown(indices)}, rank {rank} of {ranks} took {shown(hand)}."
            if hand == positions:
                raise Wrong("it returns positions, not the items that stand there.", seen)
            if ranks > 1 and all(other == hand for other in hands):
                raise Wrong("every rank gets the same items.", seen, "Where should each start?")
            if ranks > 1 and [index for other in hands for index in other] == indices:
                raise Wrong("it cuts the list into blocks.", seen, "Deal one item at a time.")
            if ranks > 1 and hand == [index for index in indices if index % ranks == rank]:
                raise Wrong("it deals by value, not by position.", seen)
            if hand == expected[:-1]:
                raise Wrong("the last round isn't dealt.", seen, f"It lacks {expected[-1]}.")
            raise Wrong("a rank gets the wrong items.", seen, f"Its share is {shown(expected)}.")


def _even_out_each(answer: Answer, cases: list[tuple[list[int], bool]]) -> list[Any]:
    switch_off_torchs_sampler()
    outcomes = []
    for indices, drop_last in cases:
        given = list(indices)
        outcomes.append((_printable(answer(given, dist.get_world_size(), drop_last)), given))
    return outcomes


@exercise(
    hints=[
        "First work out the length you want: the nearest multiple of world_size, upwards for "
        "padding and downwards for drop_last. A length that divides already stays.",
        "math.ceil(len(indices) / world_size) is the number of rounds with padding, and // "
        "gives it without. Then think of one index and three ranks: once round isn't enough.",
        "Position p of the result holds the item at p % len(indices). Build a new list for "
        "every p below the length you want; that serves for both cases.",
    ],
)
def even_out(trial: Trial) -> None:
    ranks = trial.world_size
    rounds = trial.randint(2, 3)
    sizes = [rounds * ranks + extra for extra in (*range(1, ranks), 0)] + [2, 1]
    cases = [(_scattered(trial, size), drop) for size in sizes for drop in (False, True)]
    by_rank = trial.run(_even_out_each, cases, explain=explain_borrowing).results
    for (indices, drop_last), outcomes in zip(cases, zip(*by_rank, strict=True), strict=True):
        expect_type([result for result, _ in outcomes], list, "a list")
        shards = torch_shards(len(indices), ranks, shuffle=False, drop_last=drop_last)
        expected = [indices[position] for turn in zip(*shards, strict=True) for position in turn]
        call = f"even_out({shown(indices)}, {ranks}, drop_last={drop_last})"
        for result, given in outcomes:
            require_ints(result)
            if result != expected:
                mistake, *advice = _unevenness(indices, result, expected, ranks, drop_last)
                raise Wrong(mistake, f"{call} returned {shown(result)}.", *advice)
            if given != indices:
                raise Wrong(
                    "it changes the list that it was given.",
                    f"After {call}, the caller's list was {shown(given)}.",
                    "+=, append, extend and del all work in place.",
                )


def _unevenness(
    indices: list[int], result: list[int], expected: list[int], ranks: int, drop_last: bool
) -> tuple[str, ...]:
    size = len(indices)
    if size % ranks == 0:
        return "it changes a list that was even already.", f"{size} divides by {ranks}."
    if drop_last and len(result) >= size:
        return "drop_last=True drops nothing.", f"{len(expected)} items should be left."
    if not drop_last and size < len(result) == 2 * size < len(expected):
        return "the padding runs out.", "A very short list has to go round more than once."
    if len(result) != len(expected):
        nearest = f"The nearest multiple of {ranks} {'below' if drop_last else 'above'} {size}"
        return "the length is wrong.", f"{nearest} is {len(expected)}, not {len(result)}."
    if drop_last:
        return "it keeps the wrong items.", "Drop from the end, and leave the order as it is."
    if result[:size] != indices:
        return "the original items have moved.", "The padding goes after them."
    return "it pads with the wrong items.", "Padding starts again from the front of the list."


def _order_each(answer: Answer, cases: list[tuple[int, int, int]]) -> list[Any]:
    switch_off_torchs_sampler()
    torch.manual_seed(9000 + dist.get_rank())  # the global generator must not matter
    outcomes = []
    for case in cases:
        before = torch.get_rng_state()
        order = _printable(answer(*case))
        outcomes.append((order, torch.equal(before, torch.get_rng_state())))
    return outcomes


@exercise(
    hints=[
        "Every rank must get the same answer without talking, so the arguments alone must "
        "decide it. Which generator can nothing else disturb?",
        "Make a new torch.Generator in every call, and seed it with one number made of seed "
        "and epoch.",
        "That number is their sum. Pass the generator to torch.randperm as generator=, and "
        "finish with .tolist().",
    ],
)
def epoch_order(trial: Trial) -> None:
    size, seed = trial.randint(11, 14), trial.randint(5, 500)
    cases = [(size, seed, 0), (size, seed, 3), (size, seed + 7, 3), (size, seed, 3), (40, 0, 1)]
    by_rank = trial.run(_order_each, cases, explain=explain_borrowing).results
    for case, outcomes in zip(cases, zip(*by_rank, strict=True), strict=True):
        orders = [order for order, _ in outcomes]
        expect_type(orders, list, "a list", "A tensor becomes one with .tolist().")
        call = "epoch_order({}, seed={}, epoch={})".format(*case)
        for order in orders:
            require_ints(order, "list(tensor) makes a list of tensors; .tolist() makes ints.")
            if sorted(order) != list(range(case[0])):
                raise Wrong("it must hold each index once.", f"{call} returned {shown(order)}.")
        if any(order != orders[0] for order in orders):
            raise Wrong(
                "the ranks shuffle differently.",
                f"{call} returned {listed(map(shown, orders))}.",
                "Does anything but the arguments have a say, such as the global generator?",
            )
        if not all(untouched for _, untouched in outcomes):
            raise Wrong(
                "it disturbs torch's global generator.",
                f"After {call}, the global random state had changed.",
                "Reseeding it would give every rank the same dropout masks. Use a private one.",
            )
    orders = [order for order, _ in by_rank[0]]
    for (size, seed, epoch), order in zip(cases, orders, strict=True):
        (expected,) = torch_shards(size, 1, epoch, seed=seed)
        if order == expected:
            continue
        seen = f"epoch_order({size}, seed={seed}, epoch={epoch}) returned {shown(order)}."
        if orders[0] == orders[1]:
            raise Wrong("the epoch makes no difference.", seen, "Epochs 0 and 3 are the same.")
        if orders[1] == orders[2]:
            raise Wrong("the seed makes no difference.", seen, "Another seed gave the same.")
        raise Wrong(
            "it is a shuffle, but not torch's.",
            seen,
            f"DistributedSampler has {shown(expected)}. How does it combine seed and epoch, and "
            "which function shuffles?",
        )
