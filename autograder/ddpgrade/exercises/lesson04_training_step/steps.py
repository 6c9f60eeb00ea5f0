"""The four training steps: plain, accumulated, clipped, and weighted by tokens."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ddpgrade.exercises.lesson04_training_step.training import (
    CLASSES,
    FEATURES,
    Batch,
    Task,
    Training,
    gradient_rounds,
    plain_task,
    require_same_weights,
    small_model,
    synced_passes,
    train,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError, hangs
from ddpgrade.kit.expect import close, expect_type, factor_between
from ddpgrade.kit.words import brief, briefly, listed

_PADDING = -100


def _floats(training: Training, index: int) -> list[float]:
    returned = [step.returned for step in training.steps[index]]
    expect_type(returned, float, "a float", "A one-element tensor gives up its number to .item().")
    return returned


def _require_global_loss(training: Training) -> None:
    for index, alone in enumerate(training.references):
        losses = _floats(training, index)
        if all(close(loss, alone.loss) for loss in losses):
            continue
        seen = (
            f"In call {index + 1} the ranks returned {briefly(losses)}; one process's loss on the "
            f"joined batch, before the update, is {brief(alone.loss)}."
        )
        if close(losses, alone.local_losses):
            raise Wrong(
                "the step is right, but each rank returns its own loss.",
                seen,
                "DDP averages gradients. It never sees the loss.",
            )
        if not all(close(loss, losses[0]) for loss in losses):
            raise Wrong("the step is right, but the ranks return different losses.", seen)
        guesses = {
            alone.loss * len(losses): "That is the world size times too much.",
            sum(alone.local_losses) / len(losses): "That is the mean of the ranks' own means.",
        }
        raise Wrong(
            "the step is right, but the loss that it returns is not.",
            seen,
            *(text for value, text in guesses.items() if close(losses[0], value)),
        )


def _one_batch(task: Task, batches: list[Batch]) -> tuple[Any, ...]:
    return task.criterion, *batches[0]


@exercise(
    hints=[
        "Begin with the step that you would write for one process. Which part of it does DDP "
        "already share between the ranks, and which does it leave local?",
        "The gradients are averaged for you; the loss is not. Don't scale the loss that you "
        "call backward() on.",
        "Zero the gradients, forward, backward, step. Then all_reduce a detached copy of the "
        "loss, take its .item(), and divide by the world size.",
    ],
)
def train_step(trial: Trial) -> None:
    training = train(trial, plain_task(trial, [1, 1, 1]), _one_batch)
    require_same_weights(training)
    _require_global_loss(training)


def _all_batches(task: Task, batches: list[Batch]) -> tuple[Any, ...]:
    return task.criterion, list(batches)


@exercise(
    hints=[
        "There are two things to get right: the size of the gradient, and which backward pass "
        "communicates. What do three backward passes on three means add up to?",
        "They add up to three times the mean, so scale each loss. Every micro-batch but the last "
        "needs its forward and its backward inside model.no_sync().",
        "Loop over micro_batches[:-1] inside `with model.no_sync():`, then do micro_batches[-1] "
        "outside it. Divide each loss by len(micro_batches). Zero once and step once.",
    ],
)
def accumulate_step(trial: Trial) -> None:
    counts = [trial.randint(4, 5), 2, 1, 3]
    task = plain_task(trial, counts)
    training = train(trial, task, _all_batches)

    def explain(index: int, got: Tensor) -> Wrong | None:
        factor = factor_between(got, training.references[index].gradient)
        if factor is None or counts[index] == 1 or not close(factor, counts[index], 1e-3):
            return None
        return Wrong(
            "the micro-batches are added up, not averaged.",
            f"With {counts[index]} micro-batches, the gradient is {factor:.3f} times the joined "
            "batch's. DDP averages over ranks only.",
        )

    require_same_weights(training, explain)
    # Gradients that the student reduces by hand count too.
    by_hand = max(
        sum(call.bytes for call in calls if call.op == "all_reduce" and call.origin is None)
        for calls in training.run.trace
    )
    rounds = gradient_rounds(training) + by_hand // training.references[0].gradient.nbytes
    if rounds > len(counts):
        raise Wrong(
            "the numbers are right, but the gradients are all-reduced too often.",
            f"{len(counts)} calls, with {listed(counts)} micro-batches, took {rounds} rounds of "
            "all-reduce. One for each call is enough.",
            "Which passes run under no_sync()? Remember that DDP decides during the forward pass.",
        )


def _one_batch_and_limit(task: Task, batches: list[Batch]) -> tuple[Any, ...]:
    return task.criterion, *batches[0], task.max_norm


@exercise(
    hints=[
        "At which moment of the step does .grad hold the gradient that one process would have?",
        "From the end of backward() on, every rank holds the same averaged gradient. What does "
        "that tell you about the norm that each would compute?",
        "Call nn.utils.clip_grad_norm_ once, on all the parameters, between backward() and "
        "step(). It returns the norm that it found, as a tensor.",
    ],
)
def clipped_step(trial: Trial) -> None:
    task = replace(plain_task(trial, [1, 1, 1, 1]), criterion=nn.MSELoss())
    # Targets that are far off make calls 1 and 3 steep; the others stay under the limit.
    for by_rank, offset in zip(task.batches, (25, 0, -25, 0), strict=True):
        for batches in by_rank:
            inputs = batches[0][0]
            batches[0] = inputs, trial.randn(len(inputs), CLASSES) + offset
    task = replace(task, max_norm=trial.randint(50, 70) / 10)
    training = train(trial, task, _one_batch_and_limit)

    def explain(index: int, got: Tensor) -> Wrong | None:
        alone, norm = training.references[index], got.norm().item()
        seen = (
            f"In call {index + 1} the joined batch's gradient has norm {brief(alone.norm)}, and "
            f"max_norm is {task.max_norm}. The optimizer was given one of norm {brief(norm)}."
        )
        if factor_between(got, alone.gradient) is None:
            advice = "All parameters' gradients must shrink by one factor, after the averaging."
            return Wrong("the gradient's direction has changed.", seen, advice)
        if alone.norm > task.max_norm and close(norm, alone.norm):
            return Wrong("the optimizer gets the unclipped gradient.", seen, "When do you clip?")
        if alone.norm < task.max_norm and close(norm, task.max_norm):
            return Wrong("a gradient under the limit is stretched.", seen, "Leave it as it is.")
        return Wrong("the gradient ends up with the wrong norm.", seen)

    require_same_weights(training, explain)
    for index, alone in enumerate(training.references):
        norms = _floats(training, index)
        if not all(close(norm, alone.norm) for norm in norms):
            raise Wrong(
                "it returns the norm after clipping."
                if close(norms[0], task.max_norm)
                else "the step is right, but the norm that it returns is not.",
                f"In call {index + 1} the ranks returned {briefly(norms)}; before clipping, the "
                f"joined batch's gradient has norm {brief(alone.norm)}.",
            )
    for rank, calls in enumerate(training.run.trace):
        if own := [call for call in calls if call.origin is None]:
            raise Wrong(
                "the numbers are right, but it makes a collective that isn't needed.",
                f"Rank {rank} called {own[0].op}. After backward(), what do the ranks differ in?",
            )


def _tokens(_task: Task, batches: list[Batch]) -> tuple[Any, ...]:
    return batches[0]


def _explain_skipping(error: LaunchError, counts: list[list[int]]) -> Wrong | None:
    """Only in the last call does a rank hold nothing but padding."""
    if not hangs(error) or 0 not in counts[-1]:
        return None
    empty = counts[-1].index(0)
    passes = [synced_passes(calls) for calls in error.run.trace]
    left_waiting = error.kind == "deadlock" or max(passes) == len(counts)
    if passes[empty] != len(counts) - 1 or not left_waiting:
        return None
    return Wrong(
        "a rank with only padding skips backward().",
        f"In call {len(counts)} the ranks had {listed(counts[-1])} real tokens, and the others "
        f"would hang, waiting for rank {empty}.",
        "backward() is a collective, so that rank must take the whole step too, with a loss of 0.",
    )


@exercise(
    hints=[
        "One process divides the sum of all tokens' losses by the number of all real tokens. "
        "Which of the two must a rank know before it calls backward()?",
        "The count: all_reduce (targets != -100).sum() first. Take your own loss with "
        'reduction="sum", which is 0, not nan, on a rank that has only padding.',
        "Your sum over the global count is your share of the loss, and the shares should be "
        "added. DDP averages them, so call backward() on the share times the world size. To get "
        "the loss to return, all_reduce the detached shares.",
    ],
)
def token_step(trial: Trial) -> None:
    rows = 3 * trial.world_size + 3
    counts = [trial.uneven_sizes() for _ in range(3)]
    if trial.world_size > 1:
        counts[-1][trial.randint(0, trial.world_size - 1)] = 0

    def batch(real: int) -> Batch:
        targets = trial.randn(rows, CLASSES).argmax(1)
        targets[torch.randperm(rows, generator=trial.generator)[real:]] = _PADDING
        return trial.randn(rows, FEATURES), targets

    batches = [[[batch(real)] for real in by_rank] for by_rank in counts]
    task = Task(small_model(trial), nn.CrossEntropyLoss(), batches)
    training = train(trial, task, _tokens, lambda error: _explain_skipping(error, counts))

    def explain(index: int, got: Tensor) -> Wrong | None:
        holding = f"With {listed(counts[index])} real tokens among each rank's {rows}"
        factor = factor_between(got, training.references[index].gradient)
        if factor is None and index == 0:
            return Wrong(
                "the tokens don't all count the same.",
                f"{holding}, the ranks agree on a gradient that isn't one process's.",
                "DDP gives every rank the same weight, however few tokens it has.",
            )
        if factor and close(factor, sum(counts[index]) / (rows * trial.world_size), 1e-3):
            return Wrong(
                "padding is counted as tokens.",
                f"{holding}, the gradient is {factor:.3f} times one process's.",
            )
        return None

    require_same_weights(training, explain)
    for index, by_rank in enumerate(counts):
        if 0 in by_rank and torch.tensor(_floats(training, index)).isnan().any():
            raise Wrong(
                "the loss is nan when a rank has only padding.",
                f"In call {index + 1} the ranks had {listed(by_rank)} real tokens. A mean over "
                "none is nan, and nan times 0 is nan too.",
            )
    _require_global_loss(training)
