"""ZeRO-1: sharing out the parameters, and an optimizer whose state is split over the ranks."""

import math
from collections import Counter
from itertools import pairwise
from numbers import Integral
from typing import Any

from ddpgrade.exercises.lesson11_sharding.zero_probe import Misstep, Weighing, train_and_weigh
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect, expect_type
from ddpgrade.kit.words import brief, listed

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
        "Start from loads = [0] * world_size. For each size, the owner is "
        "loads.index(min(loads)); note it, and add the size to its load.",
    ],
)
def assign_owners(trial: Trial) -> None:
    def layers(count: int, small_each: int) -> list[int]:
        ranges = [(800, 1000), *[(10, 30)] * small_each] * count
        return [trial.randint(low, high) for low, high in ranges]

    ranks = trial.world_size
    cases = [
        layers(4 * ranks, ranks - 1),  # dealt in turn, all the large ones meet on rank 0
        sorted(layers(4 * ranks, 2), reverse=True),
        *(layers(20 * ranks, small_each) for small_each in (1, 2, 3, 4)),
        [trial.randint(5, 50)],
    ]
    cases += [sorted(sizes, reverse=True) for sizes in cases]
    by_case = trial.call_each((sizes, ranks) for sizes in cases)
    for sizes, results in zip(cases, by_case, strict=True):
        _judge_owners(sizes, results)
        when_sorted = by_case[cases.index(sorted(sizes, reverse=True))][0]
        _judge_balance(sizes, results[0], when_sorted, ranks)


def _judge_owners(sizes: list[int], results: list[Any]) -> None:
    expect_type(results, list)
    ranks = len(results)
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
        "By whole parameter: keep list(params) and their owners, from assign_owners. Build "
        "optimizer_class on this rank's own, and let it supply state_dict and load_state_dict.",
        "In step(), step the inner optimizer. Then every rank goes through all the parameters and "
        "calls dist.broadcast(p.detach(), src=owner). In zero_grad(), set .grad to None on all "
        "the parameters, not just this rank's.",
    ],
    timeout=30,
)
def zero1(trial: Trial) -> None:
    widths = [trial.randint(135, 150) for _ in range(_LAYERS + 1)]
    shapes = [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]  # weight and bias
    if sum(map(math.prod, shapes)) % trial.world_size == 0:  # the total must not split evenly
        shapes[-1] = (widths[-1] + 1,)
    logs = trial.run(train_and_weigh, shapes, trial.seed, crashes=[_NO_PARAMETERS]).results
    if any(log.borrowed for log in logs):
        raise Wrong("it uses ZeroRedundancyOptimizer.", "That is the class to be written here.")
    if missteps := [log.misstep for log in logs if log.misstep]:
        raise _verdict_on(missteps)
    for rank, log in enumerate(logs):
        if log.uncleared:
            raise Wrong(
                "zero_grad() leaves gradients behind.",
                f"On rank {rank}, {log.uncleared} of {len(shapes)} parameters still have one, "
                "and the next backward() would add to it.",
                "Which parameters does the inner optimizer know of?",
            )
    _judge_memory([log.weighings for log in logs], [4 * math.prod(shape) for shape in shapes])


def _verdict_on(steps: list[Misstep]) -> Wrong:
    """`steps` holds the same step, as each rank took it."""
    first = steps[0]
    when = f"After step {first.number} of {first.recipe} on {len(steps)} ranks"
    moved = ~first.wanted.isclose(first.before, rtol=0, atol=1e-5)
    stale = [int((moved & s.got.isclose(s.before, rtol=0, atol=1e-6)).sum()) for s in steps]
    if first.resumed:
        return Wrong(
            "a new optimizer doesn't carry on from state_dict().",
            f"The first {first.number - 1} steps of {first.recipe} were right. The next was by a "
            "new Zero1 after load_state_dict(), and isn't the plain optimizer's.",
        )
    if all(close(step.got, step.before) for step in steps):
        return Wrong(
            "the weights never change.",
            f"{when}, the model is as it was.",
            "If the inner optimizer works on a copy, does that get a .grad, and is it copied back?",
        )
    if not all(close(step.got, first.got) for step in steps):
        seen = f"{when}, they have {listed(stale)} of {len(moved)} weights still at the old value."
        ask = "Each rank updates its own share. How does it learn of the other shares?"
        return Wrong("the ranks end the step with different weights.", seen, ask)
    wrong = int((~first.got.isclose(first.wanted, rtol=1e-4, atol=1e-5)).sum())
    if stale[0] >= 0.9 * wrong:
        seen = f"{when}, {stale[0]} of {len(moved)} weights have their old value on every rank."
        ask = "Does every weight have an owner, and is it the owner's value that the others get?"
        return Wrong("some weights are never updated.", seen, ask)
    if first.number > 1:
        seen = f"{when}, {wrong} of {len(moved)} weights differ from the plain optimizer's."
        ask = "Does the state last from step to step, and is each step given the new gradients?"
        return Wrong("the first step is right, and a later one is not.", seen, ask)
    ratio = (first.got - first.before).norm() / (first.wanted - first.before).norm()
    return Wrong(
        "the ranks agree, but not with the plain optimizer.",
        f"{when}, the weights have moved {ratio:.2f} times as far as they should.",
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
