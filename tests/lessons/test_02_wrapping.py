"""What lesson 02 says about PyTorch, where no cell shows it."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import LaunchError, launch
from ddplab.trace.events import DDP_CONSTRUCTION

pytestmark = pytest.mark.lessons


def weighing(value):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


def own_x():
    return torch.tensor([[1.0 + 2 * dist.get_rank()]])


def test_wrapping_needs_a_group():
    with pytest.raises(LaunchError, match="has not been initialized"):
        launch(lambda: DDP(weighing(1)), init=False)


def test_every_rank_must_wrap():
    def alone():
        if dist.get_rank() == 0:
            DDP(weighing(1))

    with pytest.raises(LaunchError) as failure:
        launch(alone)
    assert failure.value.kind == "deadlock"


@pytest.mark.parametrize(
    ("words", "build"),
    [
        ("same model across all ranks", lambda: nn.Linear(1, 1, bias=dist.get_rank() == 0)),
        ("match sizes", lambda: nn.Linear(1, 1 + dist.get_rank())),
    ],
)
def test_wrapping_checks_the_number_and_shapes_of_parameters(words, build):
    with pytest.raises(LaunchError, match=words):
        launch(lambda: DDP(build()) and None)


def test_data_parallel_leaves_the_ranks_unconnected():
    def step():
        model = nn.DataParallel(weighing(dist.get_rank()))
        model(own_x()).backward()
        return model.module.weight.item(), model.module.weight.grad.item()

    run = launch(step)
    assert (run.results, run.trace) == ([(0, 1), (1, 3)], [[], []])


def test_a_weight_changed_on_one_rank_stays_different():
    def train():
        model = DDP(weighing(0))
        nn.init.constant_(model.module.weight, 10 * dist.get_rank())
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(3):
            optimizer.zero_grad()
            model(own_x()).backward()
            optimizer.step()
        return model.module.weight.item()

    assert launch(train).results == [-6, 4]


def test_find_unused_parameters_mends_an_unused_layer():
    def train():
        net = weighing(1)
        net.spare = weighing(1)
        model = DDP(net, find_unused_parameters=True)
        for _ in range(3):
            model.zero_grad()
            model(own_x()).backward()
        return net.weight.grad.item()

    assert launch(train).results == [2, 2]


def test_a_plain_model_refuses_the_wrappers_state_dict():
    with pytest.raises(LaunchError, match=r'Unexpected key.*"module\.weight"'):
        launch(lambda: weighing(1).load_state_dict(DDP(weighing(1)).state_dict()), world_size=1)


def test_which_option_skips_the_buffers_at_construction():
    def wrap():
        found = []
        for options in ({}, {"forward_sync_buffers": False}, {"broadcast_buffers": False}):
            net = nn.BatchNorm1d(1)
            net.running_mean += dist.get_rank()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                DDP(net, **options)
            deprecated = any("`broadcast_buffers` is deprecated" in str(w.message) for w in caught)
            found.append((net.running_mean.item(), deprecated))
        return found

    assert launch(wrap).results[1] == [(0, False), (0, False), (1, torch.__version__ >= "2.13")]


def test_batch_norm_sees_only_its_ranks_share():
    batches = torch.randn(3, 2, 8, 2, generator=torch.Generator().manual_seed(0))  # step, rank

    def train():
        model, own, joined = DDP(nn.BatchNorm1d(2)), nn.BatchNorm1d(2), nn.BatchNorm1d(2)
        for shares in batches:
            output = model(shares[dist.get_rank()])
            output.sum().backward()
            assert torch.equal(output, own(shares[dist.get_rank()]))
            whole = joined(shares.flatten(0, 1)).chunk(2)[dist.get_rank()]
            assert not torch.allclose(output, whole, atol=1e-2)
        return torch.equal(model.module.running_mean, own.running_mean)

    assert launch(train).results == [True, False]


def test_one_rank_can_evaluate_through_module():
    def evaluate():
        model = DDP(nn.BatchNorm1d(2))
        model(torch.eye(2)).sum().backward()
        if dist.get_rank() == 0:
            model.eval()
            with torch.no_grad():
                model.module(torch.ones(1, 2))
        return model.module.training

    run = launch(evaluate)
    assert run.results == [False, True]
    assert len(run.trace[0]) == len(run.trace[1])


def test_a_state_dict_shares_memory_with_its_model():
    model = weighing(1)
    model.state_dict()["weight"].add_(1)
    assert model.weight.item() == 2


def test_only_the_state_dict_has_buffers_and_both_names_of_a_shared_weight() -> None:
    model = nn.Sequential(weighing(1), weighing(1))
    model[1].weight = model[0].weight
    model.register_buffer("total", torch.zeros(1))
    assert set(dict(model.named_parameters())) == {"0.weight"}
    assert set(model.state_dict()) == {"0.weight", "1.weight", "total"}


def test_the_weight_after_one_step():
    def step():
        model = DDP(weighing([5, 9][dist.get_rank()]))
        model(2 * own_x()).backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return model.module.weight.item()

    assert launch(step).results == [3, 3]


def test_a_late_load_reaches_the_others_buffers_but_not_their_parameters():
    def load():
        net = nn.BatchNorm1d(1)
        checkpoint = {name: value + 7 for name, value in net.state_dict().items()}
        model, seen = DDP(net), []
        if dist.get_rank() == 0:
            model.module.load_state_dict(checkpoint)
        net.register_forward_pre_hook(
            lambda *_: seen.extend([net.bias.item(), net.running_mean.item()])
        )
        model(torch.tensor([[1.0], [2.0]])).sum().backward()
        return seen

    assert launch(load).results == [[7, 7], [0, 7]]


def test_a_model_without_buffers_communicates_in_its_second_forward_pass_only():
    def four_steps():
        model = DDP(weighing(1))
        for _ in range(4):
            model(own_x()).backward()

    calls = [call for call in launch(four_steps).trace[0] if call.origin != DDP_CONSTRUCTION]
    in_forward = {(call.op, call.synced_steps) for call in calls if not call.in_backward}
    assert in_forward == {("broadcast", 1)}
