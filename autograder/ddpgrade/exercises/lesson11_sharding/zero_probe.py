"""In a rank: trains with a student's sharded optimizer, and weighs what it holds.

Memory is weighed from outside, by finding every live tensor and tracing Python's own heap. So it
doesn't matter how the optimizer is built, where it puts its state, or what `state_dict` shows.
"""

import copy
import gc
import tracemalloc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpgrade.kit import Answer
from ddpgrade.kit.expect import close
from ddpgrade.kit.training import weights_of
from ddplab.plots.footprint import bytes_of, live_bytes
from ddplab.trace.events import Shape

_SGD_OPTIONS = {"lr": 0.1, "weight_decay": 0.1}  # Adam would hide a gradient of the wrong size
_ADAMW_OPTIONS = {"lr": 0.05, "betas": (0.7, 0.9), "weight_decay": 0.2}
_STEPS = 3  # the last is taken by a new optimizer, from the old one's state_dict
_READINGS = 3


class Waves(nn.Module):
    """Every weight has a large gradient, which depends on that weight and on the input."""

    def __init__(self, shapes: list[Shape], seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weights = nn.ParameterList(torch.randn(s, generator=generator) for s in shapes)

    def forward(self, shift: float) -> Tensor:
        return torch.stack([(weight + shift).sin().sum() for weight in self.weights]).sum()


class Misstep(NamedTuple):
    """The first step after which some rank's weights weren't the plain optimizer's."""

    recipe: str
    number: int
    resumed: bool
    before: Tensor
    got: Tensor
    wanted: Tensor


class Weighing(NamedTuple):
    """Bytes beyond the model's own, in each step but the first."""

    during: list[int]  # when the first inner optimizer has just stepped
    between: list[int]  # after zero_grad()
    saved: int  # in state_dict(), after the last step


@dataclass
class OptimizerLog:
    """What one rank found."""

    misstep: Misstep | None = None
    uncleared: int = 0  # parameters that still had a gradient after zero_grad()
    borrowed: bool = False  # it uses PyTorch's own ZeRO
    weighings: Sequence[Weighing] = ()  # with SGD, and with Adam


def train_and_weigh(answer: Answer, shapes: list[Shape], seed: int) -> OptimizerLog:
    gc.freeze()  # what exists so far isn't the answer's, and would slow every search
    log = OptimizerLog()
    # The order matters. What the answer imports on first use must come before the weighing, and
    # any state after its start, or a global that is overwritten in each run would weigh nothing.
    _compare(answer, Waves(shapes, seed), SGD, _SGD_OPTIONS, log)
    if _on_any_rank(log.borrowed or log.misstep or log.uncleared):
        return log
    tracemalloc.start()
    log.weighings = [_weigh(answer, Waves(shapes, seed), kind) for kind in (SGD, Adam)]
    tracemalloc.stop()
    _compare(answer, Waves(shapes, seed), AdamW, _ADAMW_OPTIONS, log)
    return log


def _on_any_rank(flag: object) -> bool:
    count = torch.tensor(1 if flag else 0)
    dist.all_reduce(count)
    return bool(count)


def _pytorchs_zero_exists() -> bool:
    # By name, because importing it takes longer than the rest of the check.
    kinds = {type(found) for found in gc.get_objects()}
    return any(base.__name__ == "ZeroRedundancyOptimizer" for k in kinds for base in k.__mro__)


def _compare(
    answer: Answer, module: nn.Module, kind: Any, options: dict[str, Any], log: OptimizerLog
) -> None:
    twin = copy.deepcopy(module)
    plain = kind(twin.parameters(), **options)
    model = DistributedDataParallel(module)
    optimizer = answer(model.parameters(), kind, **options)
    log.borrowed = _pytorchs_zero_exists()
    if _on_any_rank(log.borrowed):
        return
    optimizer.zero_grad()  # most loops begin with it, when there is nothing to clear
    recipe = f"{kind.__name__}({', '.join(f'{k}={v}' for k, v in options.items())})"
    for number in range(1, _STEPS + 1):
        if number == _STEPS:
            state = copy.deepcopy(optimizer.state_dict())
            optimizer = answer(model.parameters(), kind, **options)
            optimizer.load_state_dict(state)
        before = weights_of(twin)
        model(number + 0.3 * dist.get_rank()).backward()
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = None if own.grad is None else own.grad.clone()
        optimizer.step()
        plain.step()
        got, wanted = weights_of(model), weights_of(twin)
        if _on_any_rank(not close(got, wanted)):
            log.misstep = Misstep(recipe, number, number == _STEPS, before, got, wanted)
            return
        optimizer.zero_grad()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        log.uncleared = sum(bool(gradient.any()) for gradient in gradients)
        if _on_any_rank(log.uncleared):
            return


def _held() -> int:
    return live_bytes(settle=0.005) + tracemalloc.get_traced_memory()[0]


def _weigh(answer: Answer, model: nn.Module, kind: Any) -> Weighing:
    """Without DDP, whose buckets would be weighed too. One input gives all ranks one gradient."""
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
