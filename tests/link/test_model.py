"""The times that the model gives, with no ranks and no clock."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddplab import Link
from ddplab.link import from_options
from ddplab.link.network import Bookings, Network, SharedBookings
from ddplab.link.traffic import share_of

FLAT = Network(Link(1, 100), ranks_per_node=4)
TWO_LEVELS = Network(Link(1, 100, between_nodes=Link(5, 10)), ranks_per_node=2)


def book(bookings, network, key, op, members, size, at=0.0, peer=None):
    """Every member makes the call, and then learns of its end."""
    shares = {
        rank: share_of(op, rank, members, size, peer, [size / len(members)] * len(members))
        for rank in members
    }
    if op == "send":
        shares[peer] = share_of("recv", peer, members, size)
    for share in shares.values():
        bookings.arrive(network, key, len(members), share, at)
    (end,) = {bookings.leave(network, key, share, at) for share in shares.values()}
    return end


@pytest.mark.parametrize(
    ("op", "seconds"),
    [
        ("all_reduce", 6 * (1 + 100 / 100)),
        ("all_gather_single", 3 * (1 + 400 / 100)),
        ("reduce_scatter_coalesced", 3 * (1 + 100 / 100)),
        ("all_to_all_single", 3 * (1 + 100 / 100)),
        ("broadcast", 3 + 400 / 100),
        ("reduce", 3 + 400 / 100),
        ("gather", 1 + 3 * 400 / 100),
        ("scatter", 1 + 3 * 400 / 100),
    ],
)
def test_each_collective_takes_what_the_manual_says(op, seconds):
    assert book(Bookings(), FLAT, 0, op, range(4), 400, peer=2) == pytest.approx(seconds)
    assert book(Bookings(), FLAT, 0, op, [3], 400, peer=3) == 0


@given(st.integers(1, 16), st.integers(0, 10**9), st.floats(0, 1), st.floats(1, 1e12))
def test_an_all_reduce_follows_the_rings_formula(ranks, size, latency, bandwidth):
    network = Network(Link(latency, bandwidth), ranks)
    formula = 2 * (ranks - 1) * (latency + size / ranks / bandwidth)
    assert book(Bookings(), network, 0, "all_reduce", range(ranks), size) == pytest.approx(formula)


def test_calls_queue_only_where_they_share_a_link():
    bookings = Bookings()
    assert book(bookings, FLAT, "a", "all_reduce", [0, 1], 200) == 4
    assert book(bookings, FLAT, "b", "all_reduce", [2, 3], 200) == 4
    assert book(bookings, FLAT, "c", "all_reduce", [1, 2], 200, at=1) == 8
    assert book(bookings, FLAT, "d", "all_reduce", [1, 2], 200, at=20) == 24
    assert (bookings.begun, bookings.ends, bookings.unread) == ({}, {}, {})


def test_a_link_sends_and_receives_at_once():
    bookings = Bookings()
    assert book(bookings, FLAT, "there", "send", [0, 1], 100, peer=1) == 2
    assert book(bookings, FLAT, "back", "send", [0, 1], 100, peer=0) == 2
    assert book(bookings, FLAT, "from a third", "send", [2, 1], 100, peer=1) == 4


def test_a_nodes_ranks_share_its_link():
    bookings = Bookings()
    assert book(bookings, TWO_LEVELS, "within", "all_reduce", [0, 1], 200) == 4
    assert book(bookings, TWO_LEVELS, "across", "all_reduce", [0, 2], 200) == 2 * (5 + 10)
    assert book(bookings, TWO_LEVELS, "beside it", "all_reduce", [1, 3], 200) == 4 * (5 + 10)
    # A ring leaves a node once, and an all-to-all four times.
    assert book(Bookings(), TWO_LEVELS, 0, "all_reduce", range(4), 400) == 6 * (5 + 10)
    assert book(Bookings(), TWO_LEVELS, 0, "all_to_all", range(4), 400) == 3 * 5 + 4 * 10


def test_a_call_begins_with_its_last_rank_and_holds_up_nothing_until_then():
    bookings, first, second = Bookings(), *(share_of("barrier", r, [0, 1], 0) for r in (0, 1))
    bookings.arrive(FLAT, "late", 2, first, 0)
    assert book(bookings, FLAT, "other", "barrier", [0, 1], 0, at=1) == 3
    bookings.arrive(FLAT, "late", 2, second, 10)
    assert bookings.leave(FLAT, "late", first, 11) == 12


def test_a_root_that_is_done_first_does_not_wait_for_the_last_rank():
    bookings = Bookings()
    shares = [share_of("broadcast", rank, range(3), 100, 0) for rank in range(3)]
    for share in shares[:2]:
        bookings.arrive(FLAT, 0, 3, share, 0)
    assert bookings.leave(FLAT, 0, shares[0], 0) == 3
    bookings.arrive(FLAT, 0, 3, shares[2], 50)
    assert [bookings.leave(FLAT, 0, share, 50) for share in shares[1:]] == [53, 53]
    assert not bookings.ends


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_withdrawn_arrival_counts_for_nothing(order):
    bookings, shares = Bookings(), [share_of("barrier", rank, [0, 1], 0) for rank in (0, 1)]
    for rank in order:
        bookings.arrive(FLAT, 0, 2, shares[rank], 0)
    bookings.withdraw(0, shares[1], 0)
    bookings.arrive(FLAT, 0, 2, shares[1], 10)
    assert [bookings.leave(FLAT, 0, share, 10) for share in shares] == [12, 12]
    bookings.arrive(FLAT, 1, 2, shares[0], 20)
    bookings.withdraw(1, shares[0], 20)
    assert (bookings.begun, bookings.ends, bookings.unread) == ({}, {}, {})


def test_the_file_may_hold_less_than_before(tmp_path):
    one, other = SharedBookings(tmp_path / "file"), SharedBookings(tmp_path / "file")
    with one.locked() as bookings:
        bookings.ends = dict.fromkeys(range(100), 1.0)
    with other.locked() as bookings:
        bookings.ends = {7: bookings.ends[7] + 1}
    with one.locked() as bookings:
        assert bookings.ends == {7: 2}


@pytest.mark.parametrize(
    ("numbers", "words"),
    [
        ((1e8, 1e-4), "latency comes first"),
        ((-1, 1e8), "in seconds"),
        ((math.nan, 1e8), "in seconds"),
        ((0, 0), "bytes a second"),
        ((0, math.nan), "bytes a second"),
        (("1ms", 1e8), "must be a number"),
        ((0, True), "must be a number"),
    ],
)
def test_bad_numbers_are_refused(numbers, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Link(*numbers)


def test_a_link_is_read_from_options_and_says_that_it_is_emulated():
    assert from_options(None, None) is None
    assert str(from_options("1e-4, 1e8", None)) == "an emulated link of 0.1 ms and 100 MB/s"
    assert str(from_options("0,inf", "0.002,1250")) == (
        "emulated links of 0 ms and inf GB/s within a node, and 2 ms and 1.25 kB/s between nodes"
    )
    for options, words in [(("1ms,100MB", None), "such as"), ((None, "0,1"), "needs --link")]:
        with pytest.raises(ValueError, match=words):
            from_options(*options)
