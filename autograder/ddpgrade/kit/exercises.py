"""An exercise: an id, hints, world sizes, and a function that judges an answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

from ddpgrade.kit.trial import Trial

Judge = Callable[[Trial], None]

_DEFINED = "__exercises__"


@dataclass(frozen=True)
class Exercise:
    """`judge` runs once for each world size, and raises `Wrong` at the first mistake."""

    id: str
    hints: tuple[str, ...]
    judge: Judge
    world_sizes: tuple[int, ...]
    timeout: float


def exercise(
    *,
    hints: Sequence[str] = (),
    id: str | None = None,
    world_sizes: tuple[int, ...] = (2, 3),
    timeout: float = 15,
) -> Callable[[Judge], Exercise]:
    """Make a function the check of an exercise, whose id is that function's name unless given.

    Hints go from a nudge to a near-recipe. `timeout` is in seconds, for one launch.
    """

    def define(judge: Judge) -> Exercise:
        defined = Exercise(id or judge.__name__, tuple(hints), judge, world_sizes, timeout)
        # Listed in its module, so that a second function of the same name can't hide the first.
        judge.__globals__.setdefault(_DEFINED, []).append(defined)
        return defined

    return define


def defined_in(module: ModuleType) -> list[Exercise]:
    return vars(module).get(_DEFINED, [])
