"""Keeping the replicas equal by averaging their gradients, and finding where they differ."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddpgrade.exercises.lesson02_wrapping import models
from ddpgrade.exercises.lesson09_build_ddp.network import SlowNetwork, Transfer
from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect, expect_type
from ddpgrade.kit.words import brief, briefly, listed

LOST_GRADIENT = Crash(
    raised("NoneType", "Invalid function argument"),
    "it uses None as a tensor.",
    "A frozen parameter's .grad is None, and so is what all_reduce returns.",
    show="all",
)
INTEGER_MEAN = Crash(
    raised("Long", "AVG"),
    "it treats an integer buffer as floats.",
    "BatchNorm counts its batches in an int64. A mean won't do for the floats either, since "
    "it is rounded. Compare the copies themselves.",
)
SHARED_WEIGHT = "it misses a name of a weight that two layers share."
NOT_THE_MEAN = (
    "If you compare with a sum or a mean, remember that it is rounded: it can differ from copies "
    "that are equal, and equal a copy that differs. Compare the copies themselves."
)


class Averaged(NamedTuple):
    """A rank's model after the answer, and the all-reduces and broadcasts that the answer made."""

    gradients: models.Tensors
    state: models.Tensors
    trained: list[bool]
    transfers: list[Transfer]


def _trained(model: nn.Module) -> list[bool]:
    return [parameter.requires_grad for parameter in model.parameters()]


def _average(answer: Answer, replicas: list[nn.Module], hold_back: bool) -> list[Averaged]:
    """With `hold_back`, an answer that doesn't wait for a result never gets it."""
    network = SlowNetwork() if hold_back else None
    outcomes = []
    for model in replicas:
        earlier = len(network.transfers) if network else 0
        answer(model)
        transfers = copy.deepcopy(network.transfers[earlier:]) if network else []
        state = models.snapshot(model)
        outcomes.append(Averaged(models.gradients(model), state, _trained(model), transfers))
    return outcomes


@exercise(
    hints=[
        "After `backward()`, a parameter `p` has its gradient in `p.grad`. Which collective leaves "
        "the same combination of all ranks' tensors on every rank?",
        "`all_reduce` works in place, and adds. A frozen parameter's `.grad` is `None` on every "
        "rank, so every rank can skip it.",
        "Loop over `model.parameters()`. Where there is a gradient, `all_reduce` it, and then "
        "divide it by the world size in place, with `/=`.",
    ],
)
def average_gradients(trial: Trial) -> None:
    width = trial.randint(3, 6)
    batches = PerRank(trial.randn(size, width) for size in trial.uneven_sizes(4))
    networks = models.small_network(trial, width), models.tied_network(trial, width)
    replicas = PerRank(
        [models.after_backward(copy.deepcopy(model), batch, rank) for model in networks]
        for rank, batch in enumerate(batches)
    )
    run = trial.run(_average, replicas, True, crashes=[LOST_GRADIENT])
    if any(call.op == "barrier" for call in run.trace[0]):  # which waits for earlier calls too
        run = trial.run(_average, replicas, False, crashes=[LOST_GRADIENT])
    usual, tied = zip(*run.results, strict=True)
    _judge_average([own[0] for own in replicas], usual, tolerance=1e-4)
    try:
        _judge_average([own[1] for own in replicas], tied, tolerance=1e-11)
    except Wrong as wrong:
        given = (
            "It is right on a first model. The second is in float64, and DDP keeps that precision. "
            "Its layer 0 is frozen, and its layers 1 and 3 share a weight."
        )
        raise wrong.amended(before=[given]) from None


def _judge_average(given: list[nn.Module], outcomes: Sequence[Averaged], tolerance: float) -> None:
    local, averaged = list(map(models.gradients, given)), [own.gradients for own in outcomes]
    by_ddp = models.mean_of(local)
    for rank, (model, outcome) in enumerate(zip(given, outcomes, strict=True)):
        mistake = "it changes the model, and not just its gradients."
        changed = models.first_change(model.state_dict(), outcome.state)
        expect(not changed, mistake, f"On rank {rank}, the value of {changed} is not what it was.")
        seen = f"On rank {rank}, a parameter's requires_grad is not what it was."
        expect(outcome.trained == _trained(model), mistake, seen)
        if odd := min(averaged[rank].keys() ^ by_ddp.keys(), default=None):
            seen = f"On rank {rank}: {odd}. Under DDP, exactly the trained parameters have one."
            expect(odd not in by_ddp, "it removes a gradient.", seen)
            raise Wrong("it gives a frozen parameter a gradient.", seen)

    def differing(by: float) -> list[str]:
        return [n for n in by_ddp if not all(close(own[n], by_ddp[n], by) for own in averaged)]

    wrong = differing(tolerance)
    if not wrong:
        return
    _expect_waits([transfer for outcome in outcomes for transfer in outcome.transfers])
    if not differing(1e-2):
        seen = (
            f"The gradient of {wrong[0]} is close to DDP's, but not as close as its dtype allows."
        )
        raise Wrong("the gradients lose precision.", seen, "Do they pass through a smaller dtype?")
    name, mean = wrong[0], by_ddp[wrong[0]].flatten()
    before, after = (torch.stack([own[name].flatten() for own in by]) for by in (local, averaged))
    worst = (after - mean).abs().amax(0).argmax()
    seen = (
        f"For one element of {name}, the ranks' gradients were "
        f"{briefly(before[:, worst].tolist())}, and became {briefly(after[:, worst].tolist())}. "
        f"DDP makes them all {brief(mean[worst].item())}."
    )
    if len(wrong) < len(by_ddp):
        raise Wrong("only some of the gradients are averaged.", seen, f"Wrong: {listed(wrong)}.")
    if close(after, before):
        raise Wrong("each rank keeps its own gradients.", seen, "Does the result reach p.grad?")
    if not all(close(own, after[0]) for own in after):
        raise Wrong("the ranks end with different gradients.", seen, "All need the same result.")
    if close(after[0], mean * len(given)):
        advice = "If you do divide, check that it changes p.grad and not a new tensor."
        raise Wrong("the gradients are summed, not averaged.", seen, advice)
    if any(close(after[0], own) for own in before):
        raise Wrong("one rank's gradients replace the others'.", seen, "All the data must count.")
    raise Wrong("the ranks agree, but not on the mean.", seen, "Does it hold for any world size?")


def _expect_waits(transfers: list[Transfer]) -> None:
    advice = (
        "With async_op=True, a collective returns a handle at once. Its tensor is ready only "
        "after the handle's wait(). Call that first, or leave async_op out."
    )
    waited = all(transfer.waited for transfer in transfers)
    expect(waited, "it starts a collective, and never calls wait().", advice)
    touched = any(transfer.touched for transfer in transfers)
    expect(not touched, "it changes a tensor before wait() has returned.", advice)


def _call_on(answer: Answer, model: nn.Module) -> tuple[Any, models.Tensors]:
    """What the answer returns, and the model's state afterwards."""
    return answer(model), models.snapshot(model)


def _nudged(tensor: Tensor) -> Tensor:
    """A copy that differs in the last bit of its last number."""
    values = tensor.flatten().clone()
    values[-1] = values[-1].nextafter(values[-1] + 1)
    return values.view_as(tensor)


class Difference(NamedTuple):
    """How one rank's replica is made to differ, and the mistake of an answer that misses it."""

    rank: int
    names: list[str]
    mistake: str
    change: Callable[[Tensor], Tensor] = lambda tensor: tensor + 1
    model: nn.Module | None = None  # if not the usual one


@exercise(
    hints=[
        "Take one tensor at a time, in the same order on every rank. `model.state_dict()` has the "
        "parameters and the buffers, by name.",
        "A rank that compares its tensor with rank 0's learns only about itself, and a sum or a "
        "mean can hide a difference or add a rounding error. Which collective shows every rank "
        "all the copies, and changes none?",
        "For each name and tensor, `all_gather` into a list of `torch.empty_like` tensors. Keep "
        "the name unless `torch.equal` holds between the first copy and each of the others.",
    ],
)
def unequal_tensors(trial: Trial) -> None:
    model, last = models.small_network(trial, trial.randint(3, 6)), trial.world_size - 1
    differences = [
        Difference(0, [], ""),
        *(Difference(rank, ["0.weight"], "it misses a parameter.") for rank in trial.ranks[::-1]),
        Difference(last, ["0.bias", "2.weight", "3.weight"], "it misses some tensors."),
        Difference(last, ["3.bias"], "it misses a frozen parameter."),
        Difference(last, ["2.running_var", "2.num_batches_tracked"], "it misses a buffer."),
        Difference(
            last, ["2.bias"], "it misses the same values in another order.", lambda t: t.flip(0)
        ),
        Difference(last, ["3.weight"], "it misses a difference in the last bit.", _nudged),
    ]
    tied = models.tied_network(trial, 3)
    differences += [
        Difference(0, [], "", model=tied),
        Difference(last, ["1.weight", "3.weight"], SHARED_WEIGHT, model=tied),
        Difference(last, ["6.bias"], "it misses a difference in a float64.", _nudged, tied),
        Difference(last, ["5.samples_seen"], "it misses a difference in an int64.", model=tied),
    ]
    names = list(model.state_dict())
    for _ in range(2):
        some = [names[index] for index in trial.randperm(len(names))[:4]]
        differences.append(Difference(trial.randint(0, last), some, "it misses some tensors."))
    cases = []
    for difference in differences:
        # Each case gets models of its own, so that an answer that spoils one spoils no other.
        replicas = PerRank(copy.deepcopy(difference.model or model) for _ in trial.ranks)
        for tensor in (replicas[difference.rank].state_dict()[name] for name in difference.names):
            tensor.copy_(difference.change(tensor))
        if difference.model:  # a buffer that the state dict leaves out has no name to be listed by
            replicas[last].get_buffer("5.scratch").add_(1)
        cases.append((replicas,))
    by_case = trial.run_each(_call_on, cases, crashes=[INTEGER_MEAN])
    for (replicas,), by_rank in zip(cases, by_case, strict=True):
        for rank, (replica, (_, state)) in enumerate(zip(replicas, by_rank, strict=True)):
            if changed := models.first_change(replica.state_dict(), state):
                raise Wrong(
                    "it changes the model that it should only look at.",
                    f"On rank {rank}, {changed} is not what it was. Collectives work in place, and "
                    "a state dict's tensors are the model's own.",
                )
    every = [found for by_rank in by_case for found, _ in by_rank]
    if last and all(isinstance(found, list) and not found for found in every):
        raise Wrong(
            "it never finds a difference.",
            f"Every rank returned [], even when rank {last} differed in 0.weight.",
            "Print what you compare. One possible cause: `[tensor] * n` is one tensor repeated in "
            "the list, so each rank's copy overwrites the one before.",
        )
    for difference, by_rank in zip(differences, by_case, strict=True):
        results = [result for result, _ in by_rank]
        expect_type(results, list, "a list of names")
        for rank, result in enumerate(results):
            seen = f"Rank {rank} returned {brief(result)}."
            expect(all(isinstance(name, str) for name in result), "the list must hold names.", seen)
            strange = set(result) - (difference.model or model).state_dict().keys()
            expect(not strange, "it lists a name that isn't in the state dict.", seen)
        _judge_names(results, difference)


def _judge_names(results: Sequence[list[str]], difference: Difference) -> None:
    names = difference.names if len(results) > 1 else []
    wrong = [rank for rank, result in enumerate(results) if sorted(result) != sorted(names)]
    if not wrong:
        return
    result = results[wrong[0]]
    truth = (
        f"Rank {difference.rank} differs in {listed(names)}" if names else "The replicas are equal"
    )
    seen = f"{truth}, and rank {wrong[0]} of {len(results)} returned {result}."
    if difference.change is _nudged and all(set(own) <= set(names) for own in results):
        advice = "The test must be exact, with no tolerance, and in the tensor's own dtype."
        raise Wrong(difference.mistake, seen, advice, NOT_THE_MEAN)
    expect(set(result) != set(names), "it lists a name more than once.", seen)
    expect(set(result) <= set(names), "it reports tensors that are equal.", seen, NOT_THE_MEAN)
    if len(wrong) < len(results):
        raise Wrong("only some ranks find the difference.", seen, "They must all learn of it.")
    raise Wrong(difference.mistake, seen)
