"""Pairs each rank's calls with its peers', keeping only those that have not paired up."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Set
from typing import NamedTuple

from ddplab.analysis.diagnosis import Mismatch
from ddplab.trace.events import GROUP_CREATION, POINT_TO_POINT, Call, Group, Rank, Shape

# The calls that stand at one position of a group, by rank.
MatchedCalls = dict[Rank, Call]


class Awaited(NamedTuple):
    """The ranks that a call still needs: all of them, or any one for a recv from anyone."""

    ranks: frozenset[Rank]
    any_one: bool = False


def difference(a: Call, b: Call) -> Mismatch | None:
    """What keeps two calls at the same position from being one operation."""
    if a.op in GROUP_CREATION:
        return Mismatch.MEMBERS if a.group != b.group else None
    if a.op != b.op and a.op not in POINT_TO_POINT:
        return Mismatch.OPS
    ours, theirs = a.common_shapes, b.common_shapes
    unequal = ours and theirs and ours != theirs
    if unequal and (len(ours) != len(theirs) or not all(map(_compatible, ours, theirs))):
        return Mismatch.SHAPES
    if a.dtype != b.dtype:
        return Mismatch.DTYPES
    if a.peer != b.peer and a.op not in POINT_TO_POINT:
        return Mismatch.ROOTS
    return Mismatch.REDUCTIONS if a.reduction != b.reduction else None


def _compatible(a: Shape, b: Shape) -> bool:
    # A backend sees flat memory, so [6] may meet [2, 3]; [2, 3] matched [3, 2] is a mistake.
    a, b = (tuple(size for size in shape if size != 1) for shape in (a, b))
    return a == b if len(a) == len(b) else math.prod(a) == math.prod(b)


class Pairing:
    """The calls that still lack their peers, and those that met peers which differ from them.

    A group pairs collectives by position, and sends with recvs in the order they were made.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._matched: dict[tuple[int, str, int], MatchedCalls] = defaultdict(dict)
        self._unpaired: dict[tuple[Group, Rank | None, Rank | None, int, str], deque[Call]] = {}
        self._open: list[dict[int, Call]] = [{} for _ in range(world_size)]
        # By group and rank, the position up to which a call that is missing was only left unlisted.
        self._passed: dict[tuple[int, str], dict[Rank, int]] = defaultdict(dict)
        self.mismatches: list[MatchedCalls] = []
        # The ranks and indices of calls whose peers' calls may have been dropped from a file.
        self.unpairable: set[tuple[Rank, int]] = set()

    def add(self, call: Call) -> None:
        if self.unpairable and (call.rank, call.index) in self.unpairable:
            return
        self._open[call.rank][call.index] = call
        if call.op in POINT_TO_POINT:
            self._add_transfer(call)
        else:
            self._add_collective(call)

    def pass_over(self, rank: Rank, group: Group, position: int) -> None:
        """The rank has completed its collectives up to this position, and lists no more of them."""
        self._passed[group.generation, group.name][rank] = position
        for slot, matched in list(self._matched.items()):
            if slot[:2] == (group.generation, group.name) and 0 < slot[2] <= position and matched:
                call = next(iter(matched.values()))
                if not self.is_mismatched(call):
                    self._close_if_whole(call, matched)

    def open_calls(self) -> Iterator[Call]:
        """The calls that lack a peer or disagree with one, in each rank's own order."""
        return (call for own in self._open for call in own.values())

    def open_call(self, rank: Rank, index: int) -> Call | None:
        return self._open[rank].get(index)

    def is_mismatched(self, call: Call) -> bool:
        return any(matched.get(call.rank) is call for matched in self.mismatches)

    def awaited(self, call: Call) -> Awaited:
        others = frozenset(call.group.ranks) - {call.rank}
        if call.op not in POINT_TO_POINT:
            return Awaited(others - self._matched[_slot(call)].keys() - self.past(call))
        if call.peer is None:
            return Awaited(others, any_one=True)
        return Awaited(frozenset({call.peer}))

    def calls_awaiting(self, ranks: Set[Rank]) -> Iterator[Call]:
        """The open calls that need one of these ranks, in each rank's own order."""
        known: dict[tuple[int, str, int], bool] = {}  # a collective is asked about once
        for call in self.open_calls():
            if not call.position or (needs := known.get(_slot(call))) is None:
                needs = known[_slot(call)] = not ranks.isdisjoint(self.awaited(call).ranks)
            if needs:
                yield call

    def _add_collective(self, call: Call) -> None:
        group = call.group
        slot = group.generation, group.name, call.position
        matched = self._matched[slot]
        other = next(iter(matched.values())) if matched else call
        matched[call.rank] = call
        if self.mismatches and any(matched is known for known in self.mismatches):
            return
        creates = call.op in GROUP_CREATION
        differs = other is not call and difference(other, call)
        if differs or (creates and self._claims_wrong_place(call)):
            self._note_mismatch(matched)
        elif not self._close_if_whole(call, matched) and creates and call.rank not in group.ranks:
            del self._open[call.rank][call.index]

    def past(self, call: Call) -> set[Rank]:
        """The ranks that have said, with no call to show, that they are past this one."""
        passed = self._passed.get((call.group.generation, call.group.name), {})
        return {rank for rank, position in passed.items() if position >= call.position > 0}

    def _close_if_whole(self, call: Call, matched: MatchedCalls) -> bool:
        ranks = call.group.ranks
        present = matched.keys() | self.past(call) if self._passed else matched
        if len(present) < len(ranks) or not all(map(present.__contains__, ranks)):
            return False
        for rank, member in matched.items():
            self._open[rank].pop(member.index, None)
        if call.op not in GROUP_CREATION:  # a rank outside a new group may get here later
            del self._matched[_slot(call)]
        return True

    def _claims_wrong_place(self, call: Call) -> bool:
        if call.op != "init_process_group":
            return False
        return (call.peer, len(call.group.ranks)) != (call.rank, self._world_size)

    def _add_transfer(self, call: Call) -> None:
        group, tag = call.group, call.tag
        own: tuple[Group, Rank | None, Rank | None, int, str]
        partners: list[tuple[Group, Rank | None, Rank | None, int, str]]
        if call.op == "send":
            own = (group, call.rank, call.peer, tag, "send")
            partners = [(group, source, call.peer, tag, "recv") for source in (call.rank, None)]
        else:
            own = (group, call.peer, call.rank, tag, "recv")
            sources = group.ranks if call.peer is None else (call.peer,)
            partners = [(group, source, call.rank, tag, "send") for source in sources]
        queued = [key for key in partners if key in self._unpaired]
        if not queued:
            self._unpaired.setdefault(own, deque()).append(call)
            return
        key = min(queued, key=lambda key: self._unpaired[key][0].start)
        partner = self._unpaired[key].popleft()
        if not self._unpaired[key]:
            del self._unpaired[key]
        # Which send a recv from anyone takes is the backend's choice, so ours is only a guess.
        if None not in (call.peer, partner.peer) and difference(call, partner):
            self._note_mismatch({call.rank: call, partner.rank: partner})
        else:
            del self._open[call.rank][call.index], self._open[partner.rank][partner.index]

    def _note_mismatch(self, matched: MatchedCalls) -> None:
        # Later mismatches on a group follow from its first, and there may be thousands.
        group = next(iter(matched.values())).group
        if len(self.mismatches) < 32 or all(
            call.group != group for known in self.mismatches for call in known.values()
        ):
            self.mismatches.append(matched)


def _slot(call: Call) -> tuple[int, str, int]:
    return call.group.generation, call.group.name, call.position
