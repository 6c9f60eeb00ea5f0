"""Counting DDP's buckets gives the record, and the diagnoses, that intercepting each gives."""

import dataclasses
import gc
import random
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import launch
from ddplab.analysis.pairing import Pairing
from ddplab.launcher import api
from ddplab.torchrun import TorchrunError, torchrun
from ddplab.trace.events import DDP_GRADIENT_SYNC, Call, Group
from tests.programs import failure


@pytest.fixture
def in_outline(monkeypatch):
    """Makes `launch` record as `ddplab run` does."""
    execute = api.execute

    def switch(on):
        def executed(spec, *args):
            return execute(dataclasses.replace(spec, in_outline=on), *args)

        monkeypatch.setattr(api, "execute", executed)

    switch(True)
    return switch


class Job:
    """A model of three buckets, whose steps count as short on a machine of any speed."""

    def __init__(self, norm=False, longest_pass=60):
        from ddplab.instrument import outline

        outline.LONGEST_PASS_SECONDS = longest_pass
        outline.EVERY_STEP_UNTIL, outline._EQUAL_PASSES = 0, 2
        self.outlines = [each for each in gc.get_objects() if type(each) is outline.Outline]
        torch.manual_seed(dist.get_rank())
        layers = [nn.Linear(16, 16, bias=False) for _ in range(3)]
        self.model = DDP(nn.Sequential(*layers, *[nn.BatchNorm1d(16)] * norm), bucket_cap_mb=1e-3)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.outlined_steps = 0

    def loss(self):
        return self.model(torch.randn(4, 16)).square().mean()

    def steps(self, count):
        for _ in range(count):
            self.outlined_steps += any(each.is_on for each in self.outlines)
            self.optimizer.zero_grad()
            loss = self.loss()
            loss.backward()
            self.optimizer.step()


def varied(seed):
    from torch.distributed._functional_collectives import all_reduce

    job, choose = Job(norm=seed % 2), random.Random(seed)
    first_layer = job.model.module[0].weight

    def accumulate():
        with job.model.no_sync():
            job.loss().backward()

    def with_a_call_in_backward():
        hook = first_layer.register_hook(lambda grad: dist.all_reduce(torch.ones(2)))
        job.steps(1)
        hook.remove()

    interruptions = [
        lambda: [dist.all_reduce(torch.ones(3)) for _ in range(2)],
        lambda: dist.barrier(),
        lambda: all_reduce(torch.ones(5), "sum", dist.group.WORLD).tolist(),
        lambda: job.loss().backward(),
        lambda: torch.ones(1, requires_grad=True).sum().backward(),
        accumulate,
        with_a_call_in_backward,
    ]
    for interrupt in choose.sample(interruptions * 2, 14):
        job.steps(choose.randrange(5, 9))
        interrupt()
    job.steps(8)
    return job.outlined_steps, first_layer.sum().item()


def untimed(run):
    times = {"index": 0, "start": 0, "waited": None, "end": None}
    return [{c.position: dataclasses.replace(c, **times) for c in calls} for calls in run.trace]


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2, 3))])
def test_the_calls_are_those_of_the_whole_record(in_outline, seed):
    outlined = launch(varied, seed)
    in_outline(False)
    whole = launch(varied, seed)

    assert outlined.results[0][0] > 30 and whole.results[0][0] == 0
    assert outlined.results[0][1] == whole.results[0][1]
    assert outlined.unwatched == outlined.findings == []
    assert outlined.checked[0] == whole.checked[0]  # the number of collectives that matched
    for listed, every in zip(untimed(outlined), untimed(whole), strict=True):
        assert listed == {position: every[position] for position in listed}
        assert {every[p].origin for p in every.keys() - listed.keys()} <= {DDP_GRADIENT_SYNC}
    assert all(span.end for span in outlined.spans[0] if span.phase == "backward")


@pytest.mark.slow
def test_a_late_rank_is_named_though_it_lists_few_of_its_calls(in_outline):
    def main():
        job = Job(longest_pass=60 * dist.get_rank())
        for _ in range(150):
            time.sleep(0.04 * dist.get_rank())
            job.steps(1)

    run = launch(main, quiet=True)
    assert len(run.trace[1]) < len(run.trace[0])
    assert [(found.kind, found.ranks) for found in run.findings] == [("late-rank", (1,))]


@given(st.data())
def test_calls_pair_off_whichever_of_them_each_rank_lists(data):
    group, pairing, streams = Group("0", (0, 1, 2)), Pairing(3), []
    for _ in group.ranks:
        listed = data.draw(st.sets(st.integers(1, 7))) | {8}
        streams.append([(position, position in listed) for position in range(8, 0, -1)])
    for rank in data.draw(st.permutations(group.ranks * 8)):
        position, is_listed = streams[rank].pop()
        if is_listed:
            pairing.add(Call(rank, position, "all_reduce", group, position))
        else:
            pairing.pass_over(rank, group, position)
        for call in pairing.open_calls():
            behind = {other for other in group.ranks if 8 - len(streams[other]) < call.position}
            assert pairing.awaited(call).ranks == behind != set()
    assert list(pairing.open_calls()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        lambda: None,
        lambda: dist.barrier(),
        lambda: dist.all_reduce(torch.ones(1)),  # gloo aborts this rank
        lambda: dist.all_reduce(torch.ones(100_000)),  # and here its peer, which is in outline
    ],
    ids=["return", "barrier", "small sum", "large sum"],
)
def test_a_rank_with_fewer_batches_gets_the_same_diagnosis(in_outline, ending):
    def main():
        job = Job()
        job.steps(20)
        from ddplab.instrument import outline

        outline.LONGEST_PASS_SECONDS, outline._EQUAL_PASSES = 0.025, 1000
        assert job.outlined_steps > 10 or not job.outlines
        job.steps(1 - dist.get_rank())
        ending()

    outlined = failure(main)
    in_outline(False)
    assert str(outlined) == str(failure(main))
    assert "Rank 0 ran 21 backward passes and rank 1 ran 20" in str(outlined)


@pytest.mark.slow
def test_a_gradient_that_one_rank_leaves_out_is_not_counted(in_outline):
    def main():
        job = Job()
        job.steps(20)
        job.model.module[0].weight.requires_grad_(dist.get_rank() == 0)
        job.steps(1)
        dist.barrier()

    outlined = failure(main)
    in_outline(False)
    assert str(outlined) == str(failure(main))


def test_long_passes_are_recorded_whole(in_outline):
    def main():
        job = Job(longest_pass=0)
        job.steps(12)
        return job.outlined_steps

    assert launch(main).results == [0, 0]


UNEVEN = """
import torch, torch.distributed as dist
from ddplab.instrument import outline
outline.LONGEST_PASS_SECONDS = 60
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
for step in range(200 + (dist.get_rank() == 0)):
    model(torch.randn(4, 8)).sum().backward()
dist.all_reduce(torch.ones(100_000))
"""


@pytest.mark.slow
def test_files_explain_a_rank_that_gloo_aborted_in_outline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(UNEVEN)
    Path("record.py").write_text(
        "import runpy; runpy.run_module('ddplab.record', run_name='__main__', alter_sys=True)"
    )
    with pytest.raises(TorchrunError):
        torchrun("record.py", "--to", "records", "train.py")

    said = subprocess.run(["ddplab", "explain", "records"], capture_output=True, text=True).stderr
    assert "Mismatch" in said
    assert "Rank 0 ran 201 backward passes and rank 1 ran 200" in said
