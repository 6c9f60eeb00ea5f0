"""Requirements 1 and 2: the job takes one process's steps, and its log is exact."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch.nn.functional as F

from ddpgrade.exercises.lesson12_capstone.job import (
    EPOCHS,
    SCORES,
    STEPS_IN_EPOCH,
    FinishedRun,
    SmallJob,
    distance,
    same_weights,
    small_job,
)
from ddpgrade.exercises.lesson12_capstone.original import model_with
from ddpgrade.exercises.lesson12_capstone.watching import OptimizerStep
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close
from ddpgrade.kit.training import one_thread
from ddpgrade.kit.words import counted, listed

Values = Sequence[Sequence[float]]  # by rank, one for each sample that the rank read


@exercise(
    hints=[
        "Go down the script and ask of each line what it should mean on several ranks. For this "
        "requirement, only the start, the model and the loader have to change.",
        "Join the group first, and wrap the model once it is built. `args.batch_size` is the "
        "batch of the whole job, and `DistributedSampler` can shuffle in the same order as the "
        "script.",
        "Give the sampler `args.seed`, call `set_epoch` with each epoch's number as the script "
        "counts it, and give the loader a rank's share of the batch. Leave the loss and the "
        "schedule alone.",
    ],
)
def main_weights(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_weights(job.run(), job.alone())


def judge_weights(run: FinishedRun, alone: FinishedRun) -> None:
    expected = alone.steps
    by_step = list(zip(*(history.steps for history in run.histories), strict=False))
    for number, (ranks, one) in enumerate(zip(by_step, expected, strict=False), start=1):
        _judge_shares(number, ranks, one)
        _judge_batch(number, by_step, one)
        _judge_update(number, ranks, one)
    counts = [len(history.steps) for history in run.histories]
    seen = f"The ranks took {listed(counts)} steps, and one process takes {len(expected)}."
    if set(counts) != {len(expected)}:
        raise Wrong("it takes another number of steps than one process.", seen)


def _joined(ranks: Sequence[OptimizerStep]) -> list[int]:
    return sorted(sample for step in ranks for sample in step.samples)


def _judge_shares(number: int, ranks: Sequence[OptimizerStep], one: OptimizerStep) -> None:
    sizes = [len(step.samples) for step in ranks]
    shares = [f"  rank {rank}: samples {step.samples}" for rank, step in enumerate(ranks)]
    seen = f"In step {number}:", *shares
    if len(ranks) > 1 and ranks[0].samples and all(s.samples == ranks[0].samples for s in ranks):
        raise Wrong("the work isn't divided: every rank trains on the same samples.", *seen)
    if set(sizes) != {len(one.samples) // len(ranks)}:
        raise Wrong(
            "the ranks' batches aren't equal shares of `args.batch_size`.",
            f"In step {number} they had {listed(sizes)} samples, which makes {sum(sizes)}. "
            f"One process takes that step on {len(one.samples)}.",
        )
    if len(set(_joined(ranks))) < len(_joined(ranks)):
        advice = "Do all ranks deal from one and the same order?"
        raise Wrong("the ranks' shares overlap.", *seen, advice)


def _judge_batch(
    number: int, by_step: Sequence[Sequence[OptimizerStep]], one: OptimizerStep
) -> None:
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


def _judge_update(number: int, ranks: Sequence[OptimizerStep], one: OptimizerStep) -> None:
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


@exercise(
    hints=[
        "Each number in the log is a sum over samples, divided by a count. Which samples are in "
        "one rank's sum, and is any of them in another rank's too?",
        "The test set doesn't divide by the world size, so a `DistributedSampler` would pad it. "
        "Lesson 5 has shards without padding. Each rank's `train_loss` covers only its own "
        "samples, too.",
        "Let each rank add up losses and hits on its own test samples. Add the ranks' three sums "
        "in a collective that every rank reaches, and only then divide by the sizes of the sets.",
    ],
)
def main_scores(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_scores(job, job.run())
        judge_another_test_set(job)


def judge_another_test_set(job: SmallJob) -> None:
    """One that leaves a rank without a sample or, for an even world size, divides evenly."""
    ranks = job.trial.world_size
    size = ranks - 1 if ranks % 2 and ranks > 1 else ranks
    test = tuple(tensor[:size].clone() for tensor in job.data["test"])
    job = job._replace(data={**job.data, "test": test})
    try:
        judge_scores(job, job.run("another-test-set"))
    except Wrong as wrong:
        seen = f"This was with a test set of {counted(size, 'sample')}. A larger one went well."
        raise wrong.amended(after=[seen]) from None


@one_thread()
def judge_scores(job: SmallJob, run: FinishedRun) -> None:
    """The log is compared with the job's own weights, whether those are right or not."""
    log, steps = run.log(), run.steps
    images, labels = job.data["test"]
    exact: dict[str, list[float]] = {name: [] for name in SCORES}
    for epoch, entry in enumerate(log, start=1):
        start, end = (len(steps) * n // EPOCHS for n in (epoch - 1, epoch))
        shards = [history.scored.get(end, []) for history in run.histories]
        _judge_shards(epoch, shards, len(labels))
        outputs = model_with(steps[end - 1].after)(images)
        by_sample = {
            "test_loss": F.cross_entropy(outputs, labels, reduction="none"),
            "accuracy": (outputs.argmax(1) == labels).double(),
        }
        for name, values in by_sample.items():
            read = [values[shard].tolist() for shard in shards]
            exact[name].append(values.mean().item())
            _judge_mean(epoch, name, entry[name], exact[name][-1], read, len(labels))

        losses = [
            [loss for s in history.steps[start:end] for loss in _losses(job, s)]
            for history in run.histories
        ]
        everything = [loss for own in losses for loss in own]
        truth = fmean(everything) if everything else math.nan
        _judge_mean(epoch, "train_loss", entry["train_loss"], truth, losses, len(everything))
        exact["train_loss"].append(truth)
    for name, truths in exact.items():
        logged = [entry[name] for entry in log]
        if _are_short(logged) and not _are_short(truths):
            raise Wrong(f"{name} is rounded.", f"The log has {listed(logged)}.")


def _are_short(numbers: Sequence[float]) -> bool:
    """Whether none has more than six decimals. Rounding to four or more is too fine for `close`."""
    return all(number == round(number, 6) for number in numbers)


def _losses(job: SmallJob, step: OptimizerStep) -> list[float]:
    images, labels = (tensor[step.samples] for tensor in job.data["train"])
    return F.cross_entropy(model_with(step.before)(images), labels, reduction="none").tolist()


def _judge_shards(epoch: int, shards: Sequence[list[int]], size: int) -> None:
    share = math.ceil(size / len(shards))
    read = f"After epoch {epoch}, the ranks scored {listed(map(len, shards))} of {size} samples."
    if max(map(len, shards)) > share:
        raise Wrong("the evaluation isn't divided.", read, f"No rank needs more than {share}.")
    if missed := sorted(set(range(size)).difference(*shards)):
        raise Wrong("some test samples are never scored.", read, f"Nobody scored {missed}.")


def _judge_mean(
    epoch: int, name: str, logged: float, truth: float, read: Values, size: int
) -> None:
    if close(logged, truth):
        return
    evidence = (
        f"Epoch {epoch} has {name} {logged:.5f}. For the job's own weights, the mean over its "
        f"{size} samples is {truth:.5f}."
    )
    for value, mistake, reading in _misreadings(read, size):
        if close(logged, value):
            raise Wrong(f"{name} {mistake}", evidence, f"{logged:.5f} is {reading}")
    raise Wrong(f"{name} is not the mean over all samples.", evidence)


def _misreadings(read: Values, size: int) -> Iterator[tuple[float, str, str]]:
    """Numbers that a likely mistake would give: each with the mistake, and what the number is."""
    count, total = sum(map(len, read)), sum(map(sum, read))
    for rank, own in enumerate(read):
        if own:
            mistake = "describes one rank's samples only."
            yield fmean(own), mistake, f"the mean over rank {rank}'s {len(own)}."
            yield sum(own) / size, mistake, f"rank {rank}'s sum, divided by {size}."
    if count > size:
        for divisor in (count, size):
            reading = f"the sum over all {count} that the ranks read, divided by {divisor}."
            yield total / divisor, "counts some samples twice.", reading
    if all(read):
        means, counts = [fmean(own) for own in read], listed(map(len, read))
        yield sum(means), "adds up the ranks' means.", f"the sum of {len(read)} means."
        reading = f"what you get if shards of {counts} samples all count the same."
        yield fmean(means), "is the mean of the ranks' means.", reading
