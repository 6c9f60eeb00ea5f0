"""Requirement 1: every step is one process's step, and each rank does its share of it."""

import math
from collections.abc import Sequence

from ddpgrade.exercises.lesson12_capstone.job import (
    STEPS_IN_EPOCH,
    Finished,
    distance,
    same_weights,
    small_job,
)
from ddpgrade.exercises.lesson12_capstone.watching import Step
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.words import listed


@exercise(
    hints=[
        "Go down the script and ask of each line what it should mean on several ranks. For this "
        "requirement, only the start, the model and the loader have to change.",
        "Join the group first, and wrap the model once it is built. `args.batch_size` is the "
        "batch of the whole job, and lesson 3's sampler can deal out the script's own order.",
        "Give the sampler the script's seed, tell it each epoch's number as the script counts it, "
        "and give the loader a rank's share of the batch. Leave the loss and the schedule alone.",
    ],
)
def main_weights(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_weights(job.run(), job.alone())


def judge_weights(run: Finished, alone: Finished) -> None:
    expected = alone.lives[0].steps
    by_step = list(zip(*(life.steps for life in run.lives), strict=False))
    for number, (ranks, one) in enumerate(zip(by_step, expected, strict=False), start=1):
        _judge_shares(number, ranks, one)
        _judge_batch(number, by_step, one)
        _judge_update(number, ranks, one)
    if any(len(life.steps) != len(expected) for life in run.lives):
        counts = listed(len(life.steps) for life in run.lives)
        raise Wrong(
            "it takes another number of steps than one process.",
            f"The ranks took {counts} steps, and one process takes {len(expected)}.",
        )


def _joined(ranks: Sequence[Step]) -> list[int]:
    return sorted(sample for step in ranks for sample in step.samples)


def _judge_shares(number: int, ranks: Sequence[Step], one: Step) -> None:
    sizes = [len(step.samples) for step in ranks]
    shares = [f"  rank {rank}: samples {step.samples}" for rank, step in enumerate(ranks)]
    if len(ranks) > 1 and ranks[0].samples and all(s.samples == ranks[0].samples for s in ranks):
        raise Wrong(
            "the work isn't divided: every rank trains on the same samples.",
            f"In step {number}:",
            *shares,
        )
    if set(sizes) != {len(one.samples) // len(ranks)}:
        raise Wrong(
            "the ranks' batches aren't equal shares of `args.batch_size`.",
            f"In step {number} they had {listed(sizes)} samples, which makes {sum(sizes)}. "
            f"One process takes that step on {len(one.samples)}.",
        )
    if len(set(_joined(ranks))) < len(_joined(ranks)):
        raise Wrong(
            "the ranks' shares overlap.",
            f"In step {number}:",
            *shares,
            "Do all ranks deal from one and the same order?",
        )


def _judge_batch(number: int, by_step: Sequence[Sequence[Step]], one: Step) -> None:
    joined = _joined(by_step[number - 1])
    if joined == sorted(one.samples):
        return
    if number > STEPS_IN_EPOCH and joined == _joined(by_step[number - 1 - STEPS_IN_EPOCH]):
        raise Wrong(
            "an epoch repeats the order of the one before.",
            f"An epoch has {STEPS_IN_EPOCH} steps, and step {number} had the same samples as "
            f"step {number - STEPS_IN_EPOCH}. The script draws a new order for each epoch.",
        )
    raise Wrong(
        "the ranks' batches don't add up to one process's batch.",
        f"The samples of step {number}:",
        f"  all ranks:   {joined}",
        f"  one process: {sorted(one.samples)}",
        "Which numbers decide the script's order, and how is that order cut into batches?",
    )


def _judge_update(number: int, ranks: Sequence[Step], one: Step) -> None:
    for rank, step in enumerate(ranks):
        if number == 1 and not same_weights(step.before, one.before):
            raise Wrong(
                "it starts from other weights than one process.",
                f"Before the first step, rank {rank}'s differ by up to "
                f"{distance(step.before, one.before):.2g}. What is drawn, and from which seed?",
            )
        if not math.isclose(step.lr, one.lr, rel_tol=1e-5, abs_tol=1e-9):
            raise Wrong(
                "the learning rate isn't one process's.",
                f"In step {number} it is {step.lr:.6f} on rank {rank}, and {one.lr:.6f} in one "
                "process. The job's batch and its number of steps are what they were.",
            )
    for rank, step in enumerate(ranks):
        if not same_weights(step.after, ranks[0].after):
            raise Wrong(
                "the replicas drift apart.",
                f"After step {number}, rank {rank}'s weights differ from rank 0's. Does every "
                "forward pass go through the wrapper?",
            )
    if not same_weights(ranks[0].after, one.after):
        ratio = (ranks[0].after - ranks[0].before).norm() / (one.after - one.before).norm()
        raise Wrong(
            "it takes another step than one process does from the same batch.",
            f"Step {number} has the right samples and learning rate, and moves the weights "
            f"{ratio:.2f} times as far. Compare the loss, the clipping and the optimizer.",
        )
