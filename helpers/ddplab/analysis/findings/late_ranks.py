"""A rank for which the others always wait.

A collective ends on all ranks together, so the one that waits least came last. Only lengths of
time are compared, since the ranks' clocks may differ.
"""

from collections.abc import Iterator
from itertools import islice, pairwise
from statistics import median_high
from typing import NamedTuple

from ddplab.analysis.diagnosis import Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import JOIN, Call, Rank

_CALLS_READ = 2000
_ALL_MEET = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "barrier", "broadcast")
# The run is cut into this many parts, and a rank must be late in all but one.
_PARTS = 16
_SHORTEST_DELAY = 0.03  # in a part
# A busy machine can hold a rank back a little for a while. So a finding needs one of these pairs:
# the share of their time that the others lose in each part, and the seconds that they lose in all.
_ENOUGH = ((2 / 3, 1.0), (1 / 3, 20.0), (0.15, 120.0))


class _Waits(NamedTuple):
    """One rank's time in each part of a group's collectives."""

    waiting: list[float]
    elapsed: list[float]
    longest: Call


class LateRankDetector(Detector):
    """Reads the waits in the history, and so needs no observation of its own."""

    def __init__(self) -> None:
        self._groups: list[dict[Rank, _Waits]] = []

    def findings(self, history: RunHistory) -> list[Finding]:
        self._groups = list(_waits_by_group(history))
        return list(islice(filter(None, map(_late, self._groups)), 1))

    def checked(self, history: RunHistory) -> Iterator[str]:
        if self._groups or any(_waits_by_group(history)):
            yield "that no rank always keeps the others waiting"


def _waits_by_group(history: RunHistory) -> Iterator[dict[Rank, _Waits]]:
    groups: dict[tuple[int, str], dict[Rank, dict[int, Call]]] = {}
    for rank, known in enumerate(history.ranks):
        for call in islice(reversed(known.calls.values()), _CALLS_READ):
            if call.origin == JOIN:  # a rank that has run out of data waits on purpose
                return
            if call.end is not None and call.op.startswith(_ALL_MEET):
                key = (call.group.generation, call.group.name)
                groups.setdefault(key, {}).setdefault(rank, {})[call.position] = call
    for _, by_rank in sorted(groups.items()):
        # A rank leaves calls unlisted only while its backward passes, waits included, are short.
        for call in [call for own in by_rank.values() for call in own.values()]:
            for rank in history.pairing.past(call) & by_rank.keys():
                end = call.end or 0.0
                by_rank[rank].setdefault(call.position, call.finished(end, end))
        common = sorted(set.intersection(*map(set, by_rank.values())))
        lowest = by_rank[min(by_rank)]
        # DDP waits once for all its buckets.
        waits = sorted({lowest[position].waited: position for position in common}.values())
        if len(by_rank) > 1 and len(waits) > _PARTS:
            yield {rank: _in_parts([own[at] for at in waits]) for rank, own in by_rank.items()}


def _in_parts(calls: list[Call]) -> _Waits:
    ends = [call.end or 0.0 for call in calls]
    lengths = [end - (call.waited or end) for call, end in zip(calls, ends, strict=True)]
    cuts = [(len(calls) - 1) * part // _PARTS for part in range(_PARTS + 1)]
    parts = list(pairwise(cuts))
    return _Waits(
        [sum(lengths[first + 1 : last + 1]) for first, last in parts],
        [ends[last] - ends[first] for first, last in parts],
        calls[lengths.index(max(lengths[1:]), 1)],
    )


def _late(waits: dict[Rank, _Waits]) -> Finding | None:
    usual = [median_high(part) for part in zip(*(w.waiting for w in waits.values()), strict=True)]
    lost = {
        rank: [theirs - ours for theirs, ours in zip(usual, own.waiting, strict=True)]
        for rank, own in waits.items()
    }
    late = [rank for rank, own in waits.items() if _is_always_late(lost[rank], own.elapsed)]
    if not late:
        return None
    share = sum(lost[late[0]]) / sum(waits[late[0]].elapsed)
    cause = (
        f"{name_ranks(late).capitalize()} {'is' if len(late) == 1 else 'are'} always late: the "
        f"others spent about {round(share * 10) * 10}% of their time waiting in collectives."
    )
    others = [rank for rank in waits if rank not in late]
    call = waits[others[0]].longest
    evidence = {rank: Evidence((rank,), f"wait in {call.op}", call.site) for rank in others}
    advice = (
        "Every step takes as long as its slowest rank. Look for larger samples, logging or saving "
        "on that rank alone, a slow disk, or a device that something else is using."
    )
    return Finding("late-rank", tuple(late), cause, merged(evidence), advice, "caution")


def _is_always_late(lost: list[float], elapsed: list[float]) -> bool:
    return any(
        sum(lost) >= seconds
        and sum(
            delay >= max(share * length, _SHORTEST_DELAY)
            for delay, length in zip(lost, elapsed, strict=True)
        )
        >= _PARTS - 1
        for share, seconds in _ENOUGH
    )
