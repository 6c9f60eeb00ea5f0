"""What a lesson calls: `check`, `hint`, `solution` and `ready`."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ddpgrade.checking.cards import failing_with_card, show_pass, solution_html
from ddpgrade.checking.judging import judge, require_callable
from ddpgrade.checking.masters import worked_solution
from ddpgrade.checking.progress import remembered
from ddpgrade.checking.stale import refuse_old_definitions
from ddpgrade.checking.verdict import CheckFailed
from ddplab.analysis.words import listed
from ddplab.display import brief_interrupts, show, show_note
from ddplab.display.markup import card
from ddplab.launcher import forked, serialization

if TYPE_CHECKING:
    from ddpgrade.kit.exercises import Exercise

_hints_given: Counter[str] = Counter()
# By exercise: what the ranks were sent, if it passed the latest visible check.
_passed: dict[str, bytes | None] = {}


@brief_interrupts()
def check(
    exercise_id: str,
    answer: Any,
    *,
    seed: int = 0,
    world_sizes: Sequence[int] | None = None,
    timeout: float | None = None,
) -> None:
    """Try `answer` on real ranks. Says that it passed, or raises `CheckFailed`.

    A hidden test passes another `seed` and other `world_sizes`. `timeout` replaces the
    exercise's limit, in seconds, on one launch.
    """
    exercise = _find(exercise_id)
    visible = seed == 0 and world_sizes is None
    with (
        failing_with_card(exercise.hints, _hints_given[exercise.id]),
        remembered(exercise.id, "passed", visible),
    ):
        if visible:
            passed = _judge_visibly(exercise, answer, timeout)
        else:
            passed = _judge(exercise, answer, seed=seed, world_sizes=world_sizes, timeout=timeout)
    worked = worked_solution(exercise.id)
    # A solution that answers other exercises too would spoil them.
    show_pass(
        exercise.id, passed, below=solution_html(worked, not worked.is_shared) if worked else ""
    )


def _find(exercise_id: str) -> "Exercise":
    from ddpgrade.checking.registry import find  # it imports torch, and `ddpgrade --help` mustn't

    return find(exercise_id)


def _judge_visibly(exercise: "Exercise", answer: Any, timeout: float | None = None) -> str:
    _passed.pop(exercise.id, None)
    fingerprint = _fingerprint(exercise, answer)
    passed = _judge(exercise, answer, timeout=timeout)
    _passed[exercise.id] = fingerprint
    return passed


def _fingerprint(exercise: "Exercise", answer: Any) -> bytes | None:
    """It covers the notebook's helpers and values that the answer uses, as they are now.

    Raises `CheckFailed` if one of them is older than its cell.
    """
    try:
        packed = serialization.pack_call(answer, ())
    except serialization.SerializationError:
        return None
    refuse_old_definitions(exercise.id, packed.definitions)
    return hashlib.sha256(packed.code).digest()


def _judge(exercise: "Exercise", answer: Any, **options: Any) -> str:
    from ddpgrade.kit.trial import Launcher

    require_callable(exercise.id, answer)
    # An instructor's checks.py is no module of ours, and travels to the ranks by value.
    module = exercise.judge.__module__
    forked.preload(module if module.startswith("ddpgrade.") else Launcher.__module__)
    return judge(exercise, answer, Launcher(), **options)


def hint(exercise_id: str) -> None:
    """Show the exercise's hints so far, and one more."""
    hints = _find(exercise_id).hints
    _hints_given[exercise_id] += 1
    for number, text in enumerate(hints[: _hints_given[exercise_id]], 1):
        show_note(f"Hint {number} of {len(hints)}: {text}", "hint")


def solution(exercise_id: str) -> None:
    """Show an exercise's worked solution, to a student who has the masters."""
    if worked := worked_solution(_find(exercise_id).id):
        show(f"{worked.explanation}\n\n{worked.code}", card("hint", solution_html(worked, True)))
    else:
        show_note("Worked solutions are shown only in the lessons of your own clone of the course.")


@brief_interrupts()
def ready(**answers: Any) -> bool:
    """Whether all these answers, named by exercise id, pass. If not, says which don't.

    An answer that has passed its check, and hasn't changed since, isn't checked again.
    """
    waiting = []
    for exercise_id, answer in answers.items():
        exercise = _find(exercise_id)
        passed = _passed.get(exercise.id)
        try:
            if not passed or passed != _fingerprint(exercise, answer):
                _judge_visibly(exercise, answer)
        except CheckFailed:
            waiting.append(exercise_id)
    if waiting:
        show_note(f"This cell runs your own code. It is waiting for {listed(waiting)} to pass.")
    return not waiting
