"""`scaled_lr`: one recipe's learning rate, at another global batch."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, hangs
from ddpgrade.kit.expect import expect, expect_type

_SILENT = "Every rank knows the step and the world size, so each can work the rate out alone."


class Job(NamedTuple):
    recipe: SimpleNamespace
    rank_batch: int
    ranks: int

    @property
    def batch(self) -> int:
        return self.rank_batch * self.ranks

    @property
    def steps(self) -> range:
        return range(self.recipe.total // self.batch + 4)

    def rates(self, peak: float, position: Callable[[int], float]) -> list[float]:
        corners = [0, self.recipe.warmup, self.recipe.total]
        return numpy.interp([*map(position, self.steps)], corners, [0, peak, 0]).tolist()


def _schedule(answer: Answer, job: Job) -> list[float]:
    return [answer(step, job.rank_batch, job.recipe) for step in job.steps]


@exercise(
    hints=[
        "Find three numbers first: the global batch, the windows that the whole job has seen when "
        "this step is done, and the peak. Step 0 is the first step.",
        "The rise is the line `seen / warmup`, and the fall is a line that is 1 at `warmup` and 0 "
        "at `total`. Which of the two is lower before the peak, and which after it?",
        "With `seen = (step + 1) * global_batch`, the fall is `(total - seen) / (total - warmup)`. "
        "Take the lower line, but no less than 0, times `lr * math.sqrt(global_batch / batch)`.",
    ],
)
def scaled_lr(trial: Trial) -> None:
    jobs = []
    for base_batch, rank_batch in ((trial.randint(3, 5), 13), (trial.randint(400, 500), 7)):
        batch = rank_batch * trial.world_size
        warmup, total = 3 * batch + trial.randint(1, 5), 9 * batch + trial.randint(1, 5)
        lr = trial.randint(11, 99) / 1e4
        recipe = SimpleNamespace(lr=lr, batch=base_batch, warmup=warmup, total=total)
        jobs.append(Job(recipe, rank_batch, trial.world_size))
    crashes = [Crash(hangs, "it communicates.", _SILENT)]
    by_job = trial.run_each(_schedule, [(job,) for job in jobs], crashes=crashes)
    expect(not any(trial.trace), "it communicates.", _SILENT)
    for job, by_rank in zip(jobs, by_job, strict=True):
        for rates in zip(*by_rank, strict=True):
            expect_type((float(r) if type(r) is int else r for r in rates), float)
        ask = "Replicas that take steps of different lengths drift apart."
        expect(by_rank.count(by_rank[0]) == job.ranks, "the ranks get different rates.", ask)
        _judge(job, by_rank[0])


def _judge(job: Job, got: list[float]) -> None:
    def near(rates: list[float]) -> numpy.ndarray:
        return numpy.isclose(got, rates, rtol=1e-5, atol=1e-9)

    recipe, ratio = job.recipe, job.batch / job.recipe.batch
    right_peak = recipe.lr * math.sqrt(ratio)
    # In each, the first entry is the right one, and the others are known mistakes.
    peaks = {
        "": right_peak,
        "its peak grows in proportion to the batch, which is the rule for SGD.": recipe.lr * ratio,
        "its peak doesn't follow the batch.": recipe.lr,
        "its peak follows one rank's batch.": right_peak / math.sqrt(job.ranks),
        "its peak follows the world size alone.": recipe.lr * math.sqrt(job.ranks),
        "its peak falls as the batch grows.": recipe.lr / math.sqrt(ratio),
        "it rounds the batch's growth down to a whole number.": recipe.lr * math.sqrt(int(ratio)),
    }
    positions: dict[str, Callable[[int], float]] = {
        "": lambda step: (step + 1) * job.batch,
        "it leaves out this step's own windows.": lambda step: step * job.batch,
        "it counts only this rank's windows.": lambda step: (step + 1) * job.rank_batch,
        "it counts the recipe's batches, not the job's.": lambda step: (step + 1) * recipe.batch,
        "it counts steps, where the recipe counts windows.": lambda step: step + 1,
    }
    wanted = job.rates(right_peak, positions[""])
    if near(wanted).all():
        return
    step = int(near(wanted).argmin())
    seen = (
        f"With a batch of {job.rank_batch} on each of {job.ranks} ranks, and lr={recipe.lr}, "
        f"batch={recipe.batch}, warmup={recipe.warmup} and total={recipe.total}, step {step} has "
        f"the rate {got[step]:.4g}, and not {wanted[step]:.4g}."
    )
    for about_peak, peak in peaks.items():
        for about_position, position in positions.items():
            if near(job.rates(peak, position)).all():
                raise Wrong(about_position or about_peak, seen)
    windows = positions[""](step)
    expect(windows <= recipe.total, "its rate isn't 0 after the end.", seen)
    expect(windows <= recipe.warmup, "its rate doesn't fall from the peak to 0 at `total`.", seen)
    raise Wrong("its rate doesn't rise from 0 to the peak at `warmup`.", seen)
