"""ZeRO-1: the plain optimizer's steps, from a share of its state on each rank."""

import math

from ddpgrade.exercises.lesson11_sharding.zero_probe import Misstep, Report, Shapes, examine
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import listed

_LAYERS = 10
_SLACK = 0.1  # of the model's size, for Python's own objects, step counters and padding


def _shapes(trial: Trial) -> Shapes:
    """Weights and biases in turn, whose total the world size doesn't divide."""
    widths = [trial.randint(135, 150) for _ in range(_LAYERS + 1)]
    shapes: list[tuple[int, ...]] = []
    for layer in range(_LAYERS):
        shapes += [(widths[layer + 1], widths[layer]), (widths[layer + 1],)]
    if sum(map(math.prod, shapes)) % trial.world_size == 0:
        shapes[-1] = (widths[-1] + 1,)
    return shapes


def _explain(error: LaunchError) -> Wrong | None:
    if "empty parameter list" in str(error):
        return Wrong(
            "an inner optimizer gets no parameters.",
            *str(error).splitlines(),
            "`params` may be a generator, which can be gone through only once.",
        )
    return None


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
    shapes = _shapes(trial)
    reports: list[Report] = trial.run(examine, shapes, trial.seed, explain=_explain).results
    if any(report.borrowed for report in reports):
        raise Wrong("it uses ZeroRedundancyOptimizer.", "That is the class to be written here.")
    if missteps := [report.misstep for report in reports if report.misstep]:
        raise _why_not(missteps)
    for rank, report in enumerate(reports):
        if report.uncleared:
            raise Wrong(
                "zero_grad() leaves gradients behind.",
                f"On rank {rank}, {report.uncleared} of {len(shapes)} parameters still have one, "
                "and the next backward() would add to it.",
                "Which parameters does the inner optimizer know of?",
            )
    _require_sharded(reports, [4 * math.prod(shape) for shape in shapes])


def _why_not(ranks: list[Misstep]) -> Wrong:
    first = ranks[0]
    when = f"After step {first.number} of {first.recipe} on {len(ranks)} ranks"
    moved = ~first.wanted.isclose(first.before, rtol=0, atol=1e-5)
    stale = [
        int((moved & step.got.isclose(step.before, rtol=0, atol=1e-6)).sum()) for step in ranks
    ]
    if first.resumed:
        return Wrong(
            "a new optimizer doesn't carry on from state_dict().",
            f"The first {first.number - 1} steps of {first.recipe} were right. The next was by a "
            "new Zero1 after load_state_dict(), and isn't the plain optimizer's.",
        )
    if all(close(step.got, step.before) for step in ranks):
        return Wrong(
            "the weights never change.",
            f"{when}, the model is as it was.",
            "If the inner optimizer works on a copy, does that get a .grad, and is it copied back?",
        )
    if not all(close(step.got, first.got) for step in ranks):
        return Wrong(
            "the ranks end the step with different weights.",
            f"{when}, they have {listed(stale)} of {len(moved)} weights still at the old value.",
            "Each rank updates its own share. How does it learn of the other shares?",
        )
    wrong = int((~first.got.isclose(first.wanted, rtol=1e-4, atol=1e-5)).sum())
    if stale[0] >= 0.9 * wrong:
        return Wrong(
            "some weights are never updated.",
            f"{when}, {stale[0]} of {len(moved)} weights have their old value on every rank.",
            "Does every weight have an owner, and is it the owner's value that the others get?",
        )
    if first.number > 1:
        return Wrong(
            "the first step is right, and a later one is not.",
            f"{when}, {wrong} of {len(moved)} weights differ from the plain optimizer's.",
            "Does the state last from step to step, and is each step given the new gradients?",
        )
    ratio = (first.got - first.before).norm() / (first.wanted - first.before).norm()
    return Wrong(
        "the ranks agree, but not with the plain optimizer.",
        f"{when}, the weights have moved {ratio:.2f} times as far as they should.",
        "Do the class and all its options reach the inner optimizer? The gradients are already "
        "averaged, and each new weight comes from one rank.",
    )


def _require_sharded(reports: list[Report], sizes: list[int]) -> None:
    """Plain SGD has no state. So what Adam adds to it is state, and the rest is working space."""
    model, ranks = sum(sizes), len(reports)
    full = 2 * model
    limit = 2 * (model / ranks + max(sizes))
    pairs = [(report.weighings["SGD"], report.weighings["Adam"]) for report in reports]
    # The smallest of several steps' readings, since gloo may still hold a collective's tensors.
    kept = [min(adam.between) - min(sgd.between) for sgd, adam in pairs]
    in_step = [min(adam.during) - max(sgd.during) for sgd, adam in pairs]
    for when, states in (("Between steps", kept), ("During step()", in_step)):
        if max(states) <= limit + _SLACK * model:
            continue
        shares = [round(max(state, 0) / full, 1) for state in states]
        seen = (
            f"{when}, the {ranks} ranks hold about {listed([f'{s:.0%}' for s in shares])} of "
            f"Adam's state. The limit here is {limit / full:.0%} each.",
            "That counts all of a rank's memory, whether or not state_dict() shows it.",
        )
        if min(shares) >= 0.9:
            raise Wrong("every rank holds the whole state.", *seen)
        if sum(shares) > 1.25:
            raise Wrong("some of the state is held twice.", *seen)
        if max(shares) >= 0.95:
            raise Wrong("one rank holds nearly all the state.", *seen)
        raise Wrong("the state is shared out unevenly.", *seen)
    for rank, (sgd, adam) in enumerate(pairs):
        if (saved := adam.saved - sgd.saved) > limit + _SLACK * model:
            raise Wrong(
                "state_dict() holds more than this rank's share.",
                f"On rank {rank} of {ranks} it has about {round(saved / full, 1):.0%} of Adam's "
                f"state. The limit here is {limit / full:.0%}.",
                "The whole state may not fit on one rank. What does this rank need to carry on?",
            )
        copies = min(sgd.between) / model
        if copies > 1 + 2 / ranks + _SLACK:
            raise Wrong(
                "it keeps as much memory as sharding saves.",
                f"After zero_grad(), rank {rank} of {ranks} holds {copies:.1f} times the model's "
                "size, besides the model and its share of the state.",
                "Is something of full size stored? A slice keeps its whole storage alive.",
            )
