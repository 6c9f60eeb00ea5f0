"""The diagnosis of ranks that have stood still for long, where no deadlock can be proved.

They wait for a rank that is busy elsewhere, or their waits are out of sight, as on NCCL.
"""

from collections.abc import Mapping
from dataclasses import replace

from ddplab.analysis.diagnosis import Diagnosis, Evidence, merged, name_ranks, of_call
from ddplab.analysis.hangs import ddp_advice
from ddplab.analysis.history import RunHistory
from ddplab.analysis.stored.fates import Fate, RankState
from ddplab.trace.events import Call, Rank

_BUSY = (
    "Look there for a loop that never ends, a stuck loader or slow storage. The work may also "
    "just be long: "
)
_OUT_OF_SIGHT = (
    "No wait was seen, as is usual on NCCL, so this is a guess from the calls that each rank made."
)


def stall(
    history: RunHistory, states: Mapping[Rank, RankState], patience: float
) -> Diagnosis | None:
    """`states` has the ranks whose files are whole. Nothing is concluded from the others."""
    still = {
        rank
        for rank, state in states.items()
        if state.fate is Fate.TIMED_OUT
        or (state.still >= patience and state.fate not in (Fate.RETURNED, Fate.FAILED))
    }
    held: dict[Rank, Call] = {}
    for call in history.pairing.calls_awaiting(states.keys()) if still else ():
        waiting = history.ranks[call.rank].waiting
        if call.rank in still and (not waiting or call.index in waiting.indices):
            held.setdefault(call.rank, call)
    if not held:
        return _unfinished(history, states, still)
    awaited = {
        peer for call in held.values() for peer in history.pairing.awaited(call).ranks
    } & states.keys()
    late = sorted(awaited - held.keys())
    evidence = {rank: of_call(call) for rank, call in held.items()}
    evidence |= {rank: _whereabouts(history, rank, states[rank]) for rank in late}
    waited = _waited(states, list(held))
    if late:
        which = "has" if len(late) == 1 else "have"
        if any(states[rank].fate is not Fate.RUNNING for rank in late):
            which = "had"
        cause = f"Hang: {waited} for {name_ranks(late)}, which {which} not made that call."
        advice = _BUSY + (
            "explain the job again later, and see if it has moved."
            if all(states[rank].fate is Fate.RUNNING for rank in evidence)
            else "then give init_process_group a longer timeout."
        )
    else:
        cause = f"Deadlock: {waited} in calls that the others have not made."
        advice = "Ranks must make the calls that they share in the same order, across groups too."
    steps = {rank: history.ranks[rank].synced_steps for rank in evidence}
    if not late:
        advice = ddp_advice(history, held.values(), steps) or advice
    if not all(history.ranks[rank].waiting for rank in held):
        advice += f"\n{_OUT_OF_SIGHT}"
    return Diagnosis(
        "timeout" if late else "deadlock",
        tuple(late or sorted(held)),
        cause,
        merged(evidence),
        advice,
        calls=tuple(held[rank] for rank in sorted(held)),
    )


def _unfinished(
    history: RunHistory, states: Mapping[Rank, RankState], still: set[Rank]
) -> Diagnosis | None:
    """Ranks that were seen to wait, in a call that no whole file lacks."""
    held = {rank: call for rank in sorted(still) if (call := _waited_for(history, rank))}
    if not held:
        return None
    unknown = {peer for call in held.values() for peer in call.group.ranks} - states.keys()
    if unknown:
        cause = "in a call that every rank with a whole file has made"
        advice = f"The cause may lie with {name_ranks(unknown)}, of which too little is known."
    else:
        cause = "in a call that every rank of its group has made"
        advice = (
            "The calls fit together. As a guess, a process is frozen, the network has failed, or "
            "the transfer is just slow."
        )
    evidence = merged({rank: of_call(call) for rank, call in held.items()})
    cause = f"Hang: {_waited(states, list(held))} {cause}."
    return Diagnosis("timeout", tuple(held), cause, evidence, advice, calls=tuple(held.values()))


def _waited_for(history: RunHistory, rank: Rank) -> Call | None:
    known = history.ranks[rank]
    calls = map(known.issued.get, known.waiting.indices) if known.waiting else ()
    return next((call for call in calls if call), None)


def _waited(states: Mapping[Rank, RankState], ranks: list[Rank]) -> str:
    seconds = min(states[rank].still for rank in ranks)
    running = all(states[rank].fate is Fate.RUNNING for rank in ranks)
    tense = ("has " if len(ranks) == 1 else "have ") if running else ""
    return f"{name_ranks(ranks)} {tense}waited {seconds:.0f} s"


def _whereabouts(history: RunHistory, rank: Rank, state: RankState) -> Evidence:
    if call := _waited_for(history, rank):
        return of_call(call)
    doing = "busy outside any collective"
    if state.site:
        return Evidence((rank,), doing, state.site)
    if call := history.ranks[rank].last_call:
        return replace(of_call(call), doing=doing, note="its last call", calls=())
    return Evidence((rank,), doing)
