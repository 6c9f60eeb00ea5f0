"""The detectors give one answer however the ranks' events interleave, and for many ranks."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, random_split

from ddplab import launch
from ddplab.analysis import Analyzer, analyze
from ddplab.instrument.tallies import IndexTally
from ddplab.trace.data_loops import DataLoop
from ddplab.trace.events import Group
from tests.analysis.findings.training import dataset, findings_of, train, wrapped


def many_mistakes(folder):
    torch.manual_seed(dist.get_rank())
    (data, _), trainer = random_split(dataset(60), [48, 12]), wrapped()
    train(DataLoader(data, 8, sampler=DistributedSampler(data)), 2, False, trainer)
    train(DataLoader(dataset(), 8), trainer=trainer)
    handle = dist.all_reduce(total := torch.ones(1), async_op=True)
    total.item(), handle.wait()
    (folder / "score").write_text(str(dist.get_rank()))


def test_the_order_of_arrival_does_not_matter(monkeypatch, tmp_path):
    events, add = [], Analyzer.add
    with monkeypatch.context() as patch:
        patch.setattr(Analyzer, "add", lambda self, *pair: events.append(pair) or add(self, *pair))
        run = launch(many_mistakes, tmp_path, world_size=3)
    assert {finding.kind for finding in findings_of(run)} == {
        *("datasets-differ", "duplicate-data", "epoch-repeats"),
        *("used-before-wait", "file-overwritten"),
    }
    for seed in range(10):
        own = [[pair for pair in reversed(events) if pair[0] == rank] for rank in range(3)]
        turns = [rank for rank, _ in events]
        random.Random(seed).shuffle(turns)
        turns = sorted(turns, reverse=bool(seed)) if seed < 2 else turns
        analysis = analyze([own[rank].pop() for rank in turns])
        assert (analysis.findings, analysis.checked) == (run.findings, run.checked)


@pytest.mark.slow
def test_the_one_rank_of_256_with_another_order_is_named():
    group, events = Group("0", tuple(range(256))), []
    names = [f"{number}.png" for number in range(20_000)]
    blank = DataLoop(None, True, None, 1, 0, (0, 1), True, False, (group, 0), None, None, False)
    for rank in group.ranks:
        own = random.Random(0).sample(names, len(names)) if rank == 200 else names
        tally = IndexTally(own, len(own), sampler := DistributedSampler(own, 256, rank), True)
        tally.request(indices := list(sampler))
        tally.deliver([own[index] for index in indices])
        events.append((rank, replace(blank, read=tally.summary())))
    (finding,) = analyze(events).findings
    assert finding.kind == "datasets-differ" and "is rank 200's sample" in finding.cause
