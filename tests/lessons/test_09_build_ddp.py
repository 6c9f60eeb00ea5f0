"""What lesson 09 says about PyTorch without showing it, its pictures, and its checks' limits."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade import CheckFailed, check
from ddplab import launch
from ddplab.plots.overlap import last_step
from ddplab.plots.ring import ring_rounds
from tests.lessons.timing_cells import fixtures_for
from tests.masters.lessons import answers_module

pytestmark = pytest.mark.lessons

answers = answers_module("09_build_ddp")
timing_cells, cell = fixtures_for("09_build_ddp")

MIB = 2**20


def test_no_wrapper_beats_its_worked_out_time(cell):
    """A busy machine only adds time. The text's numbers are rounded."""
    worked_out = {"narrow": [170, 114, 119], "distant": [231, 175, 102]}
    for place, least in worked_out.items():
        times = cell.evaluate(f"[max(run.results) for run in races[{place!r}].values()]")
        assert all(taken > ms - 1 for taken, ms in zip(times, least, strict=True))
    calls = "[len(last_step(run).trace[0]) - 1 for run in races['narrow'].values()]"
    assert cell.evaluate(calls) == [32, 32, 4]
    assert cell.pictures == 1


def bucket_sizes(run, step):
    return [call.bytes for call in run.trace[0] if call.in_backward and call.synced_steps == step]


def test_ddps_default_caps_are_1_mib_and_then_25():
    def two_steps():
        model = DDP(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(28))))
        for _ in range(2):
            model(torch.randn(1, 512)).sum().backward()

    assert bucket_sizes(launch(two_steps), 2) == [MIB, 25 * MIB, 2 * MIB]


@pytest.mark.parametrize(("cap", "ready"), [(6, [6]), (1, [1, 2, 3, 4, 5, 6])])
def test_ddp_sends_each_bucket_as_soon_as_its_gradients_exist(cap, ready):
    """The first picture ends its backward bar at the last call, when all the gradients exist."""

    def gradients_at_each_call():
        net = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(6)))
        model, counts = DDP(net, bucket_cap_mb=cap), []

        def count(group, bucket):
            counts.append(sum(p.grad is not None for p in net.parameters()))
            return allreduce_hook(group, bucket)

        model.register_comm_hook(None, count)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            counts.clear()
            optimizer.zero_grad()
            model(torch.randn(1, 512)).sum().backward()
            optimizer.step()
        return counts

    run = launch(gradients_at_each_call)
    assert run.results == [ready] * 2
    assert [spans[-2].phase for spans in run.spans] == ["backward"] * 2


def test_a_parameter_is_changed_in_place_through_detach():
    parameter = nn.Parameter(torch.ones(2))
    with pytest.raises(RuntimeError, match="in-place"):
        parameter.zero_()
    parameter.detach().zero_()
    assert parameter.tolist() == [0, 0]


def test_a_dict_finds_a_parameter_and_a_list_raises():
    first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    assert {first: 1, second: 2}[second] == 2
    with pytest.raises(RuntimeError, match="ambiguous"):
        assert second in [first, second]


def test_a_frozen_parameter_refuses_a_hook():
    frozen = nn.Parameter(torch.ones(1), requires_grad=False)
    with pytest.raises(RuntimeError, match="cannot register a hook"):
        frozen.register_post_accumulate_grad_hook(print)


class OrderDependsOnRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(2))

    def forward(self, a_first):
        if a_first:
            return self.a.sum() + 100 * self.b.sum()
        return 100 * self.b.sum() + self.a.sum()


@pytest.mark.parametrize(("rank_0_uses_a_first", "sizes"), [(True, [8, 4]), (False, [4, 8])])
def test_ddp_sends_in_the_order_that_rank_0_saw(rank_0_uses_a_first, sizes):
    def two_steps():
        model = DDP(OrderDependsOnRank(), bucket_cap_mb=4 / MIB)
        for _ in range(2):
            model.zero_grad()
            model((dist.get_rank() == 0) == rank_0_uses_a_first).backward()
        return model.module.a.grad.tolist(), model.module.b.grad.tolist()

    run = launch(two_steps)
    assert bucket_sizes(run, 2) == sizes
    assert run.results == [([1], [100, 100])] * 2


def test_a_home_made_bucket_that_lacks_a_gradient_is_silently_never_sent():
    def step():
        net = nn.Linear(1, 1, bias=False)
        net.spare = nn.Parameter(torch.ones(1))
        model = answers.Buckets(net)
        model(torch.tensor([1.0 + dist.get_rank()])).backward()
        model.finish_gradient_sync()
        return net.weight.grad.item()

    assert launch(step).results == [1, 2]


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 7])
def test_the_pictured_ring_finishes_one_chunk_a_rank_in_each_late_round(world_size):
    finished = [
        {sum(len(summed) == world_size for summed in row) for row in holdings}
        for holdings in ring_rounds(world_size)
    ]
    assert finished == [{0}] * (world_size - 1) + [{n} for n in range(1, world_size + 1)]


def test_last_step_keeps_one_steps_work_and_calls():
    def train(steps):
        model = answers.Overlap(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            model(torch.randn(2)).backward()
            model.finish_gradient_sync()
            optimizer.step()

    run = last_step(launch(train, 3))
    for spans, calls in zip(run.spans, run.trace, strict=True):
        assert [span.phase for span in spans] == ["forward", "backward", "step"]
        assert [call.op for call in calls] == ["all_reduce"] * 2
    with pytest.raises(ValueError, match="two optimizer steps"):
        last_step(launch(train, 1))


class SleepingInsteadOfWaiting(answers.Overlap):
    def finish_gradient_sync(self):
        time.sleep(0.1)
        for _, gradient in self.pending:
            gradient /= self.size
        self.pending.clear()


class UnpackingLongAfterButBeforeTheWait(answers.BucketsUnpackedBeforeTheWait):
    def finish_gradient_sync(self):
        time.sleep(0.1)
        super().finish_gradient_sync()


@pytest.mark.parametrize(
    ("exercise", "answer", "verdict"),
    [
        ("overlap_ddp", SleepingInsteadOfWaiting, "doesn't wait for every call"),
        ("bucket_ddp", UnpackingLongAfterButBeforeTheWait, "keeps its own gradients"),
    ],
)
def test_a_race_is_lost_however_long_the_answer_dawdles(exercise, answer, verdict):
    with pytest.raises(CheckFailed, match=verdict):
        check(exercise, answer)


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        ("ring_all_reduce", answers.ring_of_views),
        ("bucket_ddp", answers.Buckets),
        ("no_sync_ddp", answers.QuietBuckets),
    ],
)
def test_right_answers_pass_on_one_rank(exercise, answer, capsys):
    check(exercise, answer, world_sizes=(1,))
    assert "passed on 1 rank" in capsys.readouterr().out
