"""Trying a `torch.autograd.Function` that communicates, forward and backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpgrade.kit import PerRank, Trial, Wrong
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import expect, unless_wrong
from ddpgrade.kit.forbidden import FORBIDDEN, forbid
from ddpgrade.kit.words import brief, counted

WITH_A_BACKWARD_PASS = (
    "torch.distributed.nn.functional:all_reduce",
    "torch.distributed.nn.functional:all_gather",
    "torch.distributed._functional_collectives:all_reduce",
    "torch.distributed._functional_collectives:all_gather_tensor",
)
_WRONG_SHAPE = Crash(
    raised("returned an invalid gradient"),
    "`backward` returns a gradient of the wrong shape.",
    "It gets one with the shape of the output, and must return one with the shape of `x`.",
)


class Passes(NamedTuple):
    """What the ranks' outputs were, and the gradients of their inputs."""

    outputs: list[Tensor]
    gradients: list[Tensor]


def _apply(answer: Any, x: Tensor, arriving: Tensor) -> tuple[Tensor, Tensor] | Wrong:
    forbid(*WITH_A_BACKWARD_PASS)
    if not (isinstance(answer, type) and issubclass(answer, torch.autograd.Function)):
        return Wrong("it must be a subclass of `torch.autograd.Function`.")
    leaf, handed = x.clone().requires_grad_(), arriving.clone()
    output = answer.apply(given := leaf.clone())
    if not isinstance(output, Tensor) or output.shape != arriving.shape:
        seen = f"It returned {brief(output)}, and the shape should be {list(arriving.shape)}."
        return Wrong("`forward` must return a tensor of the right shape.", seen)
    result = output.detach().clone()
    if output.requires_grad:
        output.backward(handed)
    advice = "A collective works in place, so give it a copy."
    if not torch.equal(given, x):
        return Wrong("`forward` changes its input.", advice)
    if not torch.equal(handed, arriving):
        return Wrong("`backward` changes the gradient that it is given.", advice)
    if leaf.grad is None:
        return Wrong("`backward` returns no gradient.", "A collective itself returns None.")
    return result, leaf.grad


def both_ways(trial: Trial, inputs: list[Tensor], arriving: list[Tensor]) -> Passes:
    """Give each rank its input, and then the gradient that arrives at its output."""
    run = trial.run(_apply, PerRank(inputs), PerRank(arriving), crashes=[FORBIDDEN, _WRONG_SHAPE])
    outputs, gradients = zip(*unless_wrong(run.results), strict=True)
    return Passes(list(outputs), list(gradients))


def expect_calls(trial: Trial, forward: int, backward: int) -> None:
    """No rank may have made more calls than these, in the last launch."""
    for rank, calls in enumerate(trial.trace):
        for name, allowed in (("forward", forward), ("backward", backward)):
            made = sum(call.in_backward == (name == "backward") for call in calls)
            seen = f"Rank {rank} made {counted(made, 'call')} there, and needs {allowed}."
            expect(made <= allowed, f"its {name} pass communicates more than it needs to.", seen)
