"""The diagnosis of generated schedules, with no processes: right ones, and broken ones."""

import random
from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab.analysis.cause import root_cause
from ddplab.analysis.diagnosis import name_ranks
from ddplab.analysis.history import RunHistory
from ddplab.trace.events import Call, Group, Resumed, Returned, Waiting

quick = settings(derandomize=True, deadline=None, max_examples=300)
seeds = st.integers(0, 2**32)


def right_schedule(rng):
    """Each rank's share of one global order of calls, which therefore can't deadlock."""
    size = rng.randint(2, 5)
    groups = [Group("0", tuple(range(size)))]
    for name in "12":
        groups.append(Group(name, tuple(sorted(rng.sample(range(size), rng.randint(2, size))))))
    programs = [[] for _ in range(size)]
    for _ in range(rng.randint(1, 12)):
        group, op = rng.choice(groups), rng.choice(["all_reduce", "broadcast", "send"])
        shapes = ((rng.randint(1, 3),),)
        call = Call(0, 0, op, group, shapes=shapes, common_shapes=shapes, dtype="float32")
        if op == "send":
            source, target = rng.sample(group.ranks, 2)
            programs[source].append(replace(call, peer=target))
            programs[target].append(replace(call, op="recv", peer=source))
        else:
            for rank in group.ranks:
                programs[rank].append(
                    replace(call, peer=group.ranks[0] if op == "broadcast" else None)
                )
    return programs


def execute(programs):
    """An independent model of blocking calls: each rank's events, and whether all went well."""
    events = [[] for _ in programs]
    at, positions, sound = [0] * len(programs), Counter(), True

    def issue(rank):
        if at[rank] == len(programs[rank]):
            events[rank].append(Returned(b""))
            return None
        call = programs[rank][at[rank]]
        collective = call.op not in ("send", "recv")
        positions[rank, call.group] += collective
        position = positions[rank, call.group] * collective
        call = replace(call, rank=rank, index=at[rank], position=position)
        events[rank] += [call, Waiting((call.index,), 0)]
        return call

    def partners(call):
        if call.position:
            others = [current[rank] for rank in call.group.ranks]
            return (
                others if all(o and o.position and o.group == call.group for o in others) else None
            )
        other = current[call.peer]
        fits = other and {call.op, other.op} == {"send", "recv"} and other.peer == call.rank
        return [call, other] if fits and other.group == call.group else None

    current = [issue(rank) for rank in range(len(programs))]
    while met := next(filter(None, (partners(call) for call in current if call)), None):
        kinds = {(c.op if c.position else "", c.shapes, c.dtype) for c in met}
        sound = sound and len(kinds) == 1
        for call in met:
            at[call.rank] += 1
            events[call.rank].append(Resumed(0))
            current[call.rank] = issue(call.rank)
    return events, sound and not any(current)


def diagnoses(events, rng):
    """The diagnosis after each event, as the ranks' pipes are read in a random order."""
    history, queues = RunHistory(len(events)), [iter(own) for own in events]
    order = [rank for rank, own in enumerate(events) for _ in own]
    rng.shuffle(order)
    for rank in order:
        history.add(rank, next(queues[rank]))
        yield root_cause(history)


@quick
@given(seeds)
def test_a_right_schedule_never_raises_an_alarm(seed):
    rng = random.Random(seed)
    events, sound = execute(right_schedule(rng))
    assert sound
    assert not any(diagnoses(events, rng))


@quick
@given(seeds, st.sampled_from(["drop", "repeat", "swap", "dtype"]))
def test_a_changed_schedule_is_diagnosed_exactly_if_it_is_broken(seed, change):
    rng = random.Random(seed)
    programs = right_schedule(rng)
    program = rng.choice([program for program in programs if program])
    i, j = rng.randrange(len(program)), rng.randrange(len(program))
    if change == "drop":
        del program[i]
    elif change == "repeat":
        program.insert(j, program[i])
    elif change == "swap":
        program[i], program[j] = program[j], program[i]
    else:
        program[i] = replace(program[i], dtype="int32")
    events, sound = execute(programs)
    *_, last = diagnoses(events, rng)
    assert (last is None) == sound
    if last:
        assert last.kind in ("deadlock", "mismatch")
        assert len(last.ranks) >= 2


def test_ranks_are_named_compactly():
    names = [name_ranks(ranks) for ranks in ([1], [2, 0], [0, 1], [7, 0, 1, 2, 3, 5])]
    assert names == ["rank 1", "ranks 0 and 2", "ranks 0 and 1", "ranks 0-3, 5 and 7"]
