"""The four training steps: plain, accumulated, clipped, and weighted by tokens."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ddpgrade.exercises.lesson04_training_step.comparison import (
    SoloStep,
    Workload,
    synced_passes,
    train,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, hangs
from ddpgrade.kit.expect import close, expect, expect_type, factor_between
from ddpgrade.kit.training import Batch
from ddpgrade.kit.words import brief, briefly, listed

FEATURES, CLASSES = 5, 4
PADDING = -100
USE_ITEM = "A one-element tensor gives up its number to .item()."


def _small_model(trial: Trial) -> nn.Module:
    """Two of its layers share a weight, which must count once."""
    first, second = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
    second.weight = first.weight
    model = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(FEATURES, CLASSES))
    return trial.seeded(model, shrink=2)


def _workload(trial: Trial, micro_batches: Sequence[int]) -> Workload:
    """A step for each count. The criterion varies with the world size, so none can be assumed."""
    classify, rows = trial.world_size % 2 == 0, trial.randint(3, 6)

    def batch() -> Batch:
        scores = trial.randn(rows, CLASSES)
        return trial.randn(rows, FEATURES), scores.argmax(1) if classify else scores

    data = [[[batch() for _ in range(count)] for _ in trial.ranks] for count in micro_batches]
    return Workload(data, _small_model(trial), nn.CrossEntropyLoss() if classify else nn.MSELoss())


def _judge_losses(steps: list[tuple[list[Any], SoloStep]]) -> None:
    for number, (losses, alone) in enumerate(steps, 1):
        expect_type(losses, float, advice=USE_ITEM)
        if all(close(loss, alone.loss) for loss in losses):
            continue
        seen = (
            f"In call {number} the ranks returned {briefly(losses)}; one process's loss on the "
            f"joined batch, before the update, is {brief(alone.loss)}."
        )
        if close(losses, alone.local_losses):
            advice = "DDP averages gradients. It never sees the loss."
            raise Wrong("the step is right, but each rank returns its own loss.", seen, advice)
        agree = all(close(loss, losses[0]) for loss in losses)
        expect(agree, "the step is right, but the ranks return different losses.", seen)
        guesses = {
            alone.loss * len(losses): "That is the world size times too much.",
            sum(alone.local_losses) / len(losses): "That is the mean of the ranks' own means.",
        }
        fitting = (guess for value, guess in guesses.items() if close(losses[0], value))
        raise Wrong("the step is right, but the loss that it returns is not.", seen, *fitting)


@exercise(
    hints=[
        "Begin with the step that you would write for one process. Which part of it does DDP "
        "already share between the ranks, and which does it leave local?",
        "The gradients are averaged for you; the loss is not. Don't scale the loss that you call "
        "`backward()` on.",
        "Zero the gradients, forward, backward, step. Then `all_reduce` a detached copy of the "
        "loss, take its `.item()`, and divide by the world size.",
    ],
)
def train_step(trial: Trial) -> None:
    work = _workload(trial, [1, 1, 1])
    _judge_losses(train(trial, work, lambda batches: (work.criterion, *batches[0])))


@exercise(
    hints=[
        "There are two things to get right: the size of the gradient, and which backward pass "
        "communicates. If you call `backward()` on three micro-batches' mean losses, how does the "
        "sum in `.grad` compare with the gradient of the mean over all three?",
        "It is three times as large, so scale each loss. Every micro-batch but the last needs its "
        "forward and its backward inside `model.no_sync()`.",
        "Loop over `micro_batches[:-1]` inside `with model.no_sync():`, then do "
        "`micro_batches[-1]` outside it. Divide each loss by `len(micro_batches)`. Zero once and "
        "step once.",
    ],
)
def accumulate_step(trial: Trial) -> None:
    # Never the world size, or the two divisors couldn't be told apart.
    most = [count for count in (4, 5, 6) if count != trial.world_size][trial.randint(0, 1)]
    counts = [most, 2, 1, 3]
    work = _workload(trial, counts)

    def judge_gradient(index: int, got: Tensor, alone: SoloStep) -> None:
        factor = factor_between(got, alone.gradient)
        if factor and counts[index] > 1 and close(factor, counts[index], 1e-3):
            raise Wrong(
                "the micro-batches are added up, not averaged.",
                f"With {counts[index]} micro-batches, the gradient is {factor:.3f} times the "
                "joined batch's. DDP averages over ranks only.",
            )

    (_, alone), *_ = train(trial, work, lambda batches: (work.criterion, batches), judge_gradient)
    # Gradients that the student reduces by hand count too.
    by_hand = max(
        sum(call.bytes for call in calls if call.op == "all_reduce" and call.origin is None)
        for calls in trial.trace
    )
    rounds = max(map(synced_passes, trial.trace)) + by_hand // alone.gradient.nbytes
    if rounds > len(counts):
        raise Wrong(
            "the numbers are right, but the gradients are all-reduced too often.",
            f"{len(counts)} calls, with {listed(counts)} micro-batches, took {rounds} rounds of "
            "all-reduce. One for each call is enough.",
            "Which passes run under no_sync()? Remember that DDP decides during the forward pass.",
        )
    assert trial.last_run
    size = len(work.batches[0][0][0][0])
    held = max(step.samples_held for steps in trial.last_run.results for step in steps)
    expect(
        held <= size,
        "the numbers are right, but it saves no memory.",
        f"A micro-batch has {size} samples, and {held} were waiting for backward() at once.",
        "Finish one micro-batch's backward pass before the next one's forward pass.",
    )


@exercise(
    hints=[
        "At which moment of the step does `.grad` hold the gradient that one process would have?",
        "From the end of `backward()` on, every rank holds the same averaged gradient. What does "
        "that tell you about the norm that each would compute?",
        "Call `nn.utils.clip_grad_norm_` once, on all the parameters, between `backward()` and "
        "`step()`. It returns the norm that it found, as a tensor.",
    ],
)
def clipped_step(trial: Trial) -> None:
    data, model, _, _ = _workload(trial, [1, 1, 1, 1])
    # Targets that are far off make calls 1 and 3 steep; the others stay under the limit.
    data = [
        [[(inputs, trial.randn(len(inputs), CLASSES) + offset)] for [(inputs, _)] in by_rank]
        for by_rank, offset in zip(data, (25, 0, -25, 0), strict=True)
    ]
    max_norm = trial.randint(50, 70) / 10
    work = Workload(data, model, nn.MSELoss(), max_norm)

    def judge_gradient(index: int, got: Tensor, alone: SoloStep) -> None:
        norm = got.norm().item()
        seen = (
            f"In call {index + 1} the joined batch's gradient has norm {brief(alone.norm)}, and "
            f"max_norm is {max_norm}. The optimizer was given one of norm {brief(norm)}."
        )
        if factor_between(got, alone.gradient) is None:
            advice = "All parameters' gradients must shrink by one factor, after the averaging."
            raise Wrong("the gradient's direction has changed.", seen, advice)
        if alone.norm > max_norm and close(norm, alone.norm):
            raise Wrong("the optimizer gets the unclipped gradient.", seen, "When do you clip?")
        if alone.norm < max_norm and close(norm, max_norm):
            raise Wrong("a gradient under the limit is stretched.", seen, "Leave it as it is.")
        raise Wrong("the gradient ends up with the wrong norm.", seen)

    steps = train(trial, work, lambda own: (work.criterion, *own[0], max_norm), judge_gradient)
    for number, (norms, alone) in enumerate(steps, 1):
        expect_type(norms, float, advice=USE_ITEM)
        if not all(close(norm, alone.norm) for norm in norms):
            raise Wrong(
                "it returns the norm after clipping."
                if close(norms[0], max_norm)
                else "the step is right, but the norm that it returns is not.",
                f"In call {number} the ranks returned {briefly(norms)}; before clipping, the "
                f"joined batch's gradient has norm {brief(alone.norm)}.",
            )
    for rank, calls in enumerate(trial.trace):
        own = (call for call in calls if call.origin is None or call.is_object_collective)
        if ops := [call.origin or call.op for call in own]:
            seen = f"Rank {rank} called {ops[0]}. After backward(), what do the ranks differ in?"
            raise Wrong("the numbers are right, but it makes a collective that isn't needed.", seen)


@exercise(
    hints=[
        "One process divides the sum of all tokens' losses by the number of all real tokens. "
        "Which of the two must a rank know before it calls `backward()`?",
        "The number of real tokens: all-reduce `(targets != -100).sum()` first. Take your own "
        'loss with `reduction="sum"`, which is 0, not `nan`, on a rank that has only padding.',
        "Your sum divided by the global count is your share of the loss, and the shares should be "
        "added. DDP averages them, so call `backward()` on the share times the world size. To get "
        "the loss to return, `all_reduce` the detached shares.",
    ],
)
def token_step(trial: Trial) -> None:
    counts, crashes = [trial.uneven_sizes() for _ in range(3)], []
    if trial.world_size > 1:  # in the last call, one rank holds nothing but padding
        counts[-1][trial.randint(0, trial.world_size - 1)] = 0
        crashes = [_skipped_backward(counts)]
    # So many that counting the padding can't look like one more division by the world size.
    rows = max(map(sum, counts)) + 1

    def batch(real: int) -> Batch:
        targets = trial.randn(rows, CLASSES).argmax(1)
        order = trial.randperm(rows)
        targets[order[0]] = 0  # a class like any other
        targets[order[real:]] = PADDING
        return trial.randn(rows, FEATURES), targets

    def judge_gradient(index: int, got: Tensor, alone: SoloStep) -> None:
        holding = f"With {listed(counts[index])} real tokens among each rank's {rows}"
        factor = factor_between(got, alone.gradient)
        if factor is None and _is_blend(got, alone.local_gradients):
            seen = f"{holding}, the ranks agree on a gradient that isn't one process's."
            advice = "DDP gives every rank the same weight, however few tokens it has."
            raise Wrong("the tokens don't all count the same.", seen, advice)
        if factor is None:
            return
        real = sum(counts[index])
        seen = f"{holding}, the gradient is {factor:.3f} times one process's."
        if close(factor, real / (rows * trial.world_size), 1e-3):
            raise Wrong("padding is counted as tokens.", seen)
        if 0 in counts[index] and close(factor, real / (real + 1), 1e-3):
            advice = f"That is a division by {real + 1}, not {real}. Which count can never be 0?"
            raise Wrong("a rank with only padding is counted as having a token.", seen, advice)

    data = [[[batch(real)] for real in by_rank] for by_rank in counts]
    work = Workload(data, _small_model(trial), nn.CrossEntropyLoss())
    steps = train(trial, work, lambda batches: batches[0], judge_gradient, crashes)
    if 0 in counts[-1]:
        losses, _ = steps[-1]
        expect_type(losses, float, advice=USE_ITEM)
        expect(
            not any(map(math.isnan, losses)),
            "the loss is nan when a rank has only padding.",
            f"In call {len(counts)} the ranks had {listed(counts[-1])} real tokens. A mean over "
            "none is nan, and nan times 0 is nan too.",
        )
    _judge_losses(steps)


def _is_blend(gradient: Tensor, parts: list[Tensor]) -> bool:
    """Whether `gradient` is a weighted sum of `parts`, so that only their weights can be wrong."""
    columns = torch.stack(parts, dim=1).double()
    return close(columns @ columns.pinverse() @ gradient.double(), gradient, 1e-3)


def _skipped_backward(counts: list[list[int]]) -> Crash:
    """The hang in the last call, if the rank without real tokens leaves out its backward pass."""
    calls, empty = len(counts), counts[-1].index(0)

    def left_behind(error: LaunchError) -> bool:
        passes = [synced_passes(own) for own in error.run.trace]
        return passes[empty] == calls - 1 and (error.kind == "deadlock" or max(passes) == calls)

    return Crash(
        [hangs, left_behind],
        "a rank with only padding skips backward().",
        f"In call {calls} the ranks had {listed(counts[-1])} real tokens, and the others would "
        f"hang, waiting for rank {empty}.",
        "backward() is a collective, so that rank must take the whole step too, with a loss of 0.",
        show="nothing",
    )
