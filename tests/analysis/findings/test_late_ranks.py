"""A rank that is always late. Generated waits stand in for a clock, but for one real run."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab import launch
from ddplab.analysis import analyze
from ddplab.trace.events import Call, Group, Resumed, Waiting
from tests.analysis.findings.training import findings_of, step, wrapped


def late_ranks(steps, skews):
    """The late ranks of a run, given how long each rank works in each step."""
    group, events, now = Group("0", tuple(range(len(skews)))), [], 0.0
    for index, work in enumerate(steps):
        for rank, skew in enumerate(skews):
            call = Call(rank, index, "all_reduce", group, index + 1)
            waits = Waiting((index,), skew + now + work[rank]), Resumed(skew + now + max(work))
            events += [(rank, event) for event in (call, *waits)]
        now += max(work)
    analysis = analyze(events)
    assert {(found.kind, found.level) for found in analysis.findings} <= {("late-rank", "caution")}
    return [rank for finding in analysis.findings for rank in finding.ranks]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.floats(1, 1e4), min_size=2, max_size=6), st.integers(0, 999))
def test_only_a_steady_straggler_is_named_whatever_the_clocks_say(skews, seed):
    rng, ranks = random.Random(seed), range(len(skews))
    slow = rng.choice(ranks)
    steady = [[rng.uniform(0.02, 0.03) + 0.1 * (rank == slow) for rank in ranks] for _ in range(30)]
    assert late_ranks(steady, skews) == [slow]
    assert late_ranks([rng.sample(work, len(work)) for work in steady], skews) == []
    assert late_ranks(steady[:10], skews) == []


def test_a_small_delay_counts_only_in_a_long_run():
    assert late_ranks([[0.04, 0.08]] * 300, [1, 1]) == []
    assert late_ranks([[0.8, 1.0]] * 700, [1, 1]) == [1]


@pytest.mark.slow
def test_a_rank_that_takes_many_times_as_long():
    def main():
        torch.manual_seed(dist.get_rank())
        model, optimizer = wrapped()
        for _ in range(40):
            began = time.perf_counter()
            step(model, optimizer)
            if dist.get_rank() == 1:  # as much later on a slow machine as on a fast one
                time.sleep(min(0.1 + 8 * (time.perf_counter() - began), 1))

    (finding,) = findings_of(launch(main, timeout=180))
    assert (finding.kind, finding.ranks) == ("late-rank", (1,))
    assert "backward()" in str(finding)
