"""What lesson 06 says about PyTorch, where no cell shows it."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import LaunchError, launch

pytestmark = pytest.mark.lessons


def unit_model(**options):
    model = DDP(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.module.weight)
    return model, torch.optim.SGD(model.parameters(), lr=1, **options)


def take_steps(model, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.ones(1)).sum().backward()
        optimizer.step()


def test_join_can_count_only_the_ranks_that_still_work():
    def train():
        model, optimizer = unit_model()
        with Join([model], divide_by_initial_world_size=False):
            take_steps(model, optimizer, 1 + 2 * dist.get_rank())
        return model.module.weight.item()

    assert launch(train).results == [-3, -3]


def test_join_does_not_answer_a_collective_of_ones_own():
    def train():
        model, optimizer = unit_model()
        with Join([model]):
            for _ in range(1 + dist.get_rank()):
                take_steps(model, optimizer, 1)
                dist.all_reduce(torch.zeros(7))

    with pytest.raises(LaunchError) as failure:
        launch(train, quiet=True)
    assert failure.value.kind == "mismatch"


def test_join_can_end_the_epoch_on_every_rank():
    def train():
        model, optimizer = unit_model()
        with pytest.raises(RuntimeError), Join([model], throw_on_early_termination=True):
            take_steps(model, optimizer, 2 + 3 * dist.get_rank())
        return model.module.weight.item()

    assert launch(train).results == [-2, -2]


def test_join_repairs_the_weights_but_not_the_momentum():
    def train():
        model, optimizer = unit_model(momentum=0.9)
        with Join([model]):
            take_steps(model, optimizer, 1 + 2 * dist.get_rank())
        after_join = model.module.weight.item()
        take_steps(model, optimizer, 1)
        return after_join, model.module.weight.item()

    first, second = launch(train, quiet=True).results
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_join_costs_all_reduces_in_every_step():
    def train(steps):
        model, optimizer = unit_model()
        with Join([model]):
            take_steps(model, optimizer, steps)

    def all_reduces(steps):
        return sum(call.op == "all_reduce" for call in launch(train, steps).trace[0])

    assert all_reduces(4) - all_reduces(3) > 1


def test_an_object_broadcast_changes_the_list_and_not_the_value():
    def share():
        value = [dist.get_rank()] * (1 + dist.get_rank())
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0], value

    assert launch(share).results == [([0], [0]), ([0], [1, 1])]


def test_gloo_waits_half_an_hour_and_a_new_group_does_not_inherit_a_timeout():
    def timeouts():
        dist.init_process_group("gloo", timeout=timedelta(seconds=50))
        groups = dist.group.WORLD, dist.new_group()
        return [group._get_backend(torch.device("cpu")).options._timeout for group in groups]

    assert default_pg_timeout == timedelta(minutes=30)
    assert launch(timeouts, init=False).results[0] == [timedelta(seconds=50), default_pg_timeout]


def test_a_rank_that_skips_a_new_group_gives_later_groups_another_name():
    def last_name(skips):
        if not (skips and dist.get_rank() == 1):
            dist.new_group([0])
        return dist.new_group([dist.get_rank()]).group_name

    assert len(set(launch(last_name, False, diagnose=False).results)) == 1
    assert len(set(launch(last_name, True, diagnose=False).results)) == 2
