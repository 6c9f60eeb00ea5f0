"""Which bytes a call sends where, if collectives go round a ring of the group's ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from ddplab.trace.events import Rank


class Flow(NamedTuple):
    """All the bytes that one rank sends another during a call."""

    source: Rank
    destination: Rank
    size: float


class Share(NamedTuple):
    """One rank's part of a call. The call pays the latency once for each of its `rounds`."""

    rounds: int
    flows: list[Flow]


def share_of(
    op: str,
    rank: Rank,
    members: Sequence[Rank],
    size: int,
    peer: Rank | None = None,
    pieces: Sequence[int] = (),
) -> Share:
    """`op`, `size` and `peer` are as in a `Call`. `pieces` are an all-to-all's bytes by member."""
    count = len(members)
    following = members[(members.index(rank) + 1) % count]
    peer = rank if peer is None else peer

    def ring(rounds: int, message: float) -> Share:
        return Share(rounds, [Flow(rank, following, rounds * message)])

    match op.removesuffix("_coalesced").removesuffix("_single"):
        case "all_reduce" | "barrier" | "monitored_barrier":
            return ring(2 * (count - 1), size / count)
        case "all_gather":
            return ring(count - 1, size)
        case "reduce_scatter":
            return ring(count - 1, size / count)
        # These two stream along the ring, from the root or to it, so a link carries them once.
        case "broadcast":
            return Share(count - 1, [Flow(rank, following, size)] * (following != peer))
        case "reduce":
            return Share(count - 1, [Flow(rank, following, size)] * (rank != peer))
        case "all_to_all":
            flows = [Flow(rank, *pair) for pair in zip(members, pieces, strict=False)]
            return Share(count - 1, flows)
        case "gather" | "send":
            return Share(1, [Flow(rank, peer, size)])
        case "scatter":
            return Share(1, [Flow(peer, rank, size)])
        case "recv":  # the sender counts the message
            return Share(1, [])
    raise ValueError(f"The emulated link has no model of {op}.")
