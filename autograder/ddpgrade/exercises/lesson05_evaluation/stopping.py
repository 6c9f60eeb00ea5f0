"""Early stopping, on runs of validation losses that are made to end in a known epoch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ddpgrade.exercises.lesson05_evaluation.cases import judge_cases
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import briefly, listed


class LossCurves(NamedTuple):
    """The ranks' losses. Training must reach the last epoch, and stop there only if `stops`."""

    patience: int
    counts: list[int]  # of samples, by rank
    means: list[list[float]]  # by rank, then by epoch
    stops: bool
    mistake: str | None  # what a wrong decision shows, beyond being early or late


def _decide(answer: Answer, curves: LossCurves) -> list[Any]:
    stopper, count = answer(curves.patience), mine(curves.counts)
    # No rank leaves early, so that a disagreement is seen as one and not as a hang.
    return [stopper.should_stop(mean * count, count) for mean in mine(curves.means)]


def _alike(trial: Trial, patience: int, counts: list[int]) -> Iterator[LossCurves]:
    """Curves that are the same on every rank, and so test only the rule for stopping."""
    best = trial.randint(8, 16) / 8
    worse = [best + (epoch + 1) / 8 for epoch in range(patience)]
    for after, mistake in (
        (worse, None),
        ([*worse[:-1], best - 0.5, *worse], "a new best doesn't start the count afresh."),
        (worse[::-1], "it compares with the epoch before, not with the best."),
        ([best] * patience, "a tie counts as an improvement."),
    ):
        losses = [best + 1, best + 0.5, best, *after]
        yield LossCurves(patience, counts, [losses] * len(counts), True, mistake)


def _misleading(trial: Trial, patience: int) -> Iterator[LossCurves]:
    """Curves in which one rank's loss goes the other way from the whole set's."""
    for count, slope, mistake in (
        (40, 0.01, "one rank's loss decides, not the whole set's."),
        (1, 0.1 * trial.world_size, "it takes the mean of the ranks' means."),
    ):
        for odd in trial.ranks:
            for sign in (1, -1):
                counts = [count if rank == odd else 40 for rank in trial.ranks]
                slopes = [sign * (slope if rank == odd else -0.03) for rank in trial.ranks]
                means = [[5 + own * epoch for epoch in range(patience + 1)] for own in slopes]
                yield LossCurves(patience, counts, means, sign < 0, mistake)


@exercise(
    id="EarlyStopping",
    hints=[
        "Ranks that apply one rule to one number reach one decision. Which number is the same on "
        "all ranks, and is the one that a single process would see?",
        "All-reduce the sum and the count, and divide afterwards. Between calls, remember the "
        "lowest loss so far, and how many epochs have passed since it.",
        'Start with best = float("inf") and a counter at 0. If the loss is below best, keep it '
        "and reset the counter; otherwise add 1. Return whether the counter has reached patience.",
    ],
)
def early_stopping(trial: Trial) -> None:
    patience, counts = trial.randint(2, 3), trial.uneven_sizes()
    usual = [*_alike(trial, patience, counts), next(_alike(trial, 1, counts))]
    sparse = []
    if trial.world_size > 1:
        usual += _misleading(trial, 2)
        sparse.append(next(_alike(trial, patience, [*counts[:-1], 0])))
    judge_cases(trial, _decide, _judge, usual, sparse, "it fails when a rank has no samples.")


def _judge(curves: LossCurves, by_rank: list[list[Any]]) -> None:
    shards, losses = list(zip(curves.counts, curves.means, strict=True)), []
    for epoch, decisions in enumerate(zip(*by_rank, strict=True), start=1):
        expect_type(decisions, bool, advice="bool(...) makes one of a tensor.")
        losses.append(sum(count * own[epoch - 1] for count, own in shards) / sum(curves.counts))
        expected = curves.stops and epoch == len(curves.means[0])
        if set(decisions) == {expected}:
            continue
        seen = [
            f"With patience {curves.patience}, the whole set's losses so far were "
            f"{briefly(losses)}. One process would {'stop' if expected else 'go on'}, "
            f"and the ranks returned {listed(decisions)}."
        ]
        if len(set(map(tuple, curves.means))) > 1 or 0 in curves.counts:
            for rank, (count, own) in enumerate(shards):
                its_losses = f", with losses {briefly(own[:epoch])}" if count else ""
                seen.append(f"  rank {rank} has {count} of the samples{its_losses}")
        expect(len(set(decisions)) == 1, "the ranks disagree, and training would hang.", *seen)
        timing = "it doesn't stop in time." if expected else "it stops too early."
        raise Wrong(curves.mistake or timing, *seen)
