"""Early stopping, on runs of validation losses that are made to end in a known epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ddpgrade.exercises.lesson05_evaluation.cases import judge_cases
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import briefly, listed


@dataclass(frozen=True)
class _History:
    """Training must go on until the last epoch, and stop there only if `stops`."""

    patience: int
    counts: list[int]  # by rank
    means: list[list[float]]  # by rank, then by epoch
    stops: bool
    mistake: str | None = None  # what a wrong decision shows, beyond being early or late

    def overall(self) -> list[float]:
        return [
            sum(mean * count for mean, count in zip(epoch, self.counts, strict=True))
            / sum(self.counts)
            for epoch in zip(*self.means, strict=True)
        ]


def _decide_each(answer: Answer, histories: Sequence[_History]) -> list[list[Any]]:
    decisions = []
    for history in histories:
        stopper, count = answer(history.patience), mine(history.counts)
        # No rank leaves early, so that a disagreement is seen as one and not as a hang.
        decisions.append([stopper.should_stop(mean * count, count) for mean in mine(history.means)])
    return decisions


def _alike(trial: Trial, patience: int, counts: list[int]) -> Iterator[_History]:
    """Every rank sees the same losses, so these try the rule alone."""
    best = trial.randint(8, 16) / 8
    worse = [best + (epoch + 1) / 8 for epoch in range(patience)]
    for after, mistake in (
        (worse, None),
        ([*worse[:-1], best - 0.5, *worse], "a new best doesn't start the count afresh."),
        (worse[::-1], "it compares with the epoch before, not with the best."),
        ([best] * patience, "a tie counts as an improvement."),
    ):
        losses = [best + 1, best + 0.5, best, *after]
        yield _History(patience, counts, [losses] * len(counts), True, mistake)


def _misleading(trial: Trial, patience: int) -> Iterator[_History]:
    """One rank's loss goes the other way from the whole set's."""
    ranks = range(trial.world_size)
    for count, slope, mistake in (
        (40, 0.01, "one rank's loss decides, not the whole set's."),
        (1, 0.1 * len(ranks), "it takes the mean of the ranks' means."),
    ):
        for odd in ranks:
            for sign in (1, -1):
                counts = [count if rank == odd else 40 for rank in ranks]
                slopes = [sign * (slope if rank == odd else -0.03) for rank in ranks]
                means = [[5 + own * epoch for epoch in range(patience + 1)] for own in slopes]
                yield _History(patience, counts, means, sign < 0, mistake)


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
    mistake = "it fails when a rank has no samples."
    judge_cases(trial, _decide_each, _judge, usual, sparse, mistake)


def _judge(history: _History, by_rank: Sequence[Sequence[Any]]) -> None:
    losses = history.overall()
    for epoch, decisions in enumerate(zip(*by_rank, strict=True), start=1):
        expect_type(decisions, bool, "a bool", "bool(...) makes one of a tensor.")
        expected = history.stops and epoch == len(losses)
        if all(decision == expected for decision in decisions):
            continue
        seen = [
            f"With patience {history.patience}, the whole set's losses so far were "
            f"{briefly(losses[:epoch])}. One process would {'stop' if expected else 'go on'}, "
            f"and the ranks returned {listed(decisions)}."
        ]
        if len(set(map(tuple, history.means))) > 1 or 0 in history.counts:
            seen += [
                f"  rank {rank} has {count} of the samples"
                + (f", with losses {briefly(means[:epoch])}" if count else "")
                for rank, (count, means) in enumerate(
                    zip(history.counts, history.means, strict=True)
                )
            ]
        if len(set(decisions)) > 1:
            raise Wrong("the ranks disagree, and training would hang.", *seen)
        timing = "it doesn't stop in time." if expected else "it stops too early."
        raise Wrong(history.mistake or timing, *seen)
