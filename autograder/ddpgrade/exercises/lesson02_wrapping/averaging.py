"""Averaging gradients by hand, as DDP would."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.exercises.lesson02_wrapping.models import (
    State,
    first_change,
    gradients,
    small_network,
    snapshot,
)
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import briefly, listed


def _by_hand_and_by_ddp(
    answer: Answer, model: nn.Module, batches: list[torch.Tensor]
) -> tuple[State, State, State, str | None]:
    """The gradients before the answer, after it and under DDP, and any value that it changed."""
    twin = DistributedDataParallel(copy.deepcopy(model))
    batch = mine(batches)
    for replica in (twin, model):
        # Without a target of its own, BatchNorm would give every rank one gradient for its bias.
        nn.functional.mse_loss(replica(batch), batch[:, :2] + dist.get_rank()).backward()
    local, before = gradients(model), snapshot(model)
    answer(model)
    return local, gradients(model), gradients(twin.module), first_change(before, snapshot(model))


def _explain_average(error: LaunchError) -> Wrong | None:
    if "NoneType" not in str(error) and "Invalid function argument" not in str(error):
        return None
    return Wrong(
        "it uses None as a tensor.",
        *str(error).splitlines(),
        "A frozen parameter's .grad is None, and so is what all_reduce returns.",
    )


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
    batches = [trial.randn(size, width) for size in trial.uneven_sizes(4)]
    run = trial.run(
        _by_hand_and_by_ddp, small_network(trial, width), batches, explain=_explain_average
    )
    local, averaged, by_ddp, changed = zip(*run.results, strict=True)
    for rank, expected in enumerate(by_ddp):
        if changed[rank]:
            raise Wrong(
                "it changes the model, and not just its gradients.",
                f"On rank {rank}, the value of {changed[rank]} is not what it was.",
            )
        if odd := sorted(averaged[rank].keys() ^ expected.keys()):
            raise Wrong(
                "it removes a gradient."
                if odd[0] in expected
                else "it gives a frozen parameter a gradient.",
                f"On rank {rank}: {odd[0]}. Under DDP, exactly the trained parameters have one.",
            )
    wrong = [
        name
        for name, expected in by_ddp[0].items()
        if not all(close(found[name], expected) for found in averaged)
    ]
    if not wrong:
        return
    name = wrong[0]
    expected, found = by_ddp[0][name], [own[name] for own in averaged]
    started = [own[name] for own in local]
    worst = int((torch.stack(found) - expected).abs().amax(0).argmax())

    def sample(tensors: list[torch.Tensor]) -> str:
        return briefly([tensor.flatten()[worst].item() for tensor in tensors])

    seen = (
        f"For one element of {name}, the ranks' gradients were {sample(started)}, and became "
        f"{sample(found)}. DDP makes them all {sample([expected])}."
    )
    if len(wrong) < len(by_ddp[0]):
        raise Wrong("only some of the gradients are averaged.", seen, f"Wrong: {listed(wrong)}.")
    if all(map(close, found, started)):
        raise Wrong("each rank keeps its own gradients.", seen, "Does the result reach p.grad?")
    if not all(close(gradient, found[0]) for gradient in found):
        raise Wrong("the ranks end with different gradients.", seen, "All need the same result.")
    if close(found[0], expected * trial.world_size):
        raise Wrong(
            "the gradients are summed, not averaged.",
            seen,
            "If you do divide, check that it changes p.grad and not a new tensor.",
        )
    if any(close(found[0], own) for own in started):
        raise Wrong("one rank's gradients replace the others'.", seen, "All the data must count.")
    raise Wrong("the ranks agree, but not on the mean.", seen, "Does it hold for any world size?")
