"""In a rank: trains with a student's sharded optimizer, and weighs what it holds.

Memory is weighed from outside, by finding every live tensor and tracing Python's own heap. So it
doesn't matter how the optimizer is built, where it puts its state, or what `state_dict` shows.
"""

import copy
import gc
import tracemalloc
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpgrade.kit import Answer
from ddpgrade.kit.training import weights_of
from ddplab.plots.footprint import bytes_of, live_bytes
from ddplab.trace.events import Shape

# Adam would hide a gradient of the wrong size. With its usual eps, it would also blow up the
# rounding errors of gradients near zero.
SGD_OPTIONS: dict[str, Any] = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}
ADAMW_OPTIONS: dict[str, Any] = {"lr": 0.05, "betas": (0.7, 0.9), "eps": 0.01, "weight_decay": 0.2}
STEPS = 3  # the last is taken by a new optimizer, from the old one's state_dict
_READINGS = 3


class Waves(nn.Module):
    """The gradient of each weight is cos(weight + shift)."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weight.detach().clone() for weight in weights)

    def forward(self, shift: float) -> Tensor:
        return torch.stack([(weight + shift).sin().sum() for weight in self.weights]).sum()


class StepTaken(NamedTuple):
    """What one step left on one rank."""

    weights: Tensor
    uncleared: int  # parameters that still had a gradient after zero_grad()


class Weighing(NamedTuple):
    """Bytes beyond the model's own, in each step but the first."""

    during: list[int]  # when the first inner optimizer has just stepped
    between: list[int]  # after zero_grad()
    saved: int  # in state_dict(), after the last step


class OptimizerLog(NamedTuple):
    """What one rank saw."""

    borrowed: bool = False  # it uses PyTorch's own ZeRO, and so nothing more was tried
    sgd: Sequence[StepTaken] = ()
    adamw: Sequence[StepTaken] = ()
    weighings: Sequence[Weighing] = ()  # with SGD, and with Adam


def train_and_weigh(answer: Answer, start: list[Tensor], large: list[Shape]) -> OptimizerLog:
    """Train a small model from the weights `start`, and weigh with one of the shapes `large`."""
    gc.freeze()  # what exists so far isn't the answer's, and would slow every search
    optimizer = answer(Waves(start).parameters(), SGD, **SGD_OPTIONS)
    if _on_any_rank(_pytorchs_zero_exists()):
        return OptimizerLog(borrowed=True)
    del optimizer
    # The order matters. What the answer imports on first use must come before the weighing, and
    # Adam's state after its start, or a global that is overwritten in each run would weigh less.
    sgd = _train(answer, start, SGD, SGD_OPTIONS)
    tracemalloc.start()
    weighings = [_weigh(answer, Waves(map(torch.ones, large)), kind) for kind in (SGD, Adam)]
    tracemalloc.stop()
    return OptimizerLog(False, sgd, _train(answer, start, AdamW, ADAMW_OPTIONS), weighings)


def _on_any_rank(flag: object) -> bool:
    count = torch.tensor(1 if flag else 0)
    dist.all_reduce(count)
    return bool(count)


def _pytorchs_zero_exists() -> bool:
    # By name, because importing it takes longer than the rest of the check.
    kinds = {type(found) for found in gc.get_objects()}
    return any(base.__name__ == "ZeroRedundancyOptimizer" for k in kinds for base in k.__mro__)


def _train(
    answer: Answer, start: list[Tensor], kind: Any, options: dict[str, Any]
) -> list[StepTaken]:
    model, steps = Waves(start), []
    optimizer = answer(model.parameters(), kind, **options)
    optimizer.zero_grad()  # most loops begin with it, when there is nothing to clear
    for number in range(1, STEPS + 1):
        if number == STEPS:
            state, model = copy.deepcopy(optimizer.state_dict()), Waves(model.parameters())
            optimizer = answer(model.parameters(), kind, **options)
            optimizer.load_state_dict(state)
        model(number).backward()
        optimizer.step()
        weights = weights_of(model)
        optimizer.zero_grad()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        steps.append(StepTaken(weights, sum(bool(gradient.any()) for gradient in gradients)))
    return steps


def _held() -> int:
    return live_bytes(settle=0.005) + tracemalloc.get_traced_memory()[0]


def _weigh(answer: Answer, model: nn.Module, kind: Any) -> Weighing:
    dist.barrier()
    start = _held()

    def extra() -> int:
        return _held() - start - sum(p.nbytes for p in model.parameters() if p.grad is not None)

    optimizer = answer(model.parameters(), kind, lr=0.01)
    peaks: list[int] = []
    during, between = [], []

    def after_inner_step(*_: Any) -> None:
        if number and not peaks:  # there may be an optimizer for each parameter
            peaks.append(extra())

    with register_optimizer_step_post_hook(after_inner_step):
        for number in range(1 + _READINGS):
            peaks.clear()
            model(number).backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()  # gloo's threads let go of a collective's tensors a moment late
            if number:
                during.append(max(peaks, default=0))
                between.append(extra())
    return Weighing(during, between, _bytes_within(optimizer.state_dict()))


def _bytes_within(state: Any) -> int:
    """Of the tensors at any depth, in any container: deepcopy notes all that it copies."""
    copies: dict[int, Any] = {}
    copy.deepcopy(state, copies)
    return bytes_of(found for found in copies.values() if isinstance(found, Tensor))
