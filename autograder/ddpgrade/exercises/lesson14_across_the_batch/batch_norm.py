"""`SyncNorm`: one BatchNorm over all the ranks' rows, from their statistics alone."""

import copy
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.autograd import WITH_A_BACKWARD_PASS
from ddpgrade.kit.crashes import Crash, Mismatch, raised
from ddpgrade.kit.expect import close, expect, unless_wrong
from ddpgrade.kit.forbidden import FORBIDDEN, forbid
from ddpgrade.kit.training import gradient_of
from ddpgrade.kit.words import brief, listed

_FEATURES, _STEPS, _TOLERANCE = 3, 2, 2e-3
_ROWS = "it sends its rows, and not their statistics."
_CRASHES = [
    FORBIDDEN,
    Crash(Mismatch.SHAPES, _ROWS, "The ranks have different numbers of rows. Sum over them first."),
    Crash(
        raised("Expected more than 1 value per channel"),
        "it normalises a rank's rows by themselves.",
        "One rank has a single row. In training, even under no_grad(), `super().forward` sees no "
        "other rank's.",
        show="nothing",
    ),
]


class Seen(NamedTuple):
    """A layer's last step of training, and an evaluation after it."""

    output: Tensor
    input_gradient: Tensor
    gradient: Tensor
    running_mean: Tensor
    running_var: Tensor
    evaluated: Tensor


@torch.enable_grad()
def _steps(layer: nn.BatchNorm1d, batches: list[Tensor], arriving: Tensor) -> Seen | Wrong:
    for rows in batches:
        layer.zero_grad()
        output = layer(x := rows.clone().requires_grad_())
        if not isinstance(output, Tensor) or output.shape != x.shape:
            seen = f"For {brief(x)}, it returned {brief(output)}."
            return Wrong("it must return a tensor with the shape of `x`.", seen)
        if any(buffer.requires_grad for buffer in layer.buffers()):
            advice = "They would keep every step's graph alive. Update them under torch.no_grad()."
            return Wrong("its buffers are part of autograd's graph.", advice)
        if output.requires_grad:
            output.backward(arriving)
    with torch.no_grad():  # it is still in training
        layer(batches[0].clone())
    assert layer.running_mean is not None and layer.running_var is not None
    buffers = layer.running_mean.clone(), layer.running_var.clone()
    if dist.is_initialized():
        dist.barrier()  # marks the start of the evaluation in the trace
    evaluated = layer.eval()(batches[0].clone())
    if not isinstance(evaluated, Tensor):
        return Wrong("in evaluation it must return a tensor too.")
    gradient = torch.zeros_like(x) if x.grad is None else x.grad
    return Seen(output.detach(), gradient, gradient_of(layer), *buffers, evaluated.detach())


def _on_rank(
    answer: Answer, plain: nn.BatchNorm1d, batches: list[Tensor], arriving: Tensor
) -> Seen | Wrong:
    forbid("torch.nn:SyncBatchNorm", *WITH_A_BACKWARD_PASS)
    layer = answer(_FEATURES, eps=plain.eps, momentum=plain.momentum)
    layer.load_state_dict(plain.state_dict())
    return _steps(layer, batches, arriving)


@exercise(
    hints=[
        "Start from the lines above, with `self` for `layer`. `self.training` says which mode the "
        "layer is in, and `super().forward(x)` is all that evaluation needs.",
        "Three things must cover all ranks: `count`, `x.sum(0)` and the sum of squares. Which of "
        "them depend on `x`, and so need a backward pass?",
        "All-reduce `torch.tensor(len(x))`, and pass each sum through `AllReduceSum.apply`. Update "
        "the buffers in place with `lerp_`, inside `with torch.no_grad():`.",
    ],
)
def sync_batch_norm(trial: Trial) -> None:
    sizes = [
        1 + 9 * place + trial.randint(0, 2) * place for place in trial.randperm(trial.world_size)
    ]
    plain = trial.seeded(nn.BatchNorm1d(_FEATURES, eps=0.05, momentum=0.3))
    shares = [
        [trial.randn(size, _FEATURES) + rank for _ in range(_STEPS)]
        for rank, size in enumerate(sizes)
    ]
    arriving = [trial.randn(size, _FEATURES) for size in sizes]
    run = trial.run(_on_rank, plain, PerRank(shares), PerRank(arriving), crashes=_CRASHES)
    by_rank = unless_wrong(run.results)
    batches = [torch.cat(step) for step in zip(*shares, strict=True)]
    (wanted,) = unless_wrong([_steps(copy.deepcopy(plain), batches, torch.cat(arriving))])
    given = f"The ranks had {listed(sizes)} rows."
    _judge_output(plain, [own[-1] for own in shares], by_rank, wanted, given)
    _judge_rest(by_rank, wanted, given)
    _judge_traffic(trial)


def _judge_output(
    plain: nn.BatchNorm1d, shares: list[Tensor], by_rank: list[Seen], wanted: Seen, given: str
) -> None:
    got, whole = torch.cat([own.output for own in by_rank]), torch.cat(shares)
    if close(got, wanted.output, _TOLERANCE):
        return

    def normalised(rows: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return F.batch_norm(rows, mean, variance, plain.weight, plain.bias, eps=plain.eps).detach()

    local = [normalised(own, own.mean(0), own.var(0, correction=0)) for own in shares]
    mean_of_means = torch.stack([own.mean(0) for own in shares]).mean(0)
    centre = ((got - plain.bias) / plain.weight).mean(0) / ((got / plain.weight).std(0))
    misses = {
        "it normalises a rank's rows by themselves.": close(got, torch.cat(local), _TOLERANCE),
        "it weighs every rank alike, however many rows it has.": close(
            centre.detach(), (whole.mean(0) - mean_of_means) / whole.std(0), _TOLERANCE
        ),
        "it normalises with the variance that is meant for `running_var`.": close(
            got, normalised(whole, whole.mean(0), whole.var(0)), _TOLERANCE
        ),
    }
    for mistake, fits in misses.items():
        expect(not fits, mistake, given)
    ask = (
        "Is `count` the sum of the ranks' numbers of rows? Is the variance taken around the global "
        "mean? Are `eps`, `weight` and `bias` all used?"
    )
    raise Wrong("its output isn't that of one BatchNorm.", given, ask)


def _judge_rest(by_rank: list[Seen], wanted: Seen, given: str) -> None:
    expect(
        close(torch.cat([own.input_gradient for own in by_rank]), wanted.input_gradient, 0.01),
        "its output is right, but the gradient of `x` isn't.",
        "Every rank's loss depends on this rank's rows, through the mean and through the variance. "
        "Do both sums go through a collective that has a right backward pass?",
    )
    expect(
        close(sum(own.gradient for own in by_rank), wanted.gradient, _TOLERANCE),
        "the gradients of `weight` and `bias` are wrong.",
        "Use them as they are. DDP will combine the ranks' gradients.",
    )
    for own in by_rank:
        ask = "Does it move by `self.momentum` toward the global batch's value, once in a step?"
        right = close(own.running_mean, wanted.running_mean, _TOLERANCE)
        expect(right, "`running_mean` is wrong.", given, ask)
        ask = "It takes the variance times `count / (count - 1)`, with the count of all ranks."
        right = close(own.running_var, wanted.running_var, _TOLERANCE)
        expect(right, "`running_var` is wrong.", given, ask)
    expect(
        close(torch.cat([own.evaluated for own in by_rank]), wanted.evaluated, _TOLERANCE),
        "in evaluation it doesn't use the running statistics.",
        "Look at `self.training` first.",
    )


def _judge_traffic(trial: Trial) -> None:
    for calls in trial.trace:
        *training, last = calls
        expect(last.op == "barrier", "it communicates in evaluation.", f"It called {last.op}.")
        forward = sum(not call.in_backward for call in training)
        seen = f"{_STEPS + 1} forward passes made {forward} calls."
        expect(forward <= 3 * (_STEPS + 1), "a forward pass has more than three collectives.", seen)
        for call in training:
            numbers = sum(torch.Size(shape).numel() for shape in call.shapes)
            seen = f"For {_FEATURES} features, it gave {numbers} numbers to {call.op}."
            expect(numbers <= 3 * _FEATURES * trial.world_size, _ROWS, seen)
