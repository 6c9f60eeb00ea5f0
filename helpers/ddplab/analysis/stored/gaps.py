"""Which calls can't be paired, because a peer's file has dropped the ones that they met."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from ddplab.trace.events import GROUP_CREATION, POINT_TO_POINT, Call, Rank, Resumed
from ddplab.trace.record_format import Channel, channel_of
from ddplab.trace.record_reader import RankRecord

_ALL = 1 << 62


def unpairable(records: Collection[RankRecord]) -> set[tuple[Rank, int]]:
    """The ranks and indices of those calls.

    Ranks drop their calls at different points. So on each channel, all of them skip everything
    from the first call that any has dropped to the last, and are in step again after that.
    """
    if not any(record.tally for record in records):
        return set()
    numbered: list[tuple[Call, Channel, int]] = []
    dropped: dict[Channel, tuple[int, int]] = {}  # after the first number, up to the second
    # Of a rank that couldn't count all its channels: those that it did count, and its first calls.
    uncounted: dict[Rank, tuple[Collection[Channel], Counter[Channel]]] = {}

    def drop(channel: Channel, after: int, until: int) -> None:
        known = dropped.get(channel, (after, until))
        dropped[channel] = min(after, known[0]), max(until, known[1])

    for record in records:
        counts: Counter[Channel] = Counter()
        numbered += _numbered(record.first, counts)
        if tally := record.tally:
            for channel, count in tally.calls.items():
                if count > counts[channel]:
                    drop(channel, counts[channel], count)
            if not tally.whole:
                uncounted[record.header.rank] = tally.calls, counts
            numbered += _numbered(record.latest, Counter(tally.calls))

    channels = {channel: call for call, channel, _ in numbered}
    for channel, call in channels.items() if uncounted else ():
        ends = (channel.source, channel.target) if call.op in POINT_TO_POINT else call.group.ranks
        for counted, first in (uncounted[rank] for rank in ends if rank in uncounted):
            if channel not in counted:
                drop(channel, first[channel], _ALL)
    # Nothing says whose sends the recvs from anyone have taken.
    known = {*channels, *dropped}
    anyone = {_inbox(c) for c in known if c.source is None and c.target is not None}
    muddled = anyone & set(map(_inbox, dropped))
    for channel in known:
        if _inbox(channel) in muddled:
            drop(channel, 0, _ALL)

    skipped = {
        (call.rank, call.index)
        for call, channel, number in numbered
        if channel in dropped and dropped[channel][0] < number <= dropped[channel][1]
    }
    return skipped | _creations_seen_through(records)


def _inbox(channel: Channel) -> Channel:
    return channel._replace(source=None)


def _numbered(events: list[Any], counts: Counter[Channel]) -> Iterator[tuple[Call, Channel, int]]:
    collectives: dict[int, Channel] = {}  # by the id of the group, which repeated calls share
    for call in events:
        if type(call) is not Call or call.op in GROUP_CREATION:
            continue
        if not call.position:
            channel = channel_of(call)
        elif id(call.group) in collectives:
            channel = collectives[id(call.group)]
        else:
            channel = collectives[id(call.group)] = channel_of(call)
        counts[channel] += 1
        yield call, channel, counts[channel]


def _creations_seen_through(records: Collection[RankRecord]) -> set[tuple[Rank, int]]:
    """The calls that made a group and came back, and others' calls for the same group.

    They aren't tallied. Only a group that no rank has been seen to get can still be waited for.
    """
    creations: list[Call] = []
    made = set()
    for record in records:
        latest = None
        for event in (*record.first, *record.latest):
            if type(event) is Call:
                latest = event if event.op in GROUP_CREATION else None
                creations += [event] if latest else []
            elif latest and type(event) is Resumed and event.complete:
                if latest.rank in latest.group.ranks:
                    made.add(latest.group)
                latest = None
    return {(call.rank, call.index) for call in creations if call.group in made}
