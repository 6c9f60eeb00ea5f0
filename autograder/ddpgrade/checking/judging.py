"""Running an exercise's check on an answer, in a notebook or in the grader's judge."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ddpgrade.checking.verdict import CheckFailed
from ddplab.analysis.words import listed

if TYPE_CHECKING:  # the kit imports torch
    from ddpgrade.kit.exercises import Exercise
    from ddpgrade.kit.trial import Launcher

# nbgrader interrupts a cell after 180 s, and then the student would learn nothing from it.
_DEADLINE_SECONDS = 120


def require_callable(exercise_id: str, answer: Any) -> None:
    if not callable(answer):
        raise CheckFailed(
            exercise_id,
            f"the check needs your function or class, and got {type(answer).__name__}.",
            "Pass it without calling it, and don't give its name to anything else.",
            kind="unusable",
        )


def judge(
    exercise: "Exercise",
    answer: Any,
    launcher: "Launcher",
    *,
    seed: int = 0,
    world_sizes: Sequence[int] | None = None,
    timeout: float | None = None,
) -> str:
    """The words for a pass, or `CheckFailed`. The options are those of `check`."""
    import torch

    from ddpgrade.kit import Trial, Wrong

    sizes = exercise.world_sizes if world_sizes is None else tuple(world_sizes)
    if not sizes:
        raise ValueError("world_sizes is empty, so nothing would be checked.")
    deadline = time.monotonic() + _DEADLINE_SECONDS
    for world_size in sizes:
        trial = Trial(answer, world_size, seed, timeout or exercise.timeout, deadline, launcher)
        try:
            # Every new layer draws from the global generator, which is the notebook's.
            with torch.random.fork_rng(devices=[]):
                exercise.judge(trial)
        except Wrong as wrong:
            raise CheckFailed(
                exercise.id,
                wrong.mistake,
                *wrong.evidence,
                *trial.printed(),
                kind=wrong.kind,
                diagnosis=wrong.diagnosis,
                cluster=wrong.cluster,
                run=trial.last_run,
            ) from None
    return f"passed on {listed(sizes)} rank{'s' * (sizes != (1,))}."
