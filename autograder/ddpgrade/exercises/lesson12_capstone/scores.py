"""Requirement 2: the log is exact. It is held to the job's own weights, right or wrong."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch.nn.functional as F
from torch import Tensor

from ddpgrade.exercises.lesson12_capstone.job import EPOCHS, Finished, Job, read_log, small_job
from ddpgrade.exercises.lesson12_capstone.original import model_with
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import listed

Values = Sequence[Sequence[float]]  # by rank, one for each sample that the rank read


@exercise(
    hints=[
        "Each number in the log is a sum over samples, divided by a count. Which samples are in "
        "one rank's sum, and is any of them in another rank's too?",
        "The test set doesn't divide by the world size, so the training sampler would pad it. "
        "Lesson 5 has shards without padding. The training loss is a rank's own, too.",
        "Let each rank add up losses and hits on its own test samples. Add the ranks' three sums "
        "in a collective that every rank reaches, and only then divide by the sizes of the sets.",
    ],
)
def main_scores(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_scores(job, job.run())


def judge_scores(job: Job, run: Finished) -> None:
    log, steps = read_log(run.out), run.lives[0].steps
    images, labels = job.data["test"]
    for epoch, entry in enumerate(log, start=1):
        start, end = (len(steps) * n // EPOCHS for n in (epoch - 1, epoch))
        shards = [life.scored.get(end, []) for life in run.lives]
        _judge_shards(epoch, shards, len(labels))
        outputs = model_with(steps[end - 1].after)(images)
        by_sample = {
            "test_loss": F.cross_entropy(outputs, labels, reduction="none"),
            "accuracy": (outputs.argmax(1) == labels).double(),
        }
        for name, values in by_sample.items():
            read = [values[shard].tolist() for shard in shards]
            _judge_mean(epoch, name, entry[name], values.mean().item(), read, len(labels))

        losses = [
            [loss for s in life.steps[start:end] for loss in _losses(job, s.before, s.samples)]
            for life in run.lives
        ]
        everything = [loss for own in losses for loss in own]
        truth = fmean(everything) if everything else math.nan
        _judge_mean(epoch, "train_loss", entry["train_loss"], truth, losses, len(everything))


def _losses(job: Job, weights: Tensor, samples: list[int]) -> list[float]:
    images, labels = (tensor[samples] for tensor in job.data["train"])
    return F.cross_entropy(model_with(weights)(images), labels, reduction="none").tolist()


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
