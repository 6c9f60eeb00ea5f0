"""`ParallelMLP` and `ParallelAttention`: a layer's results, from a share of its weights.

How an answer names and lays out its parameters is its own affair. So their gradients are judged by
the output after a step of SGD.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.autograd import WITH_A_BACKWARD_PASS
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect, odd_rank, unless_wrong
from ddpgrade.kit.forbidden import FORBIDDEN, forbid
from ddpgrade.kit.words import brief, counted
from ddplab.gpt import MLP, Attention
from ddplab.plots.footprint import bytes_of

_LR, _TOLERANCE = 0.02, 3e-3
_CRASHES = [
    FORBIDDEN,
    Crash(
        raised("shapes cannot be multiplied", "must match the size", "must match the existing"),
        "the shapes of its parts don't fit together.",
        "A weight is [outputs, inputs], and a bias is [outputs]. Which of them does each cut?",
    ),
]


class Seen(NamedTuple):
    """One step, and a forward pass after it."""

    output: Tensor
    input_gradient: Tensor
    afterwards: Tensor
    bytes: int


@torch.enable_grad()
def _step(layer: nn.Module, x: Tensor, arriving: Tensor) -> Seen | Wrong:
    loose = [v for part in layer.modules() for v in vars(part).values() if isinstance(v, Tensor)]
    held = bytes_of([*layer.parameters(), *layer.buffers(), *loose])
    output = layer(leaf := x.clone().requires_grad_())
    if not isinstance(output, Tensor) or output.shape != x.shape:
        seen = f"For {brief(x)}, it returned {brief(output)}."
        return Wrong("it must return a tensor with the shape of `x`.", seen)
    if output.requires_grad:
        output.backward(arriving.clone())
    with torch.no_grad():
        result = output.clone()
        for parameter in layer.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=_LR)
        gradient = torch.zeros_like(x) if leaf.grad is None else leaf.grad
        return Seen(result, gradient, layer(x.clone()), held)


def _on_rank(answer: Answer, whole: nn.Module, x: Tensor, arriving: Tensor) -> Seen | Wrong:
    forbid("torch.distributed.tensor.parallel:parallelize_module", *WITH_A_BACKWARD_PASS)
    return _step(answer(whole), x, arriving)


@exercise(
    hints=[
        "You need four parameters. `up` is column parallel, and `down` is row parallel. The cell "
        "with `by_columns` shows along which dimension each weight is cut.",
        "A rank computes some outputs of `up`, so it needs those numbers of that bias. If every "
        "rank added the bias of `down` to its partial sum, how often would the total have it?",
        "In order: `CopyToRanks`, `F.linear` with this rank's weight and bias, `F.gelu`, "
        "`F.linear` with no bias, `SumOverRanks`, and last the whole bias of `down`.",
    ],
)
def parallel_mlp(trial: Trial) -> None:
    with torch.random.fork_rng([]):
        whole = trial.seeded(MLP(2 * trial.world_size), 3)
    _judge(trial, whole, whole.down)


@exercise(
    hints=[
        "Start from the `forward` of `Attention`. `query`, `key` and `value` are like `up`, with "
        "no bias, and `out` is like `down`. You also need `head_size`.",
        "With a part of each weight, the middle of `forward` works unchanged, on fewer heads. "
        "Each call of `CopyToRanks` costs an all-reduce in the backward pass.",
        "Begin with `x = CopyToRanks.apply(x)`, once. End with `F.linear` on this rank's part of "
        "`out.weight`, cut along dimension 1, then `SumOverRanks`, and then the bias.",
    ],
)
def parallel_attention(trial: Trial) -> None:
    heads = 2 * trial.world_size
    with torch.random.fork_rng([]):
        whole = trial.seeded(Attention(3 * heads, heads), 5)
    _judge(trial, whole, whole.out)


def _judge(trial: Trial, whole: nn.Module, last: nn.Linear) -> None:
    x, arriving = (trial.randn(2, 5, last.out_features) for _ in range(2))
    by_rank = unless_wrong(trial.run(_on_rank, whole, x, arriving, crashes=_CRASHES).results)
    (wanted,) = unless_wrong([_step(copy.deepcopy(whole), x, arriving)])
    _judge_output([own.output for own in by_rank], wanted.output, last.bias.detach())
    _judge_input_gradient([own.input_gradient for own in by_rank], wanted.input_gradient)
    _judge_update(by_rank, wanted)
    allowed = (wanted.bytes - last.bias.nbytes) // trial.world_size + last.bias.nbytes
    for own in by_rank:
        expect(
            own.bytes <= allowed,
            "a rank keeps more than its share of the weights.",
            f"It holds {own.bytes} bytes, and {allowed} are enough.",
            "Does it keep the whole layer, or a view of one of its tensors?",
        )
    _judge_traffic(trial, x)


def _judge_output(outputs: list[Tensor], wanted: Tensor, bias: Tensor) -> None:
    if all(close(own, wanted, _TOLERANCE) for own in outputs):
        return
    ask = "Are the partial sums added up, and is the same bias added on every rank?"
    expect(odd_rank(outputs) is None, "the ranks' outputs differ.", ask)
    expect(
        not close(outputs[0], wanted + (len(outputs) - 1) * bias, _TOLERANCE),
        "it adds the last bias once for each rank.",
        "Whatever goes into the all-reduce is added up.",
    )
    expect(not close(outputs[0], wanted - bias, _TOLERANCE), "it leaves out the last bias.")
    ask = (
        "Does a rank take matching parts of all the weights? Is the rest as in the whole layer: "
        "the `gelu`, or the same `head_size`, `is_causal` and both transposes?"
    )
    raise Wrong("its output isn't that of the whole layer.", ask)


def _judge_input_gradient(gradients: list[Tensor], wanted: Tensor) -> None:
    if all(close(own, wanted, _TOLERANCE) for own in gradients):
        return
    expect(
        not close(torch.stack(gradients).sum(0), wanted, _TOLERANCE),
        "`x` gets only the gradient through this rank's part.",
        "Does `x` pass through a working `CopyToRanks`, before every layer that uses it?",
    )
    expect(
        not close(gradients[0], len(gradients) * wanted, _TOLERANCE),
        "its gradients are too large by a factor of the world size.",
        "Which of its functions all-reduces a gradient that was whole already?",
    )
    ask = "Does `x` pass through `CopyToRanks`, and the partial sum through `SumOverRanks`?"
    raise Wrong("its output is right, but the gradient of `x` isn't.", ask)


def _judge_update(by_rank: list[Seen], wanted: Seen) -> None:
    for own in by_rank:
        if close(own.afterwards, wanted.afterwards, _TOLERANCE):
            continue
        off = own.afterwards - wanted.afterwards
        expect(
            not close(off, off[:1, :1].expand_as(off), _TOLERANCE),
            "after a step, the last bias is wrong.",
            "Is it a parameter? Or is it divided among the ranks? That changes its step.",
        )
        ask = "Is every part an `nn.Parameter` of the module, with its whole gradient?"
        raise Wrong("after a step, it no longer equals the whole layer.", ask)


def _judge_traffic(trial: Trial, x: Tensor) -> None:
    for calls in trial.trace:
        for call in calls:
            seen = f"`x` has {x.nbytes} bytes. It gave {call.bytes} to {call.op} at {call.site}."
            fits = call.op == "all_reduce" and call.bytes == x.nbytes
            expect(fits, "it sends something other than an all-reduce of the size of `x`.", seen)
        backward = sum(call.in_backward for call in calls)
        seen = f"It made {counted(backward, 'call')} there. Each `CopyToRanks` makes one."
        expect(backward <= 1, "its backward pass has more than one all-reduce.", seen)
        seen = f"Two forward passes made {counted(len(calls) - backward, 'call')}."
        expect(len(calls) - backward <= 2, "its forward pass has more than one all-reduce.", seen)
