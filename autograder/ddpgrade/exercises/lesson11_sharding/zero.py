"""ZeRO-1: sharing out the parameters, and an optimizer whose state is split over the ranks."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

from torch import Tensor

from ddpgrade.exercises.lesson11_sharding.plain_optimizers import PlainAdamW, PlainSGD
from ddpgrade.exercises.lesson11_sharding.zero_probe import (
    ADAMW_OPTIONS,
    SGD_OPTIONS,
    STEPS,
    StepTaken,
    Weighing,
    train_and_weigh,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect, expect_type
from ddpgrade.kit.training import flat
from ddpgrade.kit.words import brief, listed
from ddplab.trace.events import Shape

_LAYERS = 10
_SLACK = 0.1  # of the model's size, for Python's own objects, step counters and padding
_NO_PARAMETERS = Crash(
    raised("empty parameter list"),
    "an inner optimizer gets no parameters.",
    "`params` may be a generator, which can be gone through only once.",
    show="all",
)


@exercise(
    hints=[
        "The number of parameters that a rank owns doesn't matter. What does?",
        "Keep a running total of elements for each rank. Which rank should get the next parameter?",
        "Start from `loads = [0] * world_size`. For each size, the owner is "
        "`loads.index(min(loads))`. Append it to your list, and add the size to its load.",
    ],
)
def assign_owners(trial: Trial) -> None:
    def layers(count: int, small_each: int) -> list[int]:
        ranges = [(800, 1000), *[(10, 30)] * small_each] * count
        return [trial.randint(low, high) for low, high in ranges]

    def scattered() -> list[int]:
        return [2 ** trial.randint(0, 12) for _ in range(trial.randint(30, 300))]

    ranks = trial.world_size
    lists = [
        layers(4 * ranks, ranks - 1),  # dealt in turn, all the large ones meet on rank 0
        sorted(layers(4 * ranks, 2), reverse=True),
        *(layers(20 * ranks, small_each) for small_each in (1, 2, 3, 4)),
        [trial.randint(5, 50)],
        [1] * (5 * ranks + 1),
        scattered(),
    ]
    cases = [(sizes, ranks) for sizes in lists] + [(scattered(), ranks + 3), (scattered(), 1)]
    cases += [(sorted(sizes, reverse=True), world_size) for sizes, world_size in cases]
    by_case = trial.call_each(cases)
    for (sizes, world_size), results in zip(cases, by_case, strict=True):
        when_sorted = by_case[cases.index((sorted(sizes, reverse=True), world_size))][0]
        try:
            _judge_owners(sizes, results, world_size)
            _judge_balance(sizes, results[0], when_sorted, world_size)
        except Wrong as wrong:
            case = f"Here `world_size` was {world_size}, though the job has {ranks} ranks."
            raise wrong.amended(after=[] if world_size == ranks else [case]) from None


def _judge_owners(sizes: list[int], results: list[Any], ranks: int) -> None:
    expect_type(results, list)
    for rank, owners in enumerate(results):
        seen = f"For {len(sizes)} sizes it returned a list of {len(owners)}: {brief(owners)}."
        expect(len(owners) == len(sizes), "it must return one owner for each parameter.", seen)
        if odd := [o for o in owners if not isinstance(o, Integral) or not 0 <= int(o) < ranks]:
            rule = f"With {ranks} ranks that is an int from 0 to {ranks - 1}"
            raise Wrong("an owner must be a rank.", f"{rule}, and the list has {brief(odd[0])}.")
        seen = f"Rank 0 returned {brief(results[0])} and rank {rank} {brief(owners)}."
        advice = "Each rank works the list out alone, so it may depend on the arguments only."
        expect(owners == results[0], "the ranks disagree on who owns what.", seen, advice)


def _judge_balance(sizes: list[int], owners: list[int], when_sorted: Any, ranks: int) -> None:
    def loads(sizes: list[int]) -> list[int]:
        pairs = list(zip(sizes, owners, strict=True))
        return [sum(size for size, owner in pairs if owner == rank) for rank in range(ranks)]

    limit, counts = sum(sizes) // ranks + max(sizes), Counter(owners)
    if max(loads(sizes)) <= limit:
        return
    seen = (
        f"For the sizes {brief(sizes)}, the ranks own {listed(loads(sizes))} elements. An even "
        f"share plus the largest parameter is {limit}."
    )
    expect(len(counts) > 1, "one rank owns everything.", seen)
    if owners == [index % ranks for index in range(len(owners))]:
        raise Wrong("it deals the parameters out in turn, whatever their size.", seen)
    if owners == sorted(owners) and max(counts.values()) - min(counts.values()) <= 1:
        raise Wrong("the ranks own equally many parameters, not equally many elements.", seen)
    misordered = max(loads(sorted(sizes, reverse=True))) <= limit and owners == when_sorted
    ask = "They would be even if the sizes were sorted. Is the list in the order of `sizes`?"
    raise Wrong("the shares are uneven.", seen, ask if misordered else "")


@exercise(
    id="Zero1",
    hints=[
        "An optimizer keeps state only for the tensors that it is given. Which should this "
        "rank's inner optimizer get? And after it has stepped, which weights are out of date?",
        "By whole parameter: keep `list(params)` and their owners, from `assign_owners`. Build "
        "`optimizer_class` on the parameters that this rank owns, and let it supply `state_dict` "
        "and `load_state_dict`.",
        "In `step()`, step the inner optimizer. Then every rank goes through all the parameters "
        "and calls `dist.broadcast(p.detach(), src=owner)`. In `zero_grad()`, set `.grad` to "
        "`None` on all the parameters, not just this rank's.",
    ],
    timeout=30,
)
def zero1(trial: Trial) -> None:
    small, large = _shapes(trial, 9, 14), _shapes(trial, 135, 150)
    start = [trial.randn(*shape) for shape in small]
    logs = trial.run(train_and_weigh, start, large, crashes=[_NO_PARAMETERS]).results
    if any(log.borrowed for log in logs):
        raise Wrong("it uses ZeroRedundancyOptimizer.", "That is the class to be written here.")
    sgd, adamw = [log.sgd for log in logs], [log.adamw for log in logs]
    _judge_steps(sgd, start, PlainSGD(**SGD_OPTIONS), _recipe("SGD", SGD_OPTIONS))
    _judge_memory([log.weighings for log in logs], [4 * math.prod(shape) for shape in large])
    _judge_steps(adamw, start, PlainAdamW(**ADAMW_OPTIONS), _recipe("AdamW", ADAMW_OPTIONS))


def _shapes(trial: Trial, narrowest: int, widest: int) -> list[Shape]:
    """The weights and biases of some layers, and a scalar. The total doesn't split evenly."""
    widths = [trial.randint(narrowest, widest) for _ in range(_LAYERS + 1)]
    shapes: list[Shape] = [(), *(shape for a, b in pairwise(widths) for shape in ((b, a), (b,)))]
    if sum(map(math.prod, shapes)) % trial.world_size == 0:
        shapes[-1] = (widths[-1] + 1,)
    return shapes


def _recipe(name: str, options: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in options.items())})"


def _judge_steps(
    by_rank: list[Sequence[StepTaken]],
    start: list[Tensor],
    plain: PlainSGD | PlainAdamW,
    recipe: str,
) -> None:
    wanted = flat(start)
    for number in range(1, STEPS + 1):
        steps = [own[number - 1] for own in by_rank]
        before, wanted = wanted, plain.step(wanted, (wanted + number).cos())
        if not all(close(step.weights, wanted) for step in steps):
            raise _verdict_on([step.weights for step in steps], before, wanted, number, recipe)
        for rank, step in enumerate(steps):
            if step.uncleared:
                raise Wrong(
                    "zero_grad() leaves gradients behind.",
                    f"On rank {rank}, {step.uncleared} of {len(start)} parameters still have one, "
                    "and the next backward() would add to it.",
                    "Which parameters does the inner optimizer know of?",
                )


def _verdict_on(
    by_rank: list[Tensor], before: Tensor, wanted: Tensor, number: int, recipe: str
) -> Wrong:
    """`by_rank` holds the weights after the first step that was wrong."""
    when = f"After step {number} of {recipe} on {len(by_rank)} ranks"
    if any(got.shape != wanted.shape for got in by_rank):
        return Wrong("the parameters change their size.", f"{when}, they don't add up as before.")
    moved = ~wanted.isclose(before, rtol=0, atol=1e-4)
    stale = [int((moved & got.float().isclose(before, rtol=0, atol=1e-5)).sum()) for got in by_rank]
    if number == STEPS:
        return Wrong(
            "a new optimizer doesn't carry on from state_dict().",
            f"The first {number - 1} steps of {recipe} were right. The next was by a new Zero1 on "
            "a copy of the model, after load_state_dict(), and isn't the plain optimizer's.",
        )
    if number == 1 and all(close(got, before) for got in by_rank):
        return Wrong(
            "the weights never change.",
            f"{when}, the model is as it was.",
            "If the inner optimizer works on a copy, does that get a .grad, and is it copied back?",
        )
    if not all(close(got, by_rank[0]) for got in by_rank):
        seen = f"{when}, they have {listed(stale)} of {len(moved)} weights still at the old value."
        ask = "Each rank updates its own share. How does it learn of the other shares?"
        return Wrong("the ranks end the step with different weights.", seen, ask)
    wrong = int((~by_rank[0].float().isclose(wanted, rtol=1e-4, atol=1e-5)).sum())
    if number == 1 and stale[0] >= 0.9 * wrong:
        seen = f"{when}, {stale[0]} of {len(moved)} weights have their old value on every rank."
        ask = "Does every weight have an owner, and is it the owner's value that the others get?"
        return Wrong("some weights are never updated.", seen, ask)
    if number > 1:
        seen = f"{when}, {wrong} of {len(moved)} weights differ from the plain optimizer's."
        ask = "Does the state last from step to step, and is each step given the new gradients?"
        return Wrong("the first step is right, and a later one is not.", seen, ask)
    ratio = (by_rank[0] - before).norm() / (wanted - before).norm()
    moves = "" if abs(ratio - 1) < 0.01 else f" They moved {ratio:.2f} times as far as they should."
    return Wrong(
        "the ranks agree, but not with the plain optimizer.",
        f"{when}, {wrong} of {len(moved)} weights differ.{moves}",
        "Do the class and all its options reach the inner optimizer? The gradients are already "
        "averaged, and each new weight comes from one rank.",
    )


def _judge_memory(by_rank: list[list[Weighing]], sizes: list[int]) -> None:
    """Plain SGD has no state. So what Adam adds to it is state, and the rest is working space."""
    model, ranks = sum(sizes), len(by_rank)
    full, limit = 2 * model, 2 * (model / ranks + max(sizes))
    # The smallest of several steps' readings, since gloo may still hold a collective's tensors.
    kept = [min(adam.between) - min(sgd.between) for sgd, adam in by_rank]
    in_step = [min(adam.during) - max(sgd.during) for sgd, adam in by_rank]
    for when, states in (("Between steps", kept), ("During step()", in_step)):
        if max(states) <= limit + _SLACK * model:
            continue
        shares = [round(max(state, 0) / full, 1) for state in states]
        seen = (
            f"{when}, the {ranks} ranks hold about {listed([f'{s:.0%}' for s in shares])} of "
            f"Adam's state. The limit here is {limit / full:.0%} each.",
            "That counts all of a rank's memory, whether or not state_dict() shows it.",
        )
        expect(min(shares) < 0.9, "every rank holds the whole state.", *seen)
        expect(sum(shares) <= 1.25, "some of the state is held twice.", *seen)
        expect(max(shares) < 0.95, "one rank holds nearly all the state.", *seen)
        raise Wrong("the state is shared out unevenly.", *seen)
    for rank, (sgd, adam) in enumerate(by_rank):
        if (saved := adam.saved - sgd.saved) > limit + _SLACK * model:
            raise Wrong(
                "state_dict() holds more than this rank's share.",
                f"On rank {rank} of {ranks} it has about {round(saved / full, 1):.0%} of Adam's "
                f"state. The limit here is {limit / full:.0%}.",
                "The whole state may not fit on one rank. What does this rank need to carry on?",
            )
        if (copies := min(sgd.between) / model) > 1 + 2 / ranks + _SLACK:
            raise Wrong(
                "it keeps as much memory as sharding saves.",
                f"After zero_grad(), rank {rank} of {ranks} holds {copies:.1f} times the model's "
                "size, besides the model and its share of the state.",
                "Is something of full size stored? A slice keeps its whole storage alive.",
            )
