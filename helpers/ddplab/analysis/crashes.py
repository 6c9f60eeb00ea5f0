"""Diagnoses of ranks that raised or died."""

import signal

from ddplab.analysis.diagnosis import Diagnosis, Evidence, merged, name_ranks
from ddplab.analysis.explanations import explain
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Died, Raised, Rank

# What a backend says in a rank whose peer has gone: a consequence, not a cause.
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe", "Connection was likely closed")
_LONGEST_MESSAGE = 2000
_CALLERS_SHOWN = 3
# Windows ends a process that crashes with such a code: its meaning, and the signal elsewhere.
_WINDOWS_CRASHES = {
    0xC0000005: ("an access violation", "SIGSEGV"),
    0xC00000FD: ("a stack overflow", "SIGSEGV"),
    0xC000001D: ("an illegal instruction", "SIGILL"),
    0xC0000094: ("a division by zero", "SIGFPE"),
    0xC0000409: ("an abort", "SIGABRT"),
}


def exception(history: RunHistory, *, victims: bool = False) -> Diagnosis | None:
    """The diagnosis of the ranks that raised, which quotes the lowest rank's error.

    An error that only says that a peer has gone counts only with `victims`.
    """
    raised = {
        rank: known.ending
        for rank, known in enumerate(history.ranks)
        if isinstance(known.ending, Raised) and (victims or not _lost_peer(known.ending))
    }
    if not raised:
        return None
    first, error = next(iter(raised.items()))
    alike = [
        r for r, other in raised.items() if (other.type, other.stack) == (error.type, error.stack)
    ]
    cause = f"{name_ranks(alike).capitalize()} raised {quoted(error)}"
    if any(raised[rank].message != error.message for rank in alike):
        cause += f" (in rank {first}'s words)"
    others = {
        rank: Evidence(
            (rank,), f"raised {other.type}", next(iter(other.stack), None), other.library
        )
        for rank, other in raised.items()
        if rank not in alike
    }
    rows = (*lines_of(error, tuple(alike)), *merged(others))
    return Diagnosis("exception", tuple(raised), cause, rows, advise(error), raised=raised)


def quoted(error: Raised) -> str:
    """For example "KeyError: 'lr'"."""
    message = error.message[:_LONGEST_MESSAGE] + " ..." * (len(error.message) > _LONGEST_MESSAGE)
    return error.type + (message and f": {message}")


def lines_of(error: Raised, ranks: tuple[Rank, ...]) -> tuple[Evidence, ...]:
    """The user's line that raised, and its nearest callers."""
    stack = list(dict.fromkeys(error.stack))  # recursion repeats its lines
    return (
        *(Evidence(ranks, "at", site, error.library) for site in stack[:1]),
        *(Evidence((), "called from", site) for site in stack[1 : 1 + _CALLERS_SHOWN]),
    )


def advise(error: Raised) -> str:
    if error.type == "BdbQuit":
        return (
            "pdb was quit, or had no input. `ddplab run` gives it a prompt, and in a notebook "
            "launch(..., debug_rank=0) lets a debugger attach."
        )
    if error.refusal and error.refusal.reason == "no-group":
        return ""  # its message says what to do
    if "in Lightning, but the product" in error.message:
        return (
            "Under `ddplab run`, as under torchrun, Lightning starts no ranks of its own. Ask for "
            "as many as it expects, with -n."
        )
    return explain(error)


def _lost_peer(error: Raised) -> bool:
    from_backend = error.type == "RuntimeError" or error.type.startswith("Dist")
    return from_backend and any(phrase in error.message for phrase in _LOST_PEER)


def death(history: RunHistory) -> Diagnosis | None:
    """The diagnosis of the ranks whose processes ended without a result, if there are any."""
    dead = {
        r: known.ending for r, known in enumerate(history.ranks) if isinstance(known.ending, Died)
    }
    if not dead:
        return None
    evidence = {rank: Evidence((rank,), how(died), died.site) for rank, died in dead.items()}
    code = next(iter(dead.values())).code
    if code == -9:
        advice = "If nothing of yours sent that signal, the machine may have run out of memory."
    elif code == 0:
        advice = "To finish, a rank returns. It must not end its process while others may need it."
    elif code is not None and code > 0 and code not in _WINDOWS_CRASHES:
        advice = "The rank's last output may say why."
    else:
        advice = "That is a crash in compiled code. The rank's last output may say more."
    cause = f"{name_ranks(dead).capitalize()} died without returning."
    return Diagnosis("died", tuple(dead), cause, merged(evidence), advice, died=dead)


def how(died: Died) -> str:
    """For example "killed by SIGSEGV"."""
    if died.code is None:
        return "ended"
    if died.code in _WINDOWS_CRASHES:
        return f"ended by {_WINDOWS_CRASHES[died.code][0]} (0x{died.code:X})"
    if died.code >= 0:
        return f"exited with code {died.code}"
    return f"killed by {signal_name(died)}"


def signal_name(died: Died) -> str | None:
    """The signal that ended the process, or the one that its crash on Windows stands for."""
    if died.code in _WINDOWS_CRASHES:
        return _WINDOWS_CRASHES[died.code][1]
    if died.code is None or died.code >= 0:
        return None
    names = {number.value: number.name for number in signal.Signals}
    return names.get(-died.code, f"signal {-died.code}")
