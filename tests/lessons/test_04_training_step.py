"""What lesson 04 says without showing it, the script that it builds, and its checks' extremes."""

import copy
import os
import subprocess
import sys
import weakref
from importlib.metadata import entry_points

import nbformat
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade import check
from ddplab import LaunchError, launch
from tests.kernels import Kernel, kernel_in
from tests.masters.lessons import REPOSITORY, answers_module, code_cells, grade_id

pytestmark = pytest.mark.lessons

LESSON = "04_training_step"
answers = answers_module(LESSON)


def gradient_and_one_process(layer, reduce, world_size=2):
    def on_rank():  # nested, so that the ranks needn't import this module
        torch.manual_seed(0)
        inputs = torch.randn(12, 4)
        alone = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 1))
        model = DDP(copy.deepcopy(alone))
        torch.manual_seed(1)
        reduce(alone(inputs).square()).backward()
        torch.manual_seed(1)
        reduce(model(inputs.chunk(dist.get_world_size())[dist.get_rank()]).square()).backward()
        return model.module[0].weight.grad, alone[0].weight.grad

    return launch(on_rank, world_size=world_size).results


def test_a_summed_loss_gives_one_processs_gradient_over_the_world_size():
    for got, alone in gradient_and_one_process(nn.Tanh(), torch.sum, world_size=3):
        torch.testing.assert_close(got, alone / 3)


@pytest.mark.parametrize(
    ("layer", "equal"), [(nn.Tanh(), True), (nn.BatchNorm1d(4), False), (nn.Dropout(), False)]
)
def test_batch_norm_and_dropout_break_the_equality(layer, equal):
    got, alone = gradient_and_one_process(layer, torch.mean)[0]
    assert torch.allclose(got, alone, atol=1e-5) == equal


def test_neither_step_nor_the_inner_module_communicates():
    def train():
        model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model(torch.randn(4, 2)).square().mean().backward()
        dist.barrier()
        optimizer.step()
        model.module(torch.randn(4, 2))

    assert [calls[-1].op for calls in launch(train).trace] == ["barrier", "barrier"]


def test_a_parameter_without_a_gradient_causes_the_finished_reduction_error():
    def train():
        inner = nn.Linear(2, 1)
        inner.spare = nn.Parameter(torch.ones(1))
        model = DDP(inner)
        for _ in range(2):
            model(torch.ones(2)).sum().backward()

    with pytest.raises(LaunchError) as failure:
        launch(train)
    assert any("finished reduction" in text for text in failure.value.tracebacks.values())


@pytest.mark.parametrize("backward", [True, False])
def test_a_kept_loss_keeps_activations_only_until_backward(backward):
    hidden = torch.ones(3, requires_grad=True) * 2
    activation, loss = weakref.ref(hidden.untyped_storage()), hidden.square().sum()
    del hidden
    if backward:
        loss.backward()
    assert loss.grad_fn is not None
    assert (activation() is None) == backward


def test_reducing_a_detached_loss_overwrites_the_loss():
    def reduce():
        loss = torch.ones((), requires_grad=True) * 1
        dist.all_reduce(loss.detach().clone())
        before = loss.item()
        dist.all_reduce(loss.detach())
        return before, loss.item()

    assert launch(reduce).results == [(1, 2), (1, 2)]


def test_a_set_of_strings_has_another_order_in_each_process():
    command = [sys.executable, "-c", "print(set('abcdefghijklmnop'))"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    assert len({subprocess.check_output(command, env=env) for _ in range(3)}) > 1


def test_the_torchrun_command_is_torch_distributed_run():
    (command,) = entry_points(group="console_scripts", name="torchrun")
    assert command.module == "torch.distributed.run"


def test_standalone_serves_a_store_that_is_bound_to_no_address(monkeypatch):
    # Such a store listens on every interface, so this stops short of making it.
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend

    class Asked(Exception):
        pass

    def store(*args, **options):
        raise Asked(args, options)

    monkeypatch.setattr(c10d_rendezvous_backend, "TCPStore", store)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.multiprocessing, "_set_thread_name", lambda name: None)
    with pytest.raises(Asked) as asked:
        run.run(run.parse_args(["--standalone", "train.py"]))
    (_, port), options = asked.value.args
    assert port == 0
    assert options["is_master"] and "master_listen_fd" not in options


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        ("train_step", answers.step_that_zeroes_last),
        ("average_metrics", answers.metrics_by_objects),
        ("accumulate_step", answers.accumulate_and_reduce_by_hand),
        ("clipped_step", answers.clip_by_hand),
        ("token_step", answers.tokens_by_scaling_gradients),
    ],
)
def test_checks_work_from_one_rank_to_six(exercise, answer, capsys):
    check(exercise, answer, seed=12, world_sizes=(1, 5, 6))
    assert "passed on 1, 5 and 6 ranks" in capsys.readouterr().out


# Between them, they use a student's own imports, constant, functions and class.
OWN_ANSWERS = """\
import operator
from contextlib import ExitStack as Stack

WIDE = torch.float64

def mean_over_ranks(number):
    total = torch.tensor(number, dtype=WIDE)
    dist.all_reduce(total)
    return operator.truediv(total.item(), dist.get_world_size())

class Stepping:
    def __init__(self, optimizer):
        self.optimizer = optimizer
    def __enter__(self):
        self.optimizer.zero_grad()
    def __exit__(self, *error):
        self.optimizer.step()

def train_step(model, optimizer, criterion, inputs, targets):
    with Stepping(optimizer):
        loss = criterion(model(inputs), targets)
        loss.backward()
    return mean_over_ranks(loss.item())

def average_metrics(metrics):
    return {name: mean_over_ranks(metrics[name]) for name in sorted(metrics)}

def accumulate_step(model, optimizer, criterion, micro_batches):
    with Stepping(optimizer):
        for number, (inputs, targets) in enumerate(micro_batches, start=1):
            with model.no_sync() if number < len(micro_batches) else Stack():
                (criterion(model(inputs), targets) / len(micro_batches)).backward()
"""


def run_cleanly(kernel: Kernel, source: str) -> str:
    reply = kernel.run(source)
    assert (reply.error, reply.stream("stderr")) == ("", "")
    return reply.text


@pytest.mark.slow
def test_the_torchrun_cell_waits_for_the_answers_and_then_takes_all_that_they_use(tmp_path):
    cells = code_cells(nbformat.read(REPOSITORY / "notebooks" / LESSON / f"{LESSON}.ipynb", 4))
    starters = [cell.source for cell in cells if grade_id(cell) and "def " in cell.source]
    *set_up, training, frame, under_torchrun = (
        next(cell.source for cell in cells if words in cell.source)
        for words in ("def make_model(", "def same_weights(", "def fit(", "MAIN = ", "torchrun(")
    )
    with kernel_in(tmp_path) as kernel:
        for source in [*set_up, *starters, training, frame]:
            run_cleanly(kernel, source)
        assert "It is waiting for" in run_cleanly(kernel, under_torchrun)

        for source in [OWN_ANSWERS, training]:
            run_cleanly(kernel, source)
        assert "in the notebook: True" in run_cleanly(kernel, under_torchrun)
        script = run_cleanly(kernel, "print(script)")

    assert [word for word in ("digits", "ddplab", "ddpgrade") if word in script] == []
    assert script.index("import torch.distributed.nn") < script.index("init_process_group(")
