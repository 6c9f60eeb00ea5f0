"""How much of a run's communication was seen and compared."""

from ddplab.analysis.history import TRACE_LIMIT, RunHistory
from ddplab.analysis.words import counted
from ddplab.trace.events import Group


def formed_a_group(history: RunHistory) -> bool:
    """Whether any rank got as far as making a process group."""
    return any(known.last_call or known.unwatched for known in history.ranks)


def matched_collectives(history: RunHistory) -> list[str]:
    """For the list of what was checked: how many collectives all of their ranks made alike."""
    positions: dict[Group, dict[int, int]] = {}
    for rank, known in enumerate(history.ranks):
        for call in known.calls.values():
            if call.position:
                positions.setdefault(call.group, {})[rank] = call.position
    made = {
        group: min(reached.get(rank, 0) for rank in group.ranks)
        for group, reached in positions.items()
    }
    for matched in history.pairing.mismatches:
        for call in matched.values():
            if call.position and call.group in made:
                made[call.group] = min(made[call.group], call.position - 1)
    if not (count := sum(made.values())):
        return []
    # A group that was last used long ago has left the trace.
    cut = any(known.last_call and known.last_call.index >= TRACE_LIMIT for known in history.ranks)
    number = "at least " * cut + counted(count, "collective")
    return [f"{number}, matched in op, shape and dtype on {counted(len(history.ranks), 'rank')}"]
