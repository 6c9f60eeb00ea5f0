"""Keeping the replicas equal by averaging their gradients, and finding where they differ."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.exercises.lesson02_wrapping import models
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
NOT_THE_MEAN = (
    "If you compare with a sum or a mean, remember that it is rounded: it can differ from copies "
    "that are equal, and equal a copy that differs. Compare the copies themselves."
)


def _call_on(answer: Answer, model: nn.Module) -> tuple[Any, str | None]:
    """What the answer returns, and the name of a parameter or buffer that it changed."""
    before = models.snapshot(model)
    return answer(model), models.first_change(before, models.snapshot(model))


def _average(answer: Answer, model: nn.Module, batch: Tensor) -> tuple[Any, ...]:
    """The gradients before the answer, after it and under DDP, and any value that it changed."""
    twin = DDP(copy.deepcopy(model))
    for replica in (twin, model):
        # Without a target of its own, BatchNorm would give every rank one gradient for its bias.
        nn.functional.mse_loss(replica(batch), batch[:, :2] + dist.get_rank()).backward()
    local = models.gradients(model)
    _, changed = _call_on(answer, model)
    return local, models.gradients(model), models.gradients(twin.module), changed


@exercise(
    hints=[
        "After backward, each parameter p has its gradient in p.grad. Which collective leaves "
        "the same combination of all ranks' tensors on every rank?",
        "all_reduce works in place, and adds. A frozen parameter's .grad is None on every rank, "
        "so every rank can skip it.",
        "Loop over model.parameters(). Where there is a gradient, all_reduce it, and then divide "
        "it by the world size in place, with /=.",
    ],
)
def average_gradients(trial: Trial) -> None:
    width = trial.randint(3, 6)
    batches = PerRank(trial.randn(size, width) for size in trial.uneven_sizes(4))
    run = trial.run(_average, models.small_network(trial, width), batches, crashes=[LOST_GRADIENT])
    local, averaged, (by_ddp, *_), changed = zip(*run.results, strict=True)
    for rank in trial.ranks:
        seen = f"On rank {rank}, the value of {changed[rank]} is not what it was."
        expect(not changed[rank], "it changes the model, and not just its gradients.", seen)
        if odd := min(averaged[rank].keys() ^ by_ddp.keys(), default=None):
            seen = f"On rank {rank}: {odd}. Under DDP, exactly the trained parameters have one."
            expect(odd not in by_ddp, "it removes a gradient.", seen)
            raise Wrong("it gives a frozen parameter a gradient.", seen)
    wrong = [name for name in by_ddp if not all(close(own[name], by_ddp[name]) for own in averaged)]
    if not wrong:
        return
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
    if close(after[0], mean * trial.world_size):
        advice = "If you do divide, check that it changes p.grad and not a new tensor."
        raise Wrong("the gradients are summed, not averaged.", seen, advice)
    if any(close(after[0], own) for own in before):
        raise Wrong("one rank's gradients replace the others'.", seen, "All the data must count.")
    raise Wrong("the ranks agree, but not on the mean.", seen, "Does it hold for any world size?")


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


@exercise(
    hints=[
        "Take one tensor at a time, in the same order on every rank. model.state_dict() has the "
        "parameters and the buffers, by name.",
        "A rank that compares its tensor with rank 0's learns only about itself, and a sum or a "
        "mean can hide a difference or round one into being. Which collective shows every rank "
        "all the copies, and changes none?",
        "For each name and tensor, all_gather into a list of torch.empty_like tensors. Keep the "
        "name unless torch.equal holds between the first copy and each of the others.",
    ],
)
def unequal_tensors(trial: Trial) -> None:
    model, last = models.small_network(trial, trial.randint(3, 6)), trial.world_size - 1
    differences = [
        Difference(0, [], ""),
        *(Difference(rank, ["0.weight"], "it misses a parameter.") for rank in trial.ranks[::-1]),
        Difference(last, ["0.bias", "2.weight", "3.weight"], "it misses some of the tensors."),
        Difference(last, ["3.bias"], "it misses a frozen parameter."),
        Difference(last, ["2.running_var", "2.num_batches_tracked"], "it misses a buffer."),
        Difference(
            last, ["2.bias"], "it misses the same values in another order.", lambda t: t.flip(0)
        ),
        Difference(last, ["3.weight"], "it misses a difference in the last bit.", _nudged),
    ]
    cases = []
    for rank, names, _, change in differences:
        # Each case gets models of its own, so that an answer that spoils one spoils no other.
        replicas = PerRank(copy.deepcopy(model) for _ in trial.ranks)
        for tensor in (replicas[rank].state_dict()[name] for name in names):
            tensor.copy_(change(tensor))
        cases.append((replicas,))
    by_case = trial.run_each(_call_on, cases, crashes=[INTEGER_MEAN])
    every = [outcome for by_rank in by_case for outcome in by_rank]
    if last and all(isinstance(found, list) and not (found or changed) for found, changed in every):
        raise Wrong(
            "it never finds a difference.",
            f"Every rank returned [], even when rank {last} differed in 0.weight.",
            "Print what you compare. `[tensor] * n` is one tensor repeated in the list, so "
            "each rank's copy overwrites the one before.",
        )
    for difference, by_rank in zip(differences, by_case, strict=True):
        results = [result for result, _ in by_rank]
        expect_type(results, list, "a list of names")
        for rank, (result, changed) in enumerate(by_rank):
            seen = f"Rank {rank} returned {brief(result)}."
            expect(all(isinstance(name, str) for name in result), "the list must hold names.", seen)
            if changed:
                raise Wrong(
                    "it changes the model that it should only look at.",
                    f"On rank {rank}, {changed} is not what it was. Collectives work in place, and "
                    "a state dict's tensors are the model's own.",
                )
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
        advice = "The test must be exact, with no tolerance."
        raise Wrong(difference.mistake, seen, advice, NOT_THE_MEAN)
    if len(wrong) < len(results):
        raise Wrong("only some ranks find the difference.", seen, "They must all learn of it.")
    expect(set(result) != set(names), "it lists a name more than once.", seen)
    expect(set(result) <= set(names), "it reports tensors that are equal.", seen, NOT_THE_MEAN)
    raise Wrong(difference.mistake, seen)
