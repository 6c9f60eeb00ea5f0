"""The basic collectives: all-reduce, broadcast and all-gather."""

import math
from collections.abc import Callable

import torch

from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, Mismatch, facts, hangs, raised
from ddpgrade.kit.expect import NearMiss, close, expect, expect_all, expect_type
from ddpgrade.kit.words import brief, briefly, listed, name_ranks

LOST_TENSOR = Crash(
    [raised("NoneType"), lambda error: any(error.run.trace)],
    "it uses None as a tensor.",
    "A collective works in place and returns None, so `x = dist.all_reduce(x)` loses x. "
    "Make the call on a line of its own.",
)
RAGGED = Crash(
    Mismatch.SHAPES,
    "it sends a tensor whose size depends on the rank's share.",
    "The ranks don't need each other's values. Which totals could each work out first, that "
    "have the same size however many values it holds?",
)
MIXED_DTYPES = Crash(
    raised("different dtypes", "Double", "double"),
    "it mixes two dtypes.",
    "The check passes float32 values, and then float64 ones. torch.zeros and torch.tensor don't "
    "know that; torch.zeros_like and .to(dtype) can.",
)
BAD_TOTALS = [RAGGED, LOST_TENSOR, MIXED_DTYPES]
EXTREME_SEEDS = {0: "smallest", 2**63 - 1: "largest"}


@exercise(
    hints=[
        "A mean is a total divided by a count. Which of the two can simply be added over ranks?",
        "Both can. Each rank knows its own sum and its own number of values.",
        "Put the two in tensors (or in one), `all_reduce`, divide, and finish with `.item()`.",
    ],
)
def global_mean(trial: Trial) -> None:
    usual = PerRank(trial.randn(size) + size for size in trial.uneven_sizes(2))
    negative = PerRank(trial.randn(size).double() - size for size in _one_to_many(trial))
    by_case = trial.call_each([(usual,), (negative,)], returns=float, crashes=BAD_TOTALS)
    _judge_means(usual, by_case[0], "values")
    _judge_means(negative, by_case[1], "float64 values, most of them negative")


def _one_to_many(trial: Trial) -> list[int]:
    """A size for each rank, from one to hundreds."""
    sizes = [trial.randint(250, 300), 1, *trial.uneven_sizes(2)]
    return [sizes[index] for index in trial.randperm(trial.world_size)]


def _judge_means(shards: list[torch.Tensor], means: list[float], kind: str) -> None:
    values, local = torch.cat(shards), PerRank(shard.mean().item() for shard in shards)
    wrong = "the ranks agree, but on the wrong number."
    guesses = {
        sum(local) / len(local): "mean of the local means. What should a rank with more values "
        "count for?",
        sum(local): "sum of the local means. all_reduce adds; it doesn't average.",
        values.sum().item() / len(local): "total over the number of ranks. What does a mean "
        "divide by?",
    }
    misses = [
        NearMiss(local, "each rank returns the mean of its own values.", "The ranks must talk."),
        *(NearMiss(value, wrong, f"That is the {guess}") for value, guess in guesses.items()),
    ]
    given = f"The {len(shards)} ranks held {listed(len(shard) for shard in shards)} {kind}."
    expect_all(means, values.mean(), "mean", given=given, near_misses=misses)


@exercise(
    hints=[
        "The variance is the mean of the squares minus the square of the mean. Which three "
        "totals would give you both means?",
        "The column sums, the column sums of squares and the number of rows all add up over "
        "ranks. `all_reduce` adds position by position, whatever the positions mean.",
        "`torch.cat` the three into one tensor of `2 * columns + 1` numbers, `all_reduce` it, and "
        "slice it apart again.",
    ],
)
def standardize(trial: Trial) -> None:
    columns = trial.randint(3, 6)
    sizes, scale = trial.uneven_sizes(4), torch.linspace(1, 3, columns)
    shards = PerRank((trial.randn(size, columns) + size / 8) * scale for size in sizes)
    narrow = PerRank((trial.randn(size, 1).double() - 2) / 5 for size in _one_to_many(trial))
    by_case = trial.call_each([(shards,), (narrow,)], returns=torch.Tensor, crashes=BAD_TOTALS)
    _judge_rows(shards, by_case[0])
    try:
        _judge_rows(narrow, by_case[1])
    except Wrong as wrong:
        given = (
            "It is right on a first table. The second had one float64 column of small, mostly "
            f"negative values, and the ranks held {listed(len(rows) for rows in narrow)} rows."
        )
        raise wrong.amended(before=[given]) from None
    for rank, calls in enumerate(trial.trace):
        if (count := math.ceil(len(calls) / len(by_case))) > 1:
            pickled = any(call.is_object_collective for call in calls)
            raise Wrong(
                "the numbers are right, but it takes more than one collective.",
                f"Rank {rank} made {count}: {', '.join(call.op for call in calls[:count])}.",
                "An _object call is two collectives: the sizes, then the bytes." if pickled else "",
            )


def _judge_rows(shards: list[torch.Tensor], results: list[torch.Tensor]) -> None:
    for rank, (result, shard) in enumerate(zip(results, shards, strict=True)):
        seen = f"Rank {rank} was given shape {list(shard.shape)} and returned {brief(result)}."
        expect(result.shape == shard.shape, "each rank must return its own rows.", seen)
    _judge_columns(torch.cat(results).double(), results)
    alone = torch.nn.functional.batch_norm(torch.cat(shards), None, None, training=True, eps=1e-12)
    if not close(torch.cat(results), alone, 1e-3):
        raise Wrong(
            "the columns have mean 0 and deviation 1, but the values are not the right ones.",
            "Every rank must shift and scale by the same numbers, and keep its rows in order.",
        )


def _judge_columns(joined: torch.Tensor, results: list[torch.Tensor]) -> None:
    means, deviations = joined.mean(0), joined.std(0, correction=0)
    seen = (
        f"Over all {len(joined)} rows, the results' columns have means {briefly(means.tolist())}, "
        f"and deviations {briefly(deviations.tolist())}."
    )
    advice = "Is there a division by zero, or the square root of a negative number?"
    expect(joined.isfinite().all(), "the result holds NaN or infinity.", seen, advice)
    if len(results) > 1 and all(rows.double().mean(0).abs().max() < 1e-3 for rows in results):
        raise Wrong(
            "each rank uses its own mean.",
            "Every rank's result is centred on 0 by itself, though their rows differ.",
        )
    expect(means.abs().max() < 1e-3, "the columns aren't centred on 0.", seen)
    ones = torch.ones_like(means)
    if close(joined.std(0), ones, 1e-4):
        raise Wrong("the variance is divided by n - 1.", seen, "The exercise asks for n.")
    if not close(deviations, ones, 1e-3):
        raise Wrong("the columns are centred, but their deviation isn't 1.", seen)


def _absent_ranks(error: LaunchError) -> Wrong | None:
    absent = [rank for rank, calls in enumerate(error.run.trace) if not calls]
    if error.kind != "deadlock" or not absent:
        return None
    return Wrong(
        "every rank must call the collective.",
        f"With src=0, {name_ranks(absent)} made no call, so it would hang.",
        *facts(error),
        "The source's call sends and the others' calls receive, so none can be left out.",
    )


@exercise(
    hints=[
        "One rank has the value and all need it. Which collective does that?",
        "A collective moves tensors, so the int goes into one. The other ranks need a tensor of "
        "the same size and dtype to be overwritten, and they make the same call.",
        "Make an `int64` tensor on every rank, broadcast it from `src`, and return its `.item()`.",
    ],
)
def share_seed(trial: Trial) -> None:
    seeds = PerRank(trial.randint(2**60, 2**61) | 1 for _ in trial.ranks)

    def skipped_call(error: LaunchError) -> None:
        if hangs(error):
            # A rank that skips a call pairs its next one with the others', which hides the cause.
            trial.call(seeds, 0, crashes=[_absent_ranks])

    cases = [(seeds, src) for src in trial.ranks]
    for extreme in EXTREME_SEEDS:
        cases.append((PerRank([*seeds[:-1], extreme]), trial.ranks[-1]))
    by_case = trial.call_each(cases, crashes=[skipped_call, LOST_TENSOR])
    for (given, src), shared in zip(cases, by_case, strict=True):
        _judge_seeds(given, src, shared)


def _judge_seeds(seeds: list[int], src: int, shared: list[int]) -> None:
    expect_type(shared, int)
    if set(shared) == {seeds[src]}:
        return
    rank = next(rank for rank, seed in enumerate(shared) if seed != seeds[src])
    seen = f"With src={src}, whose seed is {seeds[src]}, rank {rank} returned {shared[rank]}."
    if extreme := EXTREME_SEEDS.get(seeds[src]):
        raise Wrong(f"it fails on the {extreme} seed.", seen, "It is right on the others so far.")
    if shared == seeds:
        raise Wrong(
            "each rank keeps its own seed.",
            seen,
            "A collective changes the tensor that it is given, not the int it was made from.",
        )
    if shared[rank] in seeds:
        owner = f"That is rank {seeds.index(shared[rank])}'s seed."
        raise Wrong("the seed comes from the wrong rank.", seen, owner)
    if close(shared[rank], seeds[src]):
        raise Wrong("the seed loses its last digits.", seen, "Can a float hold 19 digits?")
    raise Wrong("the result is no rank's seed.", seen, "It must be copied, not combined.")


@exercise(
    hints=[
        "An `all_reduce` with `MAX` finds the best score, but not whose it was. Which collective "
        "keeps the ranks' values apart?",
        "After an `all_gather`, item `r` of the list is what rank `r` sent.",
        "Gather one-element tensors, join them with `torch.cat`, and look for the position of the "
        "largest. `argmax` gives the first, if there are several.",
    ],
)
def best_rank(trial: Trial) -> None:
    ranks, rounds = trial.ranks, []
    # Scores are these many steps up from a floor: accuracies, negated losses, and others.
    for floor, step in ((0.001, 0.01), (-3.001, 0.01), (-0.501, 0.01), (500.5, 9), (0.5, 1e-5)):
        for winner in [*trial.randperm(len(ranks)), trial.randint(0, ranks[-1])]:
            steps = [trial.randint(15, 60) for _ in ranks]
            steps[winner] = trial.randint(75, 95)
            rounds.append([floor + count * step for count in steps])
    rounds.append([0.2 if 0 < rank < ranks[-1] else 0.5 for rank in ranks])
    for tie in (0.3, 0.7):  # float32 rounds one up and the other down
        rounds.append([0.1, *[tie] * ranks[-1]] if len(ranks) > 2 else [tie] * len(ranks))
    try:
        _judge_choices(trial, rounds)
    except Wrong as wrong:
        if wrong.kind in ("timeout", "unwritten"):
            raise
        failed_run = trial.last_run
        # Any other mistake shows again on scores that float32 holds exactly.
        _judge_choices(trial, torch.tensor(rounds, dtype=torch.float32).tolist())
        trial.last_run = failed_run
        raise Wrong(
            "it is misled by rounding.",
            *wrong.evidence[:1],
            "It is right on scores that float32 holds exactly. But torch.tensor(0.7).item() is "
            "0.699999988..., so a score that has been in a tensor no longer equals the Python "
            "float. Compare tensors with tensors, or use float64.",
        ) from None


def _judge_choices(trial: Trial, rounds: list[list[float]]) -> None:
    by_round = trial.call_each([(PerRank(scores),) for scores in rounds], crashes=[LOST_TENSOR])
    for chosen in by_round:
        expect_type(chosen, int, "an int", "It names a rank, not a score.")
    played = list(zip(rounds, by_round, strict=True))
    lost = [(scores, chosen) for scores, chosen in played if set(chosen) != {_first(max, scores)}]
    if not lost:
        return
    scores, chosen = lost[0]
    shown = listed(f"{score:g}" for score in scores)
    seen = f"With scores {shown}, the ranks returned {listed(chosen)}."
    highest = f"Rank {_first(max, scores)} has the highest."
    if len(set(chosen)) > 1:
        raise Wrong("the ranks disagree.", seen, "Each needs to know what the others scored.")
    if all(set(chosen) == {0} for chosen in by_round):
        raise Wrong(
            "it picks rank 0 whatever the scores are.",
            seen,
            "Print what you gathered. One possible cause: `[tensor] * n` is one tensor repeated "
            "in the list, so each rank's score overwrites the one before.",
        )
    if all(set(chosen) == {_first(min, scores)} for scores, chosen in played):
        raise Wrong("it picks the lowest score.", seen, highest)
    if all(min(scores) < 0 for scores, _ in lost):
        advice = "It is right whenever every score is above zero."
        raise Wrong("it goes wrong on negative scores.", seen, highest, advice)
    if chosen[0] in trial.ranks and scores[chosen[0]] == max(scores):
        raise Wrong("a tie goes to the wrong rank.", seen, "The lowest of them wins.")
    raise Wrong("it picks a rank that isn't the best.", seen, highest)


def _first(extreme: Callable[[list[float]], float], scores: list[float]) -> int:
    return scores.index(extreme(scores))
