"""What the checks of this lesson's collectives share."""

from typing import Any

from ddpgrade.checking.evidence import facts, mine
from ddpgrade.checking.trial import Answer
from ddpgrade.checking.verdict import Wrong
from ddplab import LaunchError


def call_on_own(answer: Answer, by_rank: list[Any], *shared: Any) -> Any:
    return answer(mine(by_rank), *shared)


def explain_none(error: LaunchError) -> Wrong | None:
    if "NoneType" not in error.diagnosis.cause or not any(error.run.trace):
        return None
    return Wrong(
        "it uses None as a tensor.",
        *facts(error),
        "A collective works in place and returns None, so `x = dist.all_reduce(x)` loses x. "
        "Make the call on a line of its own.",
    )
