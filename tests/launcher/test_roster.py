"""Which of a script's children is which rank, in whatever order they report."""

import random

import pytest

from ddplab.launcher.roster import Child, Joining, Left, Roster
from ddplab.trace.events import Returned


def started(roster, batch, count):
    children = [Child((1, batch), index) for index in range(count)]
    for child in children:
        roster.start(child)
    return children


@pytest.mark.parametrize("seed", range(30))
def test_two_jobs_at_once_keep_their_ranks_and_a_helper_is_none(seed):
    rng, roster = random.Random(seed), Roster()
    (helper,) = started(roster, 0, 1)
    messages, expected = [Left(helper, 0, Returned(b""))], []
    for job in (1, 2):
        size = rng.randint(2, 6)
        children = started(roster, job, size)
        absent = rng.choice([None, *children])
        ranks = range(size) if absent else rng.sample(range(size), size)
        expected.append(dict(zip(children, ranks, strict=True)))
        messages += [
            Left(child, 0, Returned(b"")) if child is absent else Joining(child, 0, rank, size, job)
            for child, rank in expected[-1].items()
        ]
    rng.shuffle(messages)
    for message in messages:
        (roster.leave if isinstance(message, Left) else roster.join)(message)
        roster.absentees()
    assert [world.seats for world in sorted(roster.worlds, key=lambda w: w.port)] == expected


def test_children_that_all_claim_rank_0_get_a_seat_each():
    roster = Roster()
    ranks = [roster.join(Joining(child, 0, 0, 3, 80))[1] for child in started(roster, 0, 3)]
    assert ranks == [0, 1, 2]
