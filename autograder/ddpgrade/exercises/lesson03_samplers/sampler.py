"""A sampler's three steps, and then the sampler, which must match DistributedSampler exactly."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import brief, counted, listed
from ddplab.instrument.patching import patch


def shown(items: Sequence[Any], limit: int = 14) -> str:
    """A list as it appears in a verdict."""
    more = f", ... ({len(items)} in all)" if len(items) > limit else ""
    return f"[{', '.join(map(brief, items[:limit]))}{more}]"


def _torch_shard(size: int, ranks: int, rank: int, epoch: int = 0, **options: Any) -> list[int]:
    """The indices that DistributedSampler gives a rank."""
    dataset: Any = range(size)
    sampler = DistributedSampler[int](dataset, ranks, rank, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


def _expect_ints(indices: Sequence[Any], advice: str = "") -> None:
    for index in indices:
        seen = f"One of them is {brief(index)}. {advice}".strip()
        expect(type(index) is int, "the indices must be Python ints.", seen)


class SamplerSwitchedOff(RuntimeError):
    """An answer used DistributedSampler, with which it would pass without doing the work."""


BORROWED = Crash(
    raised(SamplerSwitchedOff),
    "it uses DistributedSampler.",
    "That is the thing you are building here.",
    show="nothing",
)


def _prepare_rank() -> None:
    def refuse(self: Any) -> NoReturn:
        raise SamplerSwitchedOff("DistributedSampler is switched off in this exercise")

    patch("torch.utils.data:DistributedSampler.__iter__", lambda _: refuse)
    torch.manual_seed(9000 + dist.get_rank())  # the global generator must not matter
    torch.rand(1)  # so that seeding it again doesn't put it back


class _Iterator:
    """Stands in for a generator, which can't leave its rank."""

    def __repr__(self) -> str:
        return "an iterator"


def _call_step(answer: Answer, *args: Any) -> tuple[Any, Any, bool]:
    """The result, the first argument afterwards, and whether the global generator is untouched."""
    _prepare_rank()
    before, result = torch.get_rng_state(), answer(*args)
    sendable = _Iterator() if hasattr(result, "__next__") else result
    return sendable, args[0], torch.equal(before, torch.get_rng_state())


def _scattered(trial: Trial, size: int) -> list[int]:
    """Distinct indices, none of which can be mistaken for a position."""
    return [size + index for index in trial.randperm(size + 30)[:size]]


@exercise(
    hints=[
        "With 4 ranks, rank 1 gets the items at positions 1, 5, 9 and so on. Where does it "
        "start, and how far does it jump?",
        "It is the position in the list that counts, not the value that stands there.",
        "A slice takes a start, a stop and a step: `items[start::step]` runs to the end.",
    ],
)
def deal_indices(trial: Trial) -> None:
    ranks = trial.world_size
    deals = [(_scattered(trial, n), ranks) for n in (3 * ranks, trial.randint(2, 4) * ranks + 1, 1)]
    deals.append((_scattered(trial, 2 * ranks + 1) * 2, ranks + 2))  # repeats, as after padding
    # Every process works out every hand, so only the arguments can say whose it is.
    cases = [(indices, rank, players) for indices, players in deals for rank in range(players)]
    by_case = iter(trial.run_each(_call_step, cases, crashes=[BORROWED]))
    for indices, players in deals:
        hands = []
        for rank, outcomes in enumerate(islice(by_case, players)):
            copies = [hand for hand, _, _ in outcomes]
            expect_type(copies, list)
            _expect_ints([index for hand in copies for index in hand])
            expect(
                all(hand == copies[0] for hand in copies),
                "its result depends on the process that calls it.",
                f"deal_indices({shown(indices)}, {rank}, {players}) returned "
                f"{listed(map(shown, copies))}. The arguments alone must decide it.",
            )
            hands.append(copies[0])
        _judge_hands(indices, hands)


def _judge_hands(indices: list[int], hands: list[list[int]]) -> None:
    size, ranks = len(indices), len(hands)
    for rank, hand in enumerate(hands):
        unpadded = _torch_shard(size * ranks, ranks, rank, shuffle=False)
        positions = [position for position in unpadded if position < size]
        expected = [indices[position] for position in positions]
        if hand == expected:
            continue
        seen = f"From {shown(indices)}, rank {rank} of {ranks} took {shown(hand)}."
        expect(hand != positions, "it returns positions, not the items that stand there.", seen)
        if ranks > 1 and all(other == hand for other in hands):
            raise Wrong("every rank gets the same items.", seen, "Where should each start?")
        if ranks > 1 and [index for other in hands for index in other] == indices:
            raise Wrong("it cuts the list into blocks.", seen, "Deal one item at a time.")
        if ranks > 1 and hand == [index for index in indices if index % ranks == rank]:
            raise Wrong("it deals by value, not by position.", seen)
        if hand == expected[:-1]:
            raise Wrong("the last round isn't dealt.", seen, f"It lacks {expected[-1]}.")
        raise Wrong("a rank gets the wrong items.", seen, f"Its share is {shown(expected)}.")


@exercise(
    hints=[
        "First work out the length you want: the nearest multiple of `world_size`, upwards for "
        "padding and downwards for `drop_last`. A length that is already a multiple stays.",
        "`math.ceil(len(indices) / world_size)` is the number of rounds with padding, and `//` "
        "gives it without. With one index and three ranks, the padding repeats the list twice.",
        "Position `p` of the result holds the item at `p % len(indices)`. Build a new list for "
        "every `p` below the length you want; that serves for both cases.",
    ],
)
def even_out(trial: Trial) -> None:
    ranks, rounds = trial.world_size, trial.randint(2, 3)
    sizes = [rounds * ranks + extra for extra in (*range(1, ranks), 0)] + [2, 1]
    lists = [(_scattered(trial, size), ranks) for size in sizes]
    lists += [(_scattered(trial, ranks + 1) * 2, ranks + 3), (_scattered(trial, 2), 2 * ranks + 3)]
    cases = [(indices, ranks, drop) for indices, ranks in lists for drop in (False, True)]
    by_case = trial.run_each(_call_step, cases, crashes=[BORROWED])
    for (indices, ranks, drop_last), outcomes in zip(cases, by_case, strict=True):
        expect_type([result for result, _, _ in outcomes], list)
        options: dict[str, Any] = {"shuffle": False, "drop_last": drop_last}
        shards = [_torch_shard(len(indices), ranks, rank, **options) for rank in range(ranks)]
        expected = [indices[position] for turn in zip(*shards, strict=True) for position in turn]
        call = f"even_out({shown(indices)}, {ranks}, drop_last={drop_last})"
        for result, given, _ in outcomes:
            _expect_ints(result)
            if result != expected:
                mistake, advice = _unevenness(indices, result, len(expected), ranks, drop_last)
                raise Wrong(mistake, f"{call} returned {shown(result)}.", advice)
            seen = f"After {call}, the caller's list was {shown(given)}."
            advice = "+=, append, extend and del all work in place."
            expect(given == indices, "it changes the list that it was given.", seen, advice)


def _unevenness(
    indices: list[int], result: list[int], length: int, ranks: int, drop_last: bool
) -> tuple[str, str]:
    """The mistake and the advice for a wrong `result`, where the right one has this `length`."""
    size = len(indices)
    if size % ranks == 0:
        return "it changes a list that was even already.", f"{size} divides by {ranks}."
    if drop_last and len(result) >= size:
        return "drop_last=True drops nothing.", f"{length} items should be left."
    if not drop_last and size < len(result) == 2 * size < length:
        return "the padding runs out.", "A very short list has to go round more than once."
    if len(result) != length:
        nearest = f"The nearest multiple of {ranks} {'below' if drop_last else 'above'} {size}"
        return "the length is wrong.", f"{nearest} is {length}, not {len(result)}."
    if drop_last:
        return "it keeps the wrong items.", "Drop from the end, and leave the order as it is."
    if result[:size] != indices:
        return "the original items have moved.", "The padding goes after them."
    return "it pads with the wrong items.", "Padding starts again from the front of the list."


@exercise(
    hints=[
        "Every rank must get the same answer without talking, so the arguments alone must "
        "decide it. Which generator can nothing else disturb?",
        "Make a new `torch.Generator` in every call, and seed it with one number made of `seed` "
        "and `epoch`.",
        "That number is their sum. Pass the generator to `torch.randperm` as `generator=`, and "
        "finish with `.tolist()`.",
    ],
)
def epoch_order(trial: Trial) -> None:
    size, seed = trial.randint(11, 14), trial.randint(5, 500)
    cases = [(size, seed, 0), (size, seed, 3), (size, seed + 7, 3), (size, seed, 3), (40, 0, 1)]
    by_case = trial.run_each(_call_step, cases, crashes=[BORROWED])
    agreed = []
    for (size, seed, epoch), outcomes in zip(cases, by_case, strict=True):
        orders, _, untouched = zip(*outcomes, strict=True)
        expect_type(orders, list, advice="A tensor becomes one with .tolist().")
        call = f"epoch_order({size}, seed={seed}, epoch={epoch})"
        for order in orders:
            _expect_ints(order, "list(tensor) makes a list of tensors; .tolist() makes ints.")
            seen = f"{call} returned {shown(order)}."
            expect(sorted(order) == list(range(size)), "it must hold each index once.", seen)
        if any(order != orders[0] for order in orders):
            seen = f"{call} returned {listed(map(shown, orders))}."
            advice = "Does anything but the arguments have a say, such as the global generator?"
            raise Wrong("the ranks shuffle differently.", seen, advice)
        if not all(untouched):
            seen = f"After {call}, the global random state had changed."
            advice = "Reseeding it would give every rank the same dropout masks. Use a private one."
            raise Wrong("it disturbs torch's global generator.", seen, advice)
        agreed.append(orders[0])
    for (size, seed, epoch), order in zip(cases, agreed, strict=True):
        if order == (expected := _torch_shard(size, 1, 0, epoch, seed=seed)):
            continue
        seen = f"epoch_order({size}, seed={seed}, epoch={epoch}) returned {shown(order)}."
        if agreed[0] == agreed[1]:
            raise Wrong("the epoch makes no difference.", seen, "Epochs 0 and 3 are the same.")
        if agreed[1] == agreed[2]:
            raise Wrong("the seed makes no difference.", seen, "Another seed gave the same.")
        advice = "How does it combine seed and epoch, and which function shuffles?"
        torchs = f"DistributedSampler has {shown(expected)}. {advice}"
        raise Wrong("it is a shuffle, but not torch's.", seen, torchs)


EPOCHS = (None, None, 4, 1, 0)  # what set_epoch is given before each pass; None for no call
BROKEN_SAMPLERS = [
    Crash(
        raised("returned non-iterator"),
        "__iter__ must return an iterator.",
        "iter(some_list) makes one.",
        show="nothing",
    ),
    Crash(
        raised(RecursionError),
        "a method calls itself without end.",
        "list(self) asks len(self) how much room to make, so __len__ can't use either. Work "
        "the length out from the size, the world size and drop_last.",
    ),
    BORROWED,
]


def _sample(answer: Answer, size: int, options: dict[str, Any]) -> tuple[int, list[list[Any]]]:
    """The sampler's len(), and what it yields in each of `EPOCHS`."""
    _prepare_rank()
    sampler = answer([f"sample {index}" for index in range(size)], **options)
    length, passes = len(sampler), []
    for epoch in EPOCHS:
        if epoch is not None:
            sampler.set_epoch(epoch)
        passes.append(list(islice(sampler, 4 * size + 8)))  # it may never end
    return length, passes


@exercise(
    id="ShardSampler",
    hints=[
        "Do the work in `__iter__`, which runs anew for every pass, after `set_epoch` has been "
        "called. `set_epoch` only has to remember the number.",
        "Three steps, in this order: choose the order of all indices, even it out, deal it. "
        "Without `shuffle`, the order is `list(range(size))`. `__iter__` returns `iter(...)` of "
        "this rank's shard.",
        "`__len__` is the length of one shard: the evened-out length divided by the world size. "
        "Don't work it out from `len(self)` or `list(self)`, which would call `__len__` again.",
    ],
)
def shard_sampler(trial: Trial) -> None:
    ranks, seed = trial.world_size, trial.randint(5, 500)
    uneven = ranks * trial.randint(4, 5) + 1
    cases: list[tuple[int, dict[str, Any]]] = [
        (uneven, {"shuffle": False}),
        (uneven, {"shuffle": False, "drop_last": True}),
        (ranks * 6, {}),
        (ranks * 6, {"seed": seed}),
        (uneven, {}),
        (ranks * 7 - 1, {"seed": seed, "drop_last": True}),
        (ranks * 5, {"seed": seed, "drop_last": True}),
        (1, {}),
        (1, {"drop_last": True}),
    ]
    by_case = trial.run_each(_sample, cases, crashes=BROKEN_SAMPLERS)
    for (size, options), outcomes in zip(cases, by_case, strict=True):
        keywords = "".join(f", {name}={value}" for name, value in options.items())
        for rank, (length, passes) in enumerate(outcomes):
            sampler = f"ShardSampler({counted(size, 'sample')}{keywords}) on rank {rank} of {ranks}"
            _judge_passes(sampler, passes, partial(_torch_shard, size, ranks, rank, **options))
            expect(
                length == len(passes[0]),
                "len() disagrees with what it yields.",
                f"{sampler} yields {len(passes[0])} indices, and its len() is {length}. A loader "
                "counts its batches from that.",
            )


def _judge_passes(sampler: str, passes: list[list[Any]], torchs: partial[list[int]]) -> None:
    """`torchs(epoch)` is DistributedSampler's pass, on the same rank and with the same options."""
    for number, (epoch, indices) in enumerate(zip(EPOCHS, passes, strict=True)):
        _expect_ints(indices, "A sampler yields indices; the loader fetches the samples.")
        if indices == (expected := torchs(epoch or 0)):
            continue
        when = "before any set_epoch" if epoch is None else f"after set_epoch({epoch})"
        seen = f"{sampler}, {when}:", f"  yours   {shown(indices)}", f"  torch's {shown(expected)}"
        if number == 1:
            raise Wrong("a second pass differs from the first.", *seen, "Only set_epoch may do so.")
        if number > 1 and indices == passes[0]:
            raise Wrong("set_epoch changes nothing.", *seen, "When is the order worked out?")
        expect(number == 0, "set_epoch gives another epoch's order.", *seen)
        for name, default in {"shuffle": True, "seed": 0, "drop_last": False}.items():
            expect(indices != torchs(**{name: default}), f"it ignores {name}.", *seen)
        expect(len(indices) == len(expected), "a rank gets the wrong number of indices.", *seen)
        if torchs.keywords.get("shuffle", True) and sorted(indices) == sorted(
            torchs(shuffle=False)
        ):
            advice = "Samples must be able to move between ranks: shuffle before you deal."
            raise Wrong("the shards are those of the unshuffled list.", *seen, advice)
        advice = "Check the order of the three steps, and that the epoch starts at 0."
        raise Wrong("the indices differ from DistributedSampler's.", *seen, advice)
