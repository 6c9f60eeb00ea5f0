"""What lesson 11 says about PyTorch without showing it, and the counts behind its picture."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade import CheckFailed, check
from ddplab import LaunchError, launch
from ddplab.plots.footprint import bytes_of, live_bytes
from tests.masters.lessons import answers_module

pytestmark = pytest.mark.lessons

answers = answers_module("11_sharding")


def sharded(blocks=2, **options):
    from torch.distributed.device_mesh import init_device_mesh

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(blocks + 1)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return answers.units(mesh, *model[:blocks], model, **options)


def test_a_storage_counts_once_and_in_full():
    whole = torch.zeros(100)
    without_memory = [None, torch.zeros(5, device="meta"), torch.zeros(0)]
    assert bytes_of([whole[:10], whole[50:], *without_memory]) == 400
    assert bytes_of([whole[:10].clone(), torch.zeros(3, dtype=torch.float64)]) == 64


def bytes_of_a_hidden_parameter():
    before = live_bytes()
    hidden = (lambda weight: lambda: weight)(nn.Parameter(torch.zeros(100)))
    (hidden() * 2).sum().backward()
    return live_bytes() - before


def test_live_bytes_finds_a_tensor_in_a_closure_and_its_gradient():
    assert launch(bytes_of_a_hidden_parameter, world_size=1).results == [800]


def copies_of_the_gradient(as_view):
    def keep(buckets, bucket):
        buckets[bucket.index()] = bucket.buffer()
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    buckets, module = {}, nn.Linear(10, 10)
    before = list(module.parameters())
    model = DDP(module, gradient_as_bucket_view=as_view)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    model.register_comm_hook(buckets, keep)
    for _ in range(2):
        model.zero_grad()
        model(torch.rand(10)).sum().backward()
    return bytes_of([*buckets.values(), *(p.grad for p in before)]) / bytes_of(before)


@pytest.mark.parametrize(("as_view", "copies"), [(False, 2), (True, 1)])
def test_buckets_are_another_copy_of_the_gradients_unless_those_are_views(as_view, copies):
    assert launch(copies_of_the_gradient, as_view).results == [copies, copies]


def same_in_halves(name):
    def descend(weights):
        weights = nn.Parameter(weights.clone())
        optimizer = getattr(torch.optim, name)([weights], lr=0.1)
        for _ in range(3):
            weights.grad = weights.detach().sin()
            optimizer.step()
        return weights.detach()

    matrix = torch.linspace(-1, 4, 12).view(3, 4)
    halves = torch.cat([descend(half) for half in matrix.flatten().chunk(2)])
    return torch.allclose(descend(matrix).flatten(), halves)


@pytest.mark.parametrize(("name", "same"), [("SGD", True), ("AdamW", True), ("Adafactor", False)])
def test_which_optimizers_are_elementwise(name, same):
    assert launch(same_in_halves, name, world_size=1).results == [same]


def warnings_of(name, sizes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        getattr(dist, name)(*map(torch.zeros, sizes))
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it has only the old names")
@pytest.mark.parametrize(
    ("old", "new", "sizes"),
    [
        ("all_gather_into_tensor", "all_gather_single", (2, 1)),
        ("reduce_scatter_tensor", "reduce_scatter_single", (1, 2)),
    ],
)
def test_the_old_names_are_deprecated(old, new, sizes):
    assert "deprecated" in launch(warnings_of, old, sizes).results[0]
    assert launch(warnings_of, new, sizes).results[0] == ""


def one_pass(options):
    sharded(6, **options)(torch.rand(3, 4)).sum().backward()


@pytest.mark.parametrize(("options", "gathers"), [({}, 13), ({"reshard_after_forward": False}, 7)])
def test_a_block_is_gathered_twice_and_the_root_once(options, gathers):
    ops = [call.op for call in launch(one_pass, options).trace[0]]
    assert ops.count("all_gather_single") == gathers
    assert ops.count("reduce_scatter_single") == 7


def evaluate_on_rank_zero():
    model = sharded()
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(torch.rand(3, 4))


def test_one_rank_cannot_evaluate_a_sharded_model_alone():
    with pytest.raises(LaunchError) as failure:
        launch(evaluate_on_rank_zero)
    assert failure.value.kind == "deadlock"


def sizes_held_by_an_early_optimizer():
    from torch.distributed.device_mesh import init_device_mesh

    model = nn.Linear(10, 10)
    optimizer = torch.optim.SGD(model.parameters())
    answers.units(init_device_mesh("cpu", (2,)), model)
    return bytes_of(optimizer.param_groups[0]["params"]), bytes_of(model.parameters())


def test_an_optimizer_built_before_sharding_keeps_the_whole_weights_alive():
    assert launch(sizes_held_by_an_early_optimizer).results == [(440, 220)] * 2


def save_while_rank_one_fails(folder):
    import torch.distributed.checkpoint as dcp

    class FullDisk(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if dist.get_rank() == 1:
                raise OSError("no space left")
            return super().write_data(plan, planner)

    with pytest.raises(dcp.CheckpointException):
        dcp.save(sharded().state_dict(), storage_writer=FullDisk(folder))


def test_an_unfinished_checkpoint_has_no_index(tmp_path):
    launch(save_while_rank_one_fails, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["__0_0.distcp"]


def test_owners_are_called_out_of_order_only_if_they_are():
    with pytest.raises(CheckFailed) as failure:
        check("assign_owners", answers.owners_placed_by_looking_up_the_size)
    assert "sorted" not in str(failure.value)


@pytest.mark.slow
@pytest.mark.parametrize("design", [answers.ByParameter, answers.ByFlatSlice])
def test_both_designs_of_zero_pass_on_one_rank_and_on_eight(design, capsys):
    check("Zero1", design, seed=3, world_sizes=(1, 8))
    assert "passed on 1 and 8 ranks" in capsys.readouterr().out
