"""Early stopping, on runs of validation losses that are made to end in a known epoch."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ddpgrade.exercises.lesson05_evaluation.cases import judge_cases
from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import listed

SLIGHTLY = 2**-18  # a share of a loss that still shows in float32, after a sum and a division
RANDOM_CURVES = 24


class Mistake(NamedTuple):
    """A mistake that some curves are made to show, and the wrong decision that it leads to."""

    words: str
    stops: bool


class LossCurves(NamedTuple):
    """The ranks' losses. Training must reach the last epoch, and stop there only if `stops`."""

    patience: int
    counts: list[int]  # of samples, by rank
    means: list[list[float]]  # by rank, then by epoch
    stops: bool
    mistake: Mistake | None = None
    growth: int = 1  # each epoch has this many times the samples of the one before

    def arguments(self) -> tuple[int, PerRank[list[tuple[float, int]]]]:
        """The patience, and each rank's `(loss_sum, count)` by epoch."""
        return self.patience, PerRank(
            [(mean * count * self.growth**i, count * self.growth**i) for i, mean in enumerate(own)]
            for count, own in zip(self.counts, self.means, strict=True)
        )


def _decide(answer: Answer, patience: int, epochs: list[tuple[float, int]]) -> list[Any]:
    stopper = answer(patience)
    # No rank leaves early, so that a disagreement is seen as one and not as a hang.
    return [stopper.should_stop(*epoch) for epoch in epochs]


def _alike(trial: Trial, patience: int, counts: list[int]) -> Iterator[LossCurves]:
    """Curves that are the same on every rank, and so test only the rule for stopping."""

    def curves(losses: list[float], stops: bool, mistake: Mistake | None = None) -> LossCurves:
        return LossCurves(patience, counts, [losses] * len(counts), stops, mistake)

    best = trial.randint(8, 16) / 8
    start, worse = [best + 1, best + 0.5, best], [best + (i + 1) / 8 for i in range(patience)]
    yield curves(start + worse, True)
    for after, mistake in (
        (
            [*worse[:-1], best - 0.5, *worse],
            Mistake("a new best doesn't start the count afresh.", stops=True),
        ),
        (worse[::-1], Mistake("it compares with the epoch before, not with the best.", False)),
        ([best] * patience, Mistake("a tie counts as an improvement.", stops=False)),
    ):
        yield curves(start + after, True, mistake)
    ignored = Mistake("a small improvement doesn't count.", stops=True)
    yield curves(start + [best * (1 - SLIGHTLY * (i + 1)) for i in range(patience)], False, ignored)
    yield curves(start + [best * 2 ** (-80 - i) for i in range(patience + 1)], False, ignored)
    # Nothing says that a loss is small, or above 0.
    yield curves([loss * 2**80 for loss in start + worse], True)
    yield curves([loss - best for loss in start + worse], True)
    yield curves([loss - 8 for loss in start + worse], True)
    by_sums = Mistake("more samples make an epoch look worse.", stops=True)
    yield curves(start + worse, True, by_sums)._replace(growth=2)


def _misleading(trial: Trial, patience: int) -> Iterator[LossCurves]:
    """Curves in which one rank's loss goes the other way from the whole set's."""
    for count, slope, words in (
        (40, 0.01, "one rank's loss decides, not the whole set's."),
        (1, 0.1 * trial.world_size, "it takes the mean of the ranks' means."),
    ):
        for odd in trial.ranks:
            for sign in (1, -1):
                counts = [count if rank == odd else 40 for rank in trial.ranks]
                slopes = [sign * (slope if rank == odd else -0.03) for rank in trial.ranks]
                means = [[5 + own * epoch for epoch in range(patience + 1)] for own in slopes]
                yield LossCurves(patience, counts, means, sign < 0, Mistake(words, sign > 0))


def _random(trial: Trial, counts: list[int]) -> LossCurves:
    """A curve whose length doesn't give away whether training stops at its end."""
    patience, stops = trial.randint(1, 5), bool(trial.randint(0, 1))
    losses = []
    for best, wait in ((2, trial.randint(0, patience - 1)), (1, patience - 1 + stops)):
        losses += [best, *(best + trial.randint(0, 7) / 8 for _ in range(wait))]
    return LossCurves(patience, counts, [losses] * len(counts), stops)


@exercise(
    id="EarlyStopping",
    hints=[
        "The ranks reach the same decision if they apply the same rule to the same number. Which "
        "number would a single process use, and how can every rank get it?",
        "All-reduce the sum and the count, and divide afterwards. Between calls, remember the "
        "lowest loss so far, and how many epochs have passed since it.",
        'Start with `best = float("inf")` and a counter at 0. If the loss is below `best`, keep '
        "it and reset the counter; otherwise add 1. Return whether the counter has reached "
        "`patience`.",
    ],
)
def early_stopping(trial: Trial) -> None:
    patience, counts = trial.randint(2, 3), trial.uneven_sizes()
    usual = [*_alike(trial, patience, counts), next(_alike(trial, 1, counts))]
    sparse = []
    if trial.world_size > 1:
        usual += _misleading(trial, 2)
        sparse = [next(_alike(trial, patience, c)) for c in ([*counts[1:], 0], [0, *counts[1:]])]
    usual += [_random(trial, counts) for _ in range(RANDOM_CURVES)]
    mistake = "it fails when a rank has no samples."
    judge_cases(trial, _decide, _judge, usual, sparse, mistake, arguments=LossCurves.arguments)


def _in_full(losses: Iterable[float]) -> str:
    return listed(f"{loss:.7g}" for loss in losses)


def _judge(curves: LossCurves, by_rank: list[list[Any]]) -> None:
    shards, losses = list(zip(curves.counts, curves.means, strict=True)), []
    for epoch, *decisions in zip(range(1, len(curves.means[0]) + 1), *by_rank, strict=True):
        expect_type(decisions, bool, advice="bool(...) makes one of a tensor.")
        losses.append(sum(count * own[epoch - 1] for count, own in shards) / sum(curves.counts))
        expected = curves.stops and epoch == len(curves.means[0])
        if set(decisions) == {expected}:
            continue
        seen = [
            f"With patience {curves.patience}, the whole set's losses so far were "
            f"{_in_full(losses)}. One process would {'stop' if expected else 'go on'}, "
            f"and the ranks returned {listed(decisions)}."
        ]
        if len(set(map(tuple, curves.means))) > 1 or 0 in curves.counts:
            for rank, (count, own) in enumerate(shards):
                its_losses = f", with losses {_in_full(own[:epoch])}" if count else ""
                seen.append(f"  rank {rank} has {count} of the samples{its_losses}")
        if curves.growth > 1:
            seen.append(f"Each epoch had {curves.growth} times the samples of the one before.")
            seen.append("Is it the mean loss that you compare?")
        expect(len(set(decisions)) == 1, "the ranks disagree, and training would hang.", *seen)
        if curves.mistake and curves.mistake.stops != expected:
            raise Wrong(curves.mistake.words, *seen)
        raise Wrong("it doesn't stop in time." if expected else "it stops too early.", *seen)
