"""Scaling efficiency, on runs that are made from the efficiencies that they should show."""

from collections.abc import Callable
from typing import Any

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.words import brief

Runs = dict[int, tuple[int, float]]


def _rate_each(answer: Answer, cases: list[Runs]) -> list[Any]:
    return [answer(dict(runs)) for runs in cases]


def _case(trial: Trial, sizes: list[int], strong: bool) -> tuple[Runs, dict[int, float]]:
    sample_seconds = trial.randint(2, 6) / 1000
    wanted = {size: 1.0 if size == min(sizes) else trial.randint(55, 95) / 100 for size in sizes}
    batches = {size: 24 * max(sizes) // size if strong else 32 for size in sizes}
    return {n: (batches[n], batches[n] * sample_seconds / wanted[n]) for n in sizes}, wanted


@exercise(
    hints=[
        "Start with one run. How many samples does one of its ranks get through in a second?",
        "Efficiency compares that number with the same number for the baseline, which is the "
        "run with the fewest ranks, wherever it stands in the dict.",
        "Make a dict of batch / seconds by world size, and divide each value by the one at "
        "min(runs).",
    ],
    world_sizes=(3,),
)
def scaling_efficiency(trial: Trial) -> None:
    n = trial.world_size + 1
    cases = [
        _case(trial, [1, 2, 2 * n], strong=False),
        _case(trial, [1, 2, 2 * n], strong=True),
        _case(trial, [n, 2 * n, 4 * n], strong=False),
        _case(trial, [4 * n, n, 2 * n], strong=True),
    ]
    by_rank = trial.run(_rate_each, [runs for runs, _ in cases], explain=_no_single_rank).results
    for (runs, wanted), results in zip(cases, zip(*by_rank, strict=True), strict=True):
        expect_type(results, dict, "a dict")
        for result in results:
            _judge(runs, wanted, result)


def _no_single_rank(error: Exception) -> Wrong | None:
    if "KeyError: 1\n" not in f"{error}\n":
        return None
    return Wrong(
        "it counts on a run with one rank.",
        "It raised KeyError: 1. A large job may never have been run on so few.",
    )


def _judge(runs: Runs, wanted: dict[int, float], result: dict[Any, Any]) -> None:
    if result.keys() != runs.keys():
        raise Wrong(
            "it must have an entry for each world size, the baseline's too.",
            f"It was given runs on {list(runs)} ranks, and returned {brief(result)}.",
        )
    if others := [value for value in result.values() if not isinstance(value, int | float)]:
        raise Wrong("the efficiencies must be floats.", f"One is {brief(others[0])}.")

    def returns(value: Callable[[int], float]) -> bool:
        return all(close(result[size], value(size)) for size in runs)

    if returns(lambda size: wanted[size]):
        return
    base, first = min(runs), next(iter(runs))
    slips: dict[str, Callable[[int], float]] = {
        "it compares step times, and overlooks the batch.": lambda n: runs[base][1] / runs[n][1],
        "it returns the speed-up, which grows with the ranks.": lambda n: wanted[n] * n / base,
        "it returns percentages, not fractions.": lambda n: 100 * wanted[n],
        "it is upside down: a slower run scores higher.": lambda n: 1 / wanted[n],
        "it takes each rank's batch for the whole job's.": lambda n: wanted[n] * base / n,
        "the baseline is the first run, not the smallest.": lambda n: wanted[n] / wanted[first],
        "it treats the baseline as one rank.": lambda n: wanted[n] / base,
    }
    mistake = next((name for name, value in slips.items() if returns(value)), None)
    raise Wrong(
        mistake or "those are not the efficiencies.",
        *(
            f"World size {size}, {batch} samples a rank in {brief(seconds)} s: it returned "
            f"{brief(result[size])}, and the efficiency is {brief(wanted[size])}."
            for size, (batch, seconds) in runs.items()
        ),
    )
