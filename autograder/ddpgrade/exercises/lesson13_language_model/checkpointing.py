"""`LeanGPT`: the same gradients, from one saved activation for each block."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect, expect_type, unless_wrong
from ddpgrade.kit.training import gradient_of
from ddpgrade.kit.words import brief
from ddplab.gpt import GPT, next_token_loss
from ddplab.plots.footprint import bytes_of

_VOCABULARY, _CONTEXT, _WIDTH, _HEADS, _ROWS = 11, 6, 8, 2, 2


class Pass(NamedTuple):
    """One forward and backward pass on one rank."""

    scores: Any
    saved: int  # the bytes of activations that autograd kept for the backward pass
    rerun: list[int]  # the blocks that ran during the backward pass, in order
    gradient: Tensor
    without_gradient: list[str]


def _forward(model: nn.Module, tokens: Tensor) -> tuple[Any, int]:
    """The model's scores, and the bytes that it saves besides its weights."""
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        scores = model(tokens)
    return scores, bytes_of([*saved, *model.parameters()]) - bytes_of(model.parameters())


def _train(answer: Answer, plain: GPT, tokens: Tensor) -> Pass | Wrong:
    net = answer(_VOCABULARY, _CONTEXT, _WIDTH, _HEADS, len(plain.blocks))
    if not isinstance(net, GPT) or net.state_dict().keys() != plain.state_dict().keys():
        return Wrong("it must be a GPT with the same parameters.", "Change only `forward`.")
    net.load_state_dict(plain.state_dict())
    net.embed.requires_grad_(plain.embed.token.weight.requires_grad)
    model = DistributedDataParallel(net)
    scores, saved = _forward(model, tokens[:, :-1])
    if not isinstance(scores, Tensor) or scores.shape != (_ROWS, _CONTEXT, _VOCABULARY):
        return Wrong("it must return a score for each token.", f"It returned {brief(scores)}.")
    rerun: list[int] = []
    for number, block in enumerate(net.blocks):
        layer = block.get_submodule("mlp.up")
        layer.register_forward_pre_hook(lambda *_, number=number: rerun.append(number))
    if scores.requires_grad:
        next_token_loss(scores, tokens[:, 1:]).backward()
    missing = [name for name, p in net.named_parameters() if p.requires_grad and p.grad is None]
    return Pass(scores.detach(), saved, rerun, gradient_of(net), missing)


@exercise(
    hints=[
        "Start from the `forward` of `GPT`, which is printed at the top of the lesson. Only one "
        "line of it has to change.",
        "`checkpoint` must make the call itself, so hand it the block and the block's input as two "
        "arguments. What is in memory when it recomputes, if one call covers all the blocks?",
        "In the loop over the blocks, write `x = checkpoint(block, x, use_reentrant=False)`.",
    ],
)
def lean_gpt(trial: Trial) -> None:
    shape = (trial.world_size, _ROWS, _CONTEXT + 1)
    tokens = torch.randint(_VOCABULARY, shape, generator=trial.generator)
    with torch.random.fork_rng([]):
        models = [GPT(_VOCABULARY, _CONTEXT, _WIDTH, _HEADS, depth) for depth in (4, 3)]
    models = [trial.seeded(model, 2) for model in models]
    models[1].embed.requires_grad_(False)
    by_model = trial.run_each(_train, [(model, PerRank(tokens)) for model in models])
    for model, results in zip(models, by_model, strict=True):
        passes = unless_wrong(results)
        _judge_numbers(model, tokens, passes)
        _judge_memory(model, tokens[0], passes)


@torch.enable_grad()
def _judge_numbers(model: GPT, tokens: Tensor, passes: list[Pass]) -> None:
    whole = tokens.flatten(0, 1)
    next_token_loss(scores := model(whole[:, :-1]), whole[:, 1:]).backward()
    expect_type([own.scores for own in passes], Tensor)
    for own, wanted in zip(passes, scores.detach().split(_ROWS), strict=True):
        ask = "Does it run the embedding, every block, the norm and the head, in that order?"
        expect(close(own.scores, wanted, 1e-3), "its scores aren't those of GPT.", ask)
        seen = f"{brief(own.without_gradient)} got none."
        if own.without_gradient and not model.embed.token.weight.requires_grad:
            raise Wrong(
                "with a frozen embedding, the blocks get no gradients.",
                seen,
                "The reentrant kind of checkpoint needs an input that requires a gradient.",
            )
        expect(not own.without_gradient, "some parameters get no gradient.", seen)
        right = close(own.gradient, gradient_of(model), 1e-3)
        reran = f"In the backward pass, the blocks ran in the order {own.rerun}."
        why = "A lambda in a loop looks its block up later, and finds the last. Pass the block."
        expect(right, "its gradients aren't those of one process.", reran, why)


@torch.enable_grad()
def _judge_memory(model: GPT, tokens: Tensor, passes: list[Pass]) -> None:
    depth, without_blocks = len(model.blocks), copy.deepcopy(model).requires_grad_()
    without_blocks.blocks = nn.ModuleList()
    activation = 4 * _ROWS * _CONTEXT * _WIDTH
    allowed = _forward(without_blocks, tokens.clone()[:, :-1])[1] + (depth + 0.5) * activation
    for own in passes:
        seen = f"Its forward pass saved {own.saved:,} bytes, and {allowed:,.0f} are enough."
        expect(
            own.rerun, "it recomputes nothing.", seen, "Who calls the block: you, or checkpoint?"
        )
        expect(own.saved <= allowed, "it keeps more than each block's input.", seen)
        if own.rerun != [*reversed(range(depth))]:
            raise Wrong(
                "it doesn't recompute one block at a time.",
                f"In the backward pass, the blocks ran in the order {own.rerun}.",
                "All that one call of `checkpoint` covers is in memory at once when it recomputes.",
            )
