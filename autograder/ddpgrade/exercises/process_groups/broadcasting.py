"""Giving one rank's value to all."""

from typing import Any

from ddpgrade.checking.evidence import close, facts, mine, require_type
from ddpgrade.checking.exercise import exercise
from ddpgrade.checking.trial import Answer, Trial
from ddpgrade.checking.verdict import Wrong
from ddpgrade.exercises.process_groups import LESSON
from ddpgrade.exercises.process_groups.probes import call_on_own, explain_none
from ddplab import LaunchError
from ddplab.analysis.diagnosis import name_ranks


def _share_from_each(answer: Answer, seeds: list[int]) -> list[Any]:
    return [answer(mine(seeds), src) for src in range(len(seeds))]


def _explain_absence(error: LaunchError) -> Wrong | None:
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
    "share_seed",
    LESSON,
    hints=[
        "One rank has the value and all need it. Which collective has that shape?",
        "A collective moves tensors, so the int goes into one. The other ranks need a tensor of "
        "the same size and dtype to be overwritten, and they make the same call.",
        "Make an int64 tensor on every rank, broadcast it from src, and return its .item().",
    ],
)
def share_seed(trial: Trial) -> None:
    seeds = [trial.randint(2**60, 2**61) | 1 for _ in range(trial.world_size)]

    def explain(error: LaunchError) -> Wrong | None:
        if error.kind in ("mismatch", "deadlock"):
            # A rank that skips a call pairs its next one with the others', which hides the cause.
            trial.run(call_on_own, seeds, 0, explain=_explain_absence)
        return explain_none(error)

    by_rank = trial.run(_share_from_each, seeds, explain=explain).results
    for src, shared in enumerate(zip(*by_rank, strict=True)):
        require_type(shared, int, "an int")
        if set(shared) == {seeds[src]}:
            continue
        rank = next(rank for rank, seed in enumerate(shared) if seed != seeds[src])
        seen = f"With src={src}, whose seed is {seeds[src]}, rank {rank} returned {shared[rank]}."
        if list(shared) == seeds:
            raise Wrong(
                "each rank keeps its own seed.",
                seen,
                "A collective changes the tensor that it is given, not the int it was made from.",
            )
        if close(shared[rank], seeds[src]):
            raise Wrong("the seed loses its last digits.", seen, "Can a float hold 19 digits?")
        if shared[rank] in seeds:
            raise Wrong(
                "the seed comes from the wrong rank.",
                seen,
                f"That is rank {seeds.index(shared[rank])}'s seed.",
            )
        raise Wrong("the result is no rank's seed.", seen, "It must be copied, not combined.")
