"""Diagnoses of ranks whose calls don't fit together: mismatches, deadlocks and timeouts."""

from collections.abc import Collection, Mapping

from ddplab.analysis.diagnosis import Diagnosis, Evidence, Mismatch, merged, name_ranks, of_call
from ddplab.analysis.history import RunHistory
from ddplab.analysis.pairing import MatchedCalls, difference
from ddplab.analysis.stuck import abandoned_calls, blocking_calls, stuck_calls
from ddplab.analysis.words import listed
from ddplab.trace import events
from ddplab.trace.events import POINT_TO_POINT, Call, Rank, Returned

_SAME_ORDER = (
    "Collectives are paired by their order alone, so every rank of a group must make the same "
    "ones in the same order. Look for an `if` or a loop that differs between ranks."
)
_EVERY_NEW_GROUP = "Every rank must make every new_group call, in the same order, member or not."
_DDP_ORIGINS = (events.DDP_GRADIENT_SYNC, events.DDP_BUFFER_BROADCAST, events.DDP_BUCKET_REBUILD)

# For each kind of difference: how to name it, and what to try.
_DIFFERENCES = {
    Mismatch.OPS: ("the ranks are in different collectives", _SAME_ORDER),
    Mismatch.SHAPES: (
        "the ranks passed tensors of different shapes",
        "Every rank's tensor must have the same shape. Choose one that doesn't depend on the "
        "rank's own data, or agree on it first.",
    ),
    Mismatch.DTYPES: (
        "the ranks passed tensors of different dtypes",
        "The bytes would be read as the wrong type. Give the tensor an explicit dtype: "
        "torch.tensor(0) is int64 and torch.tensor(0.0) is float32.",
    ),
    Mismatch.ROOTS: (
        "the ranks name different roots",
        "Every rank passes the same src or dst: the root's rank, not its own.",
    ),
    Mismatch.REDUCTIONS: (
        "the ranks ask for different reductions",
        "Every rank passes the same op.",
    ),
    Mismatch.MEMBERS: ("the ranks' new_group calls name different members", _EVERY_NEW_GROUP),
}


def mismatch(history: RunHistory) -> Diagnosis | None:
    """The diagnosis of the earliest calls that should have matched and don't, if there are any."""
    if not history.pairing.mismatches:
        return None
    matched = min(history.pairing.mismatches, key=lambda calls: min(_starts(calls)))
    calls = [matched[rank] for rank in sorted(matched)]
    first = calls[0]
    if first.op == "init_process_group":
        return _wrong_place(matched, len(history.ranks))
    found = {difference(a, b) for a in calls for b in calls}
    what = next(kind for kind in _DIFFERENCES if kind in found)
    cause, advice = _DIFFERENCES[what]
    if first.op in POINT_TO_POINT:
        cause = f"a send and its recv have different {what.name.lower()}"
        advice = "The receiver's tensor must have the size and dtype of the one that is sent."
    elif first.position:
        cause += f" (call {first.position} on {first.group})"
        if len({(call.site, call.origin) for call in calls}) > 1 and Mismatch.SHAPES in found:
            advice = _SAME_ORDER
        elif Mismatch.SHAPES in found and "gather" in first.op:
            advice = "Exchange the sizes first and pad to the largest, or use all_gather_object."
    evidence = merged({call.rank: of_call(call) for call in calls})
    steps = {call.rank: call.synced_steps for call in calls}
    advice = ddp_advice(history, calls, steps) or advice
    ranks = tuple(sorted(matched))
    return Diagnosis("mismatch", ranks, f"Mismatch: {cause}.", evidence, advice, what, tuple(calls))


def _starts(matched: MatchedCalls) -> list[float]:
    return [call.start for call in matched.values()]


def _wrong_place(matched: MatchedCalls, world_size: int) -> Diagnosis:
    claims = {rank: (call.peer, len(call.group.ranks)) for rank, call in matched.items()}
    evidence = {
        rank: Evidence((rank,), f"joins as rank {place} of {size}", matched[rank].site)
        for rank, (place, size) in claims.items()
    }
    wrong = tuple(sorted(rank for rank, claim in claims.items() if claim != (rank, world_size)))
    right_size = all(size == world_size for _, size in claims.values())
    return Diagnosis(
        "mismatch",
        wrong,
        f"Mismatch: {name_ranks(wrong)} gave init_process_group the wrong rank or world size.",
        merged(evidence),
        f"There are {world_size} processes, and each must join under its own RANK, counted over "
        "all nodes.",
        Mismatch.RANK if right_size else Mismatch.WORLD_SIZE,
        tuple(matched[rank] for rank in sorted(matched)),
    )


def deadlock(history: RunHistory) -> Diagnosis | None:
    """The diagnosis of ranks that wait for each other or for one that has returned, if any do."""
    held = stuck_calls(history) | abandoned_calls(history)
    if not held:
        return None
    awaited = {rank: history.pairing.awaited(call).ranks for rank, call in held.items()}
    gone = {peer for peers in awaited.values() for peer in peers if history.ranks[peer].ending}
    if gone:
        left = [rank for rank, peers in awaited.items() if peers & gone]
        cause = (
            f"{name_ranks(left)} wait{'s' * (len(left) == 1)} for {name_ranks(gone)}, which "
            f"{'has' if len(gone) == 1 else 'have'} already returned"
        )
        advice = _advice_for_absent(held[min(left)])
    else:
        cycle = _cycle({rank: peers & held.keys() for rank, peers in awaited.items()})
        cause = f"rank {cycle[0]} waits for " + ", which waits for ".join(
            f"rank {rank}" for rank in cycle[1:]
        )
        advice = _advice_for_cycle([held[rank] for rank in cycle])
    evidence = {rank: of_call(call) for rank, call in held.items()}
    evidence |= {rank: _evidence_of_rank(history, rank) for rank in gone}
    steps = {rank: history.ranks[rank].synced_steps for rank in evidence}
    advice = ddp_advice(history, held.values(), steps) or advice
    ranks = tuple(sorted(evidence))
    stuck = tuple(held[rank] for rank in sorted(held))
    return Diagnosis(
        "deadlock", ranks, f"Deadlock: {cause}.", merged(evidence), advice, calls=stuck
    )


def _cycle(waits_for: Mapping[Rank, Collection[Rank]]) -> list[Rank]:
    """A closed walk such as [0, 1, 0]. Every stuck rank waits for another, so there is one."""
    walk = [min(waits_for)]
    while walk[-1] not in walk[:-1]:
        walk.append(min(waits_for[walk[-1]], default=walk[-1]))
    return walk[walk.index(walk[-1]) :]


def _advice_for_absent(call: Call) -> str:
    if call.op in POINT_TO_POINT:
        return "Each send needs one recv on the other rank, with the same tag and group."
    if call.op == "new_group":
        return _EVERY_NEW_GROUP
    if call.op == "init_process_group":
        return "init_process_group returns only when every rank has called it."
    return (
        "A collective needs every rank of its group. Look for an `if`, a loop or a `return` "
        "that lets a rank skip it."
    )


def _advice_for_cycle(calls: list[Call]) -> str:
    ops = {call.op for call in calls}
    if "new_group" in ops:
        return _EVERY_NEW_GROUP
    if ops <= set(POINT_TO_POINT):
        return (
            "A send blocks until its recv, with the same tag, has begun, and a recv until its "
            "send has. Let one side receive first, or use isend and irecv."
        )
    return "Ranks must make the calls that they share in the same order, across groups too."


def ddp_advice(
    history: RunHistory, calls: Collection[Call], steps: Mapping[Rank, int]
) -> str | None:
    """The likely cause, where one of the calls is DDP's own."""
    origins = {call.origin for call in calls}
    if events.DDP_CONSTRUCTION in origins:
        return (
            "Wrapping a model in DDP is a collective. Every rank must do it, at the same point, "
            "with the same parameters and buffers."
        )
    if events.DDP_GRADIENT_SYNC in origins and len(set(steps.values())) > 1:
        if len({history.ranks[rank].backward_passes for rank in steps}) == 1:
            silent = name_ranks(rank for rank in steps if steps[rank] < max(steps.values()))
            return (
                f"The ranks ran as many backward passes, but on {silent} DDP didn't synchronise "
                "one. Look there for a parameter that got no gradient (find_unused_parameters), "
                "for no_sync(), or for a forward pass that bypassed the wrapper."
            )
        steps = {rank: history.ranks[rank].backward_passes for rank in steps}
        (most, ahead), *behind = (
            (count, name_ranks(rank for rank in steps if steps[rank] == count))
            for count in sorted(set(steps.values()), reverse=True)
        )
        counts = [f"{ahead.capitalize()} ran {most} backward pass{'es' * (most != 1)}"]
        counts += [f"{ranks} ran {count}" for count, ranks in behind]
        advice = f"{listed(counts)}. Give each rank the same number of batches, or use Join."
        # A rank that has left its loop looks just like one that makes an extra call inside it.
        if own := [c.rank for c in calls if steps[c.rank] < most and c.origin not in _DDP_ORIGINS]:
            advice += f"\nIf they have as many, look for an `if` that only {name_ranks(own)} took."
        return advice
    if origins & {events.DDP_BUFFER_BROADCAST, events.DDP_BUCKET_REBUILD}:
        return (
            "A forward pass through DDP can communicate, so every rank must make it. Give each "
            "rank the same number of batches; to run the model on one rank, call model.module."
        )
    return None


def timeout(history: RunHistory) -> Diagnosis | None:
    """What every rank was doing, if the launcher stopped the run at its timeout or an interrupt."""
    stopped = next((known.stopped for known in history.ranks if known.stopped), None)
    if stopped is None:
        return None
    ranks = range(len(history.ranks))
    unfinished = [rank for rank in ranks if not history.ranks[rank].ending]
    busy = [rank for rank in unfinished if not blocking_calls(history, rank)] or unfinished
    running = f"{name_ranks(busy)} {'was' if len(busy) == 1 else 'were'} still running"
    evidence = merged({rank: _evidence_of_rank(history, rank) for rank in ranks})
    if stopped.seconds is None:
        return Diagnosis("timeout", tuple(busy), f"Interrupted: {running}.", evidence)
    advice = "Look for a loop that never ends. If the work is just long, pass a larger timeout."
    cause = f"Timeout: {running} after {stopped.seconds:g} s."
    return Diagnosis("timeout", tuple(busy), cause, evidence, advice)


def _evidence_of_rank(history: RunHistory, rank: Rank) -> Evidence:
    known = history.ranks[rank]
    if isinstance(known.ending, Returned):
        return Evidence((rank,), "returned")
    if calls := blocking_calls(history, rank):
        return of_call(calls[0])
    site = known.stopped.site if known.stopped else None
    return Evidence((rank,), "failed" if known.ending else "running", site)
