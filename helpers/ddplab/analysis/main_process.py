"""The diagnosis of a script's main process, where that starts the ranks and is not one itself."""

from ddplab.analysis import crashes
from ddplab.analysis.diagnosis import Diagnosis, Evidence
from ddplab.analysis.history import RankHistory
from ddplab.trace.events import Died, Raised

_WHO = "The script's main process"


def failure(known: RankHistory) -> Diagnosis | None:
    """How it failed, if it did. The diagnosis names no rank."""
    if isinstance(error := known.ending, Raised):
        cause = f"{_WHO} raised {crashes.quoted(error)}"
        return Diagnosis("exception", (), cause, crashes.lines_of(error, ()), crashes.advise(error))
    if isinstance(died := known.ending, Died):
        row = Evidence((), crashes.how(died), died.site)
        return Diagnosis("died", (), f"{_WHO} failed.", (row,), "Its last output may say why.")
    if stopped := known.stopped:
        when = "at the interrupt" if stopped.seconds is None else f"after {stopped.seconds:g} s"
        cause = f"{_WHO} was still running {when}, and no process group was at work."
        return Diagnosis("timeout", (), cause, (Evidence((), "at", stopped.site, stopped.library),))
    return None
