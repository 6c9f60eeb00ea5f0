"""Which ranks can never go on, judging by their calls and waits alone."""

from ddplab.analysis.history import RunHistory
from ddplab.trace.events import GROUP_CREATION, POINT_TO_POINT, Call, Rank, Returned


def blocking_calls(history: RunHistory, rank: Rank) -> list[Call]:
    """The calls that `rank` is waiting for and that have not paired up."""
    waiting = history.ranks[rank].waiting
    calls = (history.pairing.open_call(rank, index) for index in waiting.indices) if waiting else ()
    return [call for call in calls if call]


def stuck_calls(history: RunHistory) -> dict[Rank, Call]:
    """For each rank that will never go on, the call that holds it."""
    blocked = {rank: blocking_calls(history, rank) for rank in range(len(history.ranks))}
    stuck = {rank: calls for rank, calls in blocked.items() if calls}
    free = {rank for rank in blocked if rank not in stuck and not history.ranks[rank].ending}

    def may_complete(call: Call) -> bool:
        if history.pairing.is_mismatched(call):
            return False
        ranks, any_one = history.pairing.awaited(call)
        return bool(ranks & free) if any_one else ranks <= free

    # A rank that waits only for ranks that can still act may be released by them, and act too.
    while released := [rank for rank, calls in stuck.items() if all(map(may_complete, calls))]:
        for rank in released:
            del stuck[rank]
            free.add(rank)
    return {
        rank: next(call for call in calls if not may_complete(call))
        for rank, calls in stuck.items()
    }


def abandoned_calls(history: RunHistory) -> dict[Rank, Call]:
    """For each rank, its first collective that a member of the group returned without making.

    These are errors even where no wait is seen: NCCL's calls and futures wait out of sight.
    """
    returned = {r for r, known in enumerate(history.ranks) if isinstance(known.ending, Returned)}
    found: dict[Rank, Call] = {}
    for call in history.pairing.calls_awaiting(returned) if returned else ():
        if call.op not in POINT_TO_POINT + GROUP_CREATION:
            found.setdefault(call.rank, call)
    return found


def at_rest(history: RunHistory) -> bool:
    """True when every rank has ended or is stuck, so that nothing more will be learned."""
    stuck = stuck_calls(history)
    return all(known.ending or rank in stuck for rank, known in enumerate(history.ranks))
