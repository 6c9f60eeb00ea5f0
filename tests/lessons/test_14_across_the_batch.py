"""What lesson 14 says without showing it, and what must hold for any timings."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.elastic.multiprocessing.api import PContext
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.kit.training import weights_of
from ddplab import LaunchError, launch
from tests.lessons.timing_cells import fixtures_for
from tests.masters.lessons import answers_module

pytestmark = pytest.mark.lessons

answers = answers_module("14_across_the_batch")
timing_cells, cell = fixtures_for("14_across_the_batch")


def test_a_long_period_hurts_only_on_sorted_data(cell):
    loss = cell.evaluate("raced")
    assert loss["shuffled 30"] < 1.2 * loss["shuffled 1"]
    assert loss["sorted 1"] < 1.2 * loss["shuffled 1"]
    assert loss["sorted 30"] > 1.5 * loss["sorted 1"]


def test_a_period_of_one_is_ddp():
    def both():
        torch.manual_seed(dist.get_rank())
        batches = [(torch.randn(4, 3), torch.randn(4, 1)) for _ in range(5)]
        wrapped, local, criterion = DDP(nn.Linear(3, 1)), nn.Linear(3, 1), nn.MSELoss()
        local.load_state_dict(wrapped.module.state_dict())
        list(answers.steps(wrapped, torch.optim.SGD(wrapped.parameters(), 0.1), batches, criterion))
        answers.by_periods(local, torch.optim.SGD(local.parameters(), 0.1), batches, criterion, 1)
        return weights_of(wrapped), weights_of(local)

    torch.testing.assert_close(*launch(both, quiet=True).results[0])


def test_scoring_on_one_rank_needs_eval():
    def score(training):
        model = DDP(answers.NormInOneCall(2)).train(training)
        if dist.get_rank() == 0:
            with torch.no_grad():
                model.module(torch.randn(4, 2))
        dist.barrier()

    launch(score, False)
    with pytest.raises(LaunchError, match="different collectives"):
        launch(score, True)


def test_a_rank_whose_loss_leaves_out_the_sum_must_add_a_zero():
    def step(with_a_zero):
        total = answers.Sum.apply(x := torch.ones(1, requires_grad=True))
        (total if dist.get_rank() == 0 else x + 0 * total if with_a_zero else x).backward()
        dist.barrier()

    launch(step, True)
    with pytest.raises(LaunchError, match="different collectives"):
        launch(step, False)


def test_torchrun_gives_its_ranks_thirty_seconds():
    assert inspect.signature(PContext.close).parameters["timeout"].default == 30
