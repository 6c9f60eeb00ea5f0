"""Scaling efficiency, from made-up runs."""

from collections.abc import Callable
from typing import Any

from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.words import brief

Runs = dict[int, tuple[int, float]]  # by world size: a rank's batch size, and a step's seconds
Efficiencies = dict[int, float]

_NO_SINGLE_RANK = Crash(
    [raised(KeyError), lambda error: (found := error.diagnosis.error) and found.message == "1"],
    "it counts on a run with one rank.",
    "It raised KeyError: 1. A large job may never have been run on so few.",
    show="nothing",
)


@exercise(
    hints=[
        "Start with one run. How many samples does one of its ranks get through in a second?",
        "Efficiency compares that number with the same number for the baseline, which is the run "
        "with the fewest ranks, wherever it stands in the dict.",
        "Make a dict of `batch / seconds` by world size, and divide each value by the one at "
        "`min(runs)`.",
    ],
    world_sizes=(3,),
)
def scaling_efficiency(trial: Trial) -> None:
    def made_up(sizes: list[int], strong: bool, gain: int = 0) -> tuple[Runs, Efficiencies]:
        """Runs, and the efficiencies that they were made from."""
        sample_seconds = trial.randint(2, 6) / 1000
        wanted = {
            n: 1.0 if n == min(sizes) else (trial.randint(55, 95) + gain) / 100 for n in sizes
        }
        batches = {n: 24 * max(sizes) // n if strong else 32 for n in sizes}
        return {n: (batches[n], batches[n] * sample_seconds / wanted[n]) for n in sizes}, wanted

    n = trial.world_size + 1
    cases = [
        made_up([1, 2, 2 * n], strong=False),
        made_up([1, 2, 2 * n], strong=True),
        made_up([n, 2 * n, 4 * n], strong=False),
        made_up([4 * n, n, 2 * n], strong=True),
        made_up([3 * n, 2 * n + 1, n], strong=False, gain=50),  # better than the baseline
    ]
    by_case = trial.call_each([(runs,) for runs, _ in cases], crashes=[_NO_SINGLE_RANK])
    for results in by_case:
        expect_type(results, dict)
    for own in zip(*by_case, strict=True):
        _judge_efficiencies([(*case, got) for case, got in zip(cases, own, strict=True)])


def _near_misses(runs: Runs, wanted: Efficiencies) -> dict[str, Efficiencies]:
    base, first = min(runs), next(iter(runs))
    faster = {n: runs[base][1] / seconds for n, (_, seconds) in runs.items()}
    misses: dict[str, Callable[[int], float]] = {
        "it compares step times, and overlooks the batch.": lambda n: faster[n],
        "it returns the speed-up, which grows with the ranks.": lambda n: wanted[n] * n / base,
        "it returns percentages, not fractions.": lambda n: 100 * wanted[n],
        "it is upside down: a slower run scores higher.": lambda n: 1 / wanted[n],
        "it takes each rank's batch for the whole job's.": lambda n: wanted[n] * base / n,
        "it takes all scaling for strong scaling.": lambda n: faster[n] * base / n,
        "the baseline is the first run, not the smallest.": lambda n: wanted[n] / wanted[first],
        "it treats the baseline as one rank.": lambda n: wanted[n] / base,
    }
    return {mistake: {n: miss(n) for n in runs} for mistake, miss in misses.items()}


def _judge_efficiencies(cases: list[tuple[Runs, Efficiencies, dict[Any, Any]]]) -> None:
    """Each case has the runs, their efficiencies, and what one rank returned."""

    def same(result: dict[Any, Any], values: Efficiencies) -> bool:
        return all(close(result[size], value) for size, value in values.items())

    fitting = []
    for runs, wanted, result in cases:
        if result.keys() != runs.keys():
            seen = f"It was given runs on {list(runs)} ranks, and returned {brief(result)}."
            raise Wrong("it must have an entry for each world size, the baseline's too.", seen)
        if others := [value for value in result.values() if not isinstance(value, int | float)]:
            raise Wrong("the efficiencies must be floats.", f"One is {brief(others[0])}.")
        fitting.append({m for m, miss in _near_misses(runs, wanted).items() if same(result, miss)})
    causes = set.intersection(*fitting)  # a cause must explain every case
    for runs, wanted, result in cases:
        if not same(result, wanted):
            raise Wrong(
                causes.pop() if len(causes) == 1 else "those are not the efficiencies.",
                *(
                    f"World size {size}, {batch} samples a rank in {brief(seconds)} s: it returned "
                    f"{brief(result[size])}, and the efficiency is {brief(wanted[size])}."
                    for size, (batch, seconds) in runs.items()
                ),
            )
