"""What this lesson's checks share: dataset sizes, and judging many cases from one launch."""

from collections.abc import Callable, Sequence
from typing import Any

from ddpgrade.kit import Trial, Wrong
from ddpgrade.kit.crashes import Explainer
from ddpgrade.kit.trial import Probe
from ddpgrade.kit.words import counted


def dataset_sizes(trial: Trial) -> list[int]:
    """Sizes with the most padding, the least, and none. Batches of 4 never fill a shard evenly."""
    rounds = 4 * trial.randint(1, 2) + 1
    return [rounds * trial.world_size + extra for extra in (1, trial.world_size - 1, 0)]


def small_sizes(trial: Trial) -> list[int]:
    """Sizes that leave some rank without a sample."""
    return sorted({1, trial.world_size - 1}) if trial.world_size > 1 else []


def describe(size: int, world_size: int) -> str:
    return f"With {counted(size, 'sample')} on {counted(world_size, 'rank')}"


def judge_cases(
    trial: Trial,
    probe: Probe,
    judge: Callable[[Any, list[Any]], None],
    usual: list[Any],
    sparse: list[Any],
    sparse_mistake: str,
    crashes: Sequence[Explainer] = (),
    arguments: Callable[[Any], Sequence[Any]] = lambda case: (case,),
) -> None:
    """Call `judge(case, results)` on what `probe(answer, *arguments(case))` returns on the ranks.

    A case that holds what is expected needs `arguments`, to keep that from the ranks.
    In the `sparse` cases some rank has nothing. A launch that only they break is `sparse_mistake`.
    """

    def judge_all(cases: list[Any]) -> None:
        by_case = trial.run_each(probe, map(arguments, cases), crashes=crashes)
        for case, results in zip(cases, by_case, strict=True):
            judge(case, results)

    try:
        judge_all(usual + sparse)
    except Wrong as wrong:
        if not sparse or not wrong.diagnosis or wrong.diagnosis.kind == "timeout":
            raise
        failed_run = trial.last_run
        judge_all(usual)  # a failed launch doesn't say which case it was in
        trial.last_run = failed_run
        raise Wrong(sparse_mistake, *wrong.evidence, diagnosis=wrong.diagnosis) from None
