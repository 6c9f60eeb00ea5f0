"""Findings about state outside DDP, NaNs, optimizers and random numbers."""

import copy
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from ddplab import launch
from tests.analysis.findings.training import dataset, network, step, train, wrapped
from tests.programs import run_case


def found(run):
    assert run.unwatched == []
    return [(finding.kind, finding.level) for finding in run.findings]


def only(run, kind, level):
    assert found(run) == [(kind, level)]
    return str(run.findings[0])


class Centred(nn.Module):
    """A loss that keeps a running centre of its inputs."""

    def __init__(self, averaged=False):
        super().__init__()
        self.averaged = averaged
        self.register_buffer("centre", torch.zeros(1))

    def forward(self, outputs):
        mean = outputs.detach().mean(0)
        if self.averaged:
            dist.all_reduce(mean, dist.ReduceOp.AVG)
        self.centre = 0.9 * self.centre + 0.1 * mean
        return (outputs - self.centre).square().mean()


def train_with(criterion, extra=(), after_backward=lambda: None, **options):
    model = DDP(network(), **options)
    optimizer = torch.optim.SGD([*model.parameters(), *extra], lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        criterion(model(torch.randn(4, 3))).backward()
        after_backward()
        optimizer.step()


def test_a_parameter_outside_ddp_is_named_with_its_line():
    text = only(run_case("loss_params_unwrapped"), "unsynced-state", "bug")
    assert "`Linear.weight` began equal on all ranks, and drifted apart after step 1" in text
    assert "logits = centres(" in text


@pytest.mark.parametrize("averaged", [False, True])
def test_a_bare_parameter_and_a_buffer_outside_ddp(averaged):
    def bare():
        scale = nn.Parameter(torch.ones(()))
        average = lambda: averaged and dist.all_reduce(scale.grad, dist.ReduceOp.AVG)  # noqa: E731
        train_with(lambda outputs: (outputs * scale).square().mean(), [scale], average)

    runs = launch(bare), launch(lambda: train_with(Centred(averaged)))
    for run, name in zip(runs, ("a parameter of shape []", "`Centred.centre`"), strict=True):
        if averaged:
            assert found(run) == []
            assert "1 trained tensor outside DDP, across the ranks" in run.checked
        else:
            assert name in only(run, "unsynced-state", "bug")


def test_state_that_may_be_each_ranks_own_is_at_most_a_caution():
    def own_head():
        head = nn.Linear(1, 2)
        train_with(lambda outputs: head(outputs).square().mean(), head.parameters())

    def sharded_classifier():
        shard = nn.Parameter(torch.ones(1, 2))

        def criterion(outputs):
            everyones = [torch.empty_like(outputs) for _ in range(2)]
            dist.all_gather(everyones, outputs.detach())
            everyones[dist.get_rank()] = outputs
            return (torch.cat(everyones) @ shard - dist.get_rank()).square().mean()

        train_with(criterion, [shard])

    def no_ddp():
        torch.manual_seed(0)
        model = network()
        torch.manual_seed(1 + dist.get_rank())
        step(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def statistics_not_broadcast():
        model = DDP(nn.Sequential(nn.BatchNorm1d(3), network()), broadcast_buffers=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            step(model, optimizer)

    assert found(launch(statistics_not_broadcast)) == []
    for program in (own_head, sharded_classifier, no_ddp):
        assert found(launch(program)) == [("unsynced-state", "caution")]


@pytest.mark.parametrize(
    ("spoil", "at", "words"),
    [
        (lambda loss: loss * float("nan"), 3, "the loss of rank 1, in step 3"),
        (lambda loss: loss / 0, 45, "the loss of rank 1, in step 45"),
        (lambda loss: loss + (loss * 0).sqrt(), 3, "a gradient of rank 1, in step 3"),
        (lambda loss: loss + (loss * 0).sqrt(), 45, "the loss of ranks 0-2, in step 46"),
        (lambda loss: loss + (loss * 0).sqrt(), 50, "a parameter of ranks 0-2, by step 50"),
    ],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_first_rank_and_step_with_a_nan(spoil, at, words, as_on_a_gpu):
    def main():
        if as_on_a_gpu:  # values are read later, together
            from ddplab.instrument import not_finite

            not_finite._can_read_at_once = lambda value: False
        model, optimizer = wrapped()
        for number in range(1, 51):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 3)).square().mean()
            (spoil(loss) if (number, dist.get_rank()) == (at, 1) else loss).backward()
            optimizer.step()

    run = launch(main, world_size=3)
    assert words in only(run, "not-finite", "bug")


def test_steps_that_a_scaler_skips_are_no_bug():
    def main(bad_loss):
        model, optimizer = wrapped()
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        for number in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 3)).float().square().mean()
            scaler.scale(loss * float("nan") if number == bad_loss else loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    def seeded(bad_loss):
        torch.manual_seed(dist.get_rank())
        return main(bad_loss)

    run = launch(seeded, None)
    assert run.results[0] < 2.0**18
    assert found(run) == []
    assert "Training went on" in only(launch(seeded, 8), "not-finite", "caution")


def test_an_optimizer_that_holds_replaced_parameters():
    def replaced(what):
        net = network()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        if what == "layer":
            net[2] = nn.Linear(4, 1)
        model = DDP(copy.deepcopy(net) if what == "model" else net)
        for _ in range(3):
            step(model, optimizer)

    text = only(run_case("optimizer_stale_params"), "stale-optimizer", "bug")
    assert "2 of its 2" in text and "opt = torch.optim.SGD" in text
    assert "4 of its 4" in only(launch(replaced, "model"), "stale-optimizer", "bug")
    text = only(launch(replaced, "layer"), "stale-optimizer", "bug")
    assert "2 of its 4" in text and "`Sequential.2.weight` gets gradients" in text


def test_an_unused_head_beside_a_backbone_that_is_not_stepped_is_no_finding():
    def main():
        net = network()
        heads = nn.ModuleDict({"used": nn.Linear(1, 1), "spare": nn.Linear(1, 1)})
        heads.forward = lambda x: heads["used"](x)
        model = DDP(nn.Sequential(net, heads), find_unused_parameters=True)
        optimizer = torch.optim.SGD(heads.parameters(), lr=0.1)
        for _ in range(3):
            step(model, optimizer)

    assert found(launch(main)) == []


@pytest.mark.parametrize(
    ("zero", "update", "kind"),
    [
        (None, "step", "never-zeroed"),
        ("zero_grad", None, "never-stepped"),
        ("data.zero_", "step", None),
        ("zero_grad", "by hand", None),
    ],
)
def test_gradients_that_are_never_zeroed_or_never_stepped(zero, update, kind):
    def main():
        model, optimizer = wrapped()
        for _ in range(5):
            model(torch.randn(4, 3)).square().mean().backward()
            if update == "step":
                optimizer.step()
            for parameter in model.parameters():
                if update == "by hand":
                    parameter.data -= 0.1 * parameter.grad
                if zero == "data.zero_":
                    parameter.grad.data.zero_()
            if zero == "zero_grad":
                optimizer.zero_grad()

    assert found(launch(main)) == ([(kind, "caution")] if kind else [])


def test_ranks_that_draw_the_same_random_numbers():
    def main(draw):
        random.seed(0), numpy.random.seed(0)
        model, optimizer = wrapped()
        for _ in range(5):
            step(model, optimizer, torch.randn(4, 3) * draw())

    assert "PyTorch's" in only(run_case("same_seed_noise"), "same-random-numbers", "caution")
    for name, draw in (
        ("NumPy's", lambda: numpy.random.rand()),
        ("Python's", lambda: random.random()),
    ):
        assert name in only(launch(main, draw), "same-random-numbers", "caution")


def test_one_seed_is_no_finding_where_only_the_loader_draws():
    def main():
        torch.manual_seed(0)
        data = dataset()
        train(DataLoader(data, 12, sampler=DistributedSampler(data)), epochs=6)

    assert found(launch(main)) == []
