"""Verdicts on launches that fail: a check's own, for mistakes that it knows, and the usual ones."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

from ddpgrade.kit.verdict import Wrong
from ddplab import LaunchError
from ddplab.analysis.crashes import signal_name
from ddplab.analysis.diagnosis import Mismatch
from ddplab.analysis.words import counted
from ddplab.trace.events import Died, Raised

__all__ = ["Crash", "LaunchError", "Mismatch", "facts", "hangs", "killed", "raised", "refused"]

# For `os.kill`. Windows has no such signal, but kills at once too, with this as the exit code.
SIGKILL = 9

Condition = Mismatch | Callable[[LaunchError], object]
# A `Crash`, or any function that gives a verdict on the failures that it knows.
Explainer = Callable[[LaunchError], Wrong | None]


class Crash:
    """A known way for a launch to fail, and the verdict on it.

    `when` is a `Mismatch`, a function of the `LaunchError` such as `hangs` or `raised(...)`, or a
    list of these that must all hold. Between the mistake and the advice, the verdict shows the
    diagnosis: its "facts" (cause and evidence), "all" of it (its own advice too), or "nothing".
    `given` comes before that, and says what the ranks were given.
    """

    def __init__(
        self,
        when: Condition | list[Condition],
        mistake: str,
        *advice: str,
        show: Literal["facts", "all", "nothing"] = "facts",
        given: str = "",
    ) -> None:
        self.conditions = when if isinstance(when, list) else [when]
        self.mistake = mistake
        self.advice = advice
        self.show = show
        self.given = given

    def __call__(self, error: LaunchError) -> Wrong | None:
        if not all(
            error.diagnosis.mismatch is when if isinstance(when, Mismatch) else when(error)
            for when in self.conditions
        ):
            return None
        shown = {"facts": facts(error), "all": str(error).splitlines(), "nothing": []}[self.show]
        return Wrong(self.mistake, self.given, *shown, *self.advice)


def raised(*signs: str | type[BaseException]) -> Callable[[LaunchError], bool]:
    """The condition that the diagnosed exception shows one of these signs; any, if none is given.

    A sign is the exception's class, or words of Python's or PyTorch's message. To recognise an
    error that a check raises itself, give it a class of its own.
    """

    def holds(error: LaunchError) -> bool:
        found = error.diagnosis.error
        if found is None or not signs:
            return found is not None
        return any(
            sign in found.message if isinstance(sign, str) else sign.__name__ == found.type
            for sign in signs
        )

    return holds


def refused(*reasons: str) -> Callable[[LaunchError], bool]:
    """The condition that ddplab refused a call, for one of these reasons of a `Refusal`."""

    def holds(error: LaunchError) -> bool:
        found = error.diagnosis.error
        return bool(found and found.refusal and found.refusal.reason in reasons)

    return holds


def killed(*signals: str) -> Callable[[LaunchError], bool]:
    """The condition that a rank was ended by one of these signals, such as "SIGKILL"."""
    return lambda error: any(_signal(died) in signals for died in error.diagnosis.died.values())


def _signal(died: Died) -> str | None:
    return "SIGKILL" if sys.platform == "win32" and died.code == SIGKILL else signal_name(died)


def hangs(error: LaunchError) -> bool:
    """The condition that the ranks' calls don't fit together, which PyTorch mostly waits out."""
    return error.kind in ("deadlock", "mismatch")


def facts(error: LaunchError) -> list[str]:
    """The lines of the diagnosis without its advice, which knows nothing of the exercise."""
    return str(replace(error.diagnosis, advice="")).splitlines()


def verdict_on(error: LaunchError, crashes: Iterable[Explainer]) -> Wrong:
    """An untouched starter's verdict, or else the first of `crashes` that fits, or a usual one."""
    found = error.diagnosis.error
    if found and _is_placeholder(found):
        site = f" ({found.stack[0]})" if found.stack else ""
        line = f"raise {found.type}({repr(found.message) if found.message else ''})"
        advice = f"Replace `{line}`{site} with your code, and run that cell again."
        return Wrong("not written yet.", advice, kind="unwritten", diagnosis=error.diagnosis)
    for crash in crashes:
        if verdict := crash(error):
            verdict.diagnosis = error.diagnosis
            return verdict
    return _usual_verdict(error)


def _is_placeholder(error: Raised) -> bool:
    """PyTorch raises NotImplementedError too, with a message, from a line that isn't the user's."""
    by_user = bool(error.stack) and f"raise {error.type}" in error.stack[0].text
    return error.type == NotImplementedError.__name__ and (by_user or not error.message)


def cluster_of(error: LaunchError) -> str:
    """What the launch ran on, such as "4 ranks over 2 nodes", for a verdict's `cluster`."""
    nodes = f" over {error.run.nodes} nodes" if error.run.nodes > 1 else ""
    return counted(error.run.world_size, "rank") + nodes


def _usual_verdict(error: LaunchError) -> Wrong:
    mistake = {
        "exception": "it raises an error.",
        "died": "it ends the process.",
        "deadlock": "it would hang.",
        "mismatch": "the ranks' calls don't match.",
        "timeout": "it doesn't finish.",
    }[error.kind]
    shown = error.diagnosis
    if error.kind == "timeout":  # a student can't pass a larger timeout, as the diagnosis advises
        advice = "Look for a loop that never ends, or a wait for something that never happens."
        shown = replace(shown, advice=advice)
    lines = str(shown).splitlines()
    cluster = cluster_of(error)
    return Wrong(mistake, *lines, kind=error.kind, diagnosis=error.diagnosis, cluster=cluster)
