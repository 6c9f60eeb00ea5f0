"""`parallel_cross_entropy`: the loss over a split vocabulary, from three numbers a position."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.autograd import WITH_A_BACKWARD_PASS
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import NearMiss, close, expect, expect_all, odd_rank, unless_wrong
from ddpgrade.kit.forbidden import FORBIDDEN, forbid
from ddpgrade.kit.words import brief

_CRASHES = [
    FORBIDDEN,
    Crash(
        raised("out of bounds"),
        "it looks for a target among columns that don't have it.",
        "`targets` counts in the whole vocabulary, and most of them belong to other ranks.",
    ),
]


def _on_rank(answer: Answer, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | Wrong:
    forbid("torch.distributed.tensor.parallel:loss_parallel", *WITH_A_BACKWARD_PASS)
    leaf = scores.clone().requires_grad_()
    loss = answer(given := leaf.clone(), handed := targets.clone())
    if not (torch.equal(given, scores) and torch.equal(handed, targets)):
        return Wrong("it changes its arguments.", "`-=` works in place, on the caller's tensor.")
    if not isinstance(loss, Tensor) or loss.dim():
        return Wrong("it must return a tensor with no dimensions.", f"It returned {brief(loss)}.")
    if loss.requires_grad:
        loss.backward()
    return loss.detach(), torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


@exercise(
    hints=[
        "Start from the cell above. It reduces over the vocabulary three times: one `amax` and two "
        "sums. Each of them now covers only this rank's columns.",
        "The largest score needs a plain all-reduce with `MAX`. The two sums need gradients. And "
        "which token does this rank's column 0 stand for?",
        "Compare `targets[:, None]` with `rank * count + torch.arange(count)`, where `count` is "
        "the number of columns. Pass both sums through `SumOverRanks`, before the logarithm.",
    ],
)
def parallel_cross_entropy(trial: Trial) -> None:
    count, ranks = trial.randint(9, 12), trial.world_size
    # Every rank has a target in its first and in its last column.
    edges = [rank * count + column for rank in trial.ranks for column in (0, count - 1)]
    targets = torch.tensor([*edges, *(trial.randint(0, ranks * count - 1) for _ in range(3))])
    mild = 2 * trial.randn(len(targets), ranks * count)
    extreme = mild + 500 * trial.randn(len(targets), 1) + 3000 * (targets[:, None] % 3 - 1)
    extreme[0, :count] -= 300  # one rank's scores are far below the others'
    cases = [
        (PerRank(part.clone() for part in s.split(count, 1)), targets) for s in (mild, extreme)
    ]
    by_case = trial.run_each(_on_rank, cases, crashes=_CRASHES)
    for scores, results in zip((mild, extreme), by_case, strict=True):
        losses, gradients = zip(*unless_wrong(results), strict=True)
        if scores is extreme:
            expect(
                all(loss.isfinite() for loss in losses),
                "it overflows or underflows on large scores.",
                "Is each position's largest score found with `MAX`, and subtracted before `exp`? "
                "Does the target's score stay out of `exp` and `log`?",
            )
        _judge(scores, targets, losses, torch.cat(gradients, 1))
    for calls in trial.trace:
        numbers = sum(torch.Size(shape).numel() for call in calls for shape in call.shapes)
        silent = not any(call.in_backward for call in calls)
        expect(silent, "its backward pass communicates.", "Every rank has the same loss.")
        each = numbers / len(cases) / len(targets)
        seen = f"A rank sent {each:.3g} for each position."
        expect(each <= 3, "it sends more than three numbers for a position.", seen)


def _without_the_offset(scores: Tensor, targets: Tensor, ranks: int) -> Tensor:
    shifted, count = scores - scores.amax(1, keepdim=True), scores.shape[1] // ranks
    counted = torch.arange(scores.shape[1]) % count == targets[:, None]
    return (shifted.logsumexp(1) - (shifted * counted).sum(1)).mean()


@torch.enable_grad()
def _judge(scores: Tensor, targets: Tensor, losses: tuple[Tensor, ...], gradient: Tensor) -> None:
    ranks, leaf = len(losses), scores.double().requires_grad_()
    (wanted := F.cross_entropy(leaf, targets)).backward()
    wanted, parts = wanted.detach(), scores.chunk(ranks, 1)
    own_shift = torch.cat([part - part.amax(1, keepdim=True) for part in parts], 1)
    misses = [
        NearMiss(wanted * len(targets), "it returns the sum over the positions, and not the mean."),
        NearMiss(
            F.cross_entropy(own_shift, targets),
            "each rank subtracts its own largest score.",
            "All of a position's scores must move by the same number.",
        ),
        NearMiss(
            _without_the_offset(scores, targets, ranks),
            "it takes every rank's columns for the first tokens of the vocabulary.",
            "Which token does this rank's column 0 stand for?",
        ),
    ]
    fits = [close(losses[0], value, 1e-3) for value in (wanted, *(miss.value for miss in misses))]
    expect(
        any(fits) or odd_rank(losses),
        "the ranks agree, but on the wrong loss.",
        f"They returned {brief(losses[0].item())}, and it should be {brief(wanted.item())}.",
        "Does `log` come after the sum over the ranks? Is the target's score shifted too? Does "
        "exactly one rank count each target, even one in a first or a last column?",
    )
    expect_all(losses, wanted, "loss", near_misses=misses, tolerance=1e-3)
    assert leaf.grad is not None
    if not close(gradient, leaf.grad, 5e-3):
        expect(
            not close(gradient, ranks * leaf.grad, 5e-3),
            "its gradient is too large by a factor of the world size.",
            "All ranks compute the same loss. What does a sum's backward pass then send?",
        )
        ask = "Do both sums keep their gradients? Is the largest score detached?"
        raise Wrong("its loss is right, but the gradient of `scores` isn't.", ask)
