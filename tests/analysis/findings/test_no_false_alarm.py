"""Right programs: each must return, with no finding."""

import random
from contextlib import nullcontext

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ddplab import launch
from ddplab.torchrun import torchrun
from tests.analysis.findings.training import dataset, findings_of, network, step, train, wrapped

PROGRAMS = []


def right(main):
    PROGRAMS.append(main)
    return main


def right_and_slow(main):
    PROGRAMS.append(pytest.param(main, marks=pytest.mark.slow))
    return main


def sharded(data, batch_size=4, **options):
    return DataLoader(data, batch_size, sampler=DistributedSampler(data, **options))


@right
def padding_in_training_with_a_logged_loss():
    loader, trainer = sharded(dataset(25)), wrapped()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        train(loader, 1, False, trainer)
        dist.all_reduce(torch.ones(1))


@right
def both_kinds_of_drop_last():
    data = dataset(29)
    train(DataLoader(data, 5, sampler=DistributedSampler(data, drop_last=True), drop_last=True), 2)


@right
def a_dataset_smaller_than_the_world():
    train(sharded(dataset(2), 1), 4)


@right
def no_shuffle_on_purpose():
    train(sharded(dataset(), shuffle=False), 2, set_epoch=False)


@right
def two_models_one_after_the_other():
    loader = sharded(dataset())
    for _ in range(2):
        train(loader)


@right
def a_dataset_of_its_own_on_each_rank():
    train(DataLoader(dataset(64, seed=dist.get_rank()), 16), 2)


@right
def a_subset_and_sampling_with_replacement():
    train(DataLoader(dataset(), 2, sampler=SubsetRandomSampler(range(dist.get_rank(), 12, 3))), 2)
    train(DataLoader(dataset(), 12, sampler=WeightedRandomSampler([1] * 24, 24)), 2)


@right
def streams_of_few_values():
    class Coins(IterableDataset):
        def __iter__(self):
            return ((torch.randint(2, (3,)).float(), 0) for _ in range(32))

    train(DataLoader(Coins(), 8))


@right
def every_rank_evaluates_everything_in_the_middle_of_an_epoch():
    model, optimizer = wrapped()
    for inputs, _ in sharded(dataset()):
        with torch.no_grad():
            for held_out, _ in DataLoader(dataset(10, seed=1), 5):
                model(held_out)
        next(iter(DataLoader(dataset(10, seed=1), 5)))
        step(model, optimizer, inputs)


@right
def gathering_and_trimming():
    labels = torch.cat([labels for _, labels in sharded(dataset(10), shuffle=False)])
    dist.all_reduce(torch.tensor(len(labels)), dist.ReduceOp.MAX)
    dist.all_gather([torch.empty_like(labels) for _ in range(3)], labels)
    dist.all_reduce(torch.ones(1))


@right
def evaluation_without_padding():
    for _ in DataLoader(dataset(10), 2, sampler=range(dist.get_rank(), 10, 3)):
        pass
    dist.all_reduce(torch.ones(1))


@right
def join_over_several_epochs():
    model, optimizer = wrapped()
    for epoch in range(3):
        with Join([model]):
            for _ in range(1 + (dist.get_rank() + epoch) % 3):
                step(model, optimizer)


@right
def teams_that_train_on_the_same_data():
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    group = groups[dist.get_rank() > 0]
    loader = sharded(dataset(), num_replicas=group.size(), rank=group.rank())
    train(loader, 2, trainer=wrapped(process_group=group))


@right
def batch_norm_buffers():
    model = DDP(nn.Sequential(network(), nn.BatchNorm1d(1)))
    train(sharded(dataset()), 2, trainer=(model, torch.optim.Adam(model.parameters())))


@right
def accumulation_clipping_and_a_compression_hook():
    model, optimizer = wrapped()
    model.register_comm_hook(None, fp16_compress_hook)
    for number in range(6):
        with nullcontext() if number % 2 else model.no_sync():
            model(torch.randn(4, 3)).sum().backward()
        if number % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


@right
def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(sharded(dataset()), 2, trainer=(model, optimizer))


@right
def a_sharded_optimizer_made_by_hand():
    model = DDP(network())
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters[dist.get_rank() :: 3], lr=0.1)
    for _ in range(3):
        step(model, optimizer)
        for number, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, number % 3)


@right_and_slow
def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = network()
    fully_shard(model[0])
    fully_shard(model)
    train(sharded(dataset(25)), 2, trainer=(model, torch.optim.Adam(model.parameters())))


@right
def two_models_with_an_optimizer_each():
    (first, first_optimizer), (second, second_optimizer) = wrapped(), wrapped()
    for _ in range(2):
        step(first, first_optimizer)
        step(lambda x: second(x) + first(x), second_optimizer)


@right
def rank_zero_loads_another_checkpoint_at_the_end():
    model, optimizer = wrapped()
    step(model, optimizer)
    if dist.get_rank() == 0:
        model.module.load_state_dict(network().state_dict())


@right
def keys_for_indices_and_lists_for_batches():
    for _ in DataLoader({"a": 1, "b": None}, 2, sampler=["a", "b"], collate_fn=list):
        step(*wrapped())
    for _ in DataLoader([[1], [2, 3], None], 2, collate_fn=list):
        pass


@right
def unusual_tensors_and_modes():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    odd = (torch.ones(2, 0), torch.ones(2, dtype=torch.cfloat).conj(), torch.eye(2).bool(), nested)
    with torch.inference_mode():
        for _ in DataLoader(range(4), 2, collate_fn=lambda rows: odd):
            dist.all_reduce(torch.ones(1))
    model = DDP(nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last))
    step(model, torch.optim.Adam(model.parameters()), torch.randn(2, 2, 3, 3))


@right
def an_uneven_all_to_all():
    rank = dist.get_rank()
    dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)


@right
def unused_parameters_and_a_static_graph():
    for options in ({"find_unused_parameters": True}, {"static_graph": True}):
        model = network()
        model.spare = nn.Parameter(torch.ones(()))
        model = DDP(model, **options)
        train(sharded(dataset()), trainer=(model, torch.optim.Adam(model.parameters())))


@right_and_slow
def a_compiled_model():
    model, optimizer = wrapped()
    compiled = torch.compile(model, backend="eager")
    for _ in range(3):
        step(compiled, optimizer)
    torch.compile(network(), backend="eager", fullgraph=True)(torch.ones(3))


@pytest.mark.parametrize("main", PROGRAMS)
def test_a_right_program_raises_no_alarm(main):
    assert findings_of(launch(main, world_size=3, timeout=180)) == []


def seeded_training():
    torch.manual_seed(dist.get_rank()), numpy.random.seed(0), random.seed(0)
    model = DDP(nn.Sequential(nn.Dropout(), network()))
    trainer = model, torch.optim.Adam(model.parameters())
    train(sharded(dataset(25)), 2, trainer=trainer)
    train(DataLoader(dataset(seed=dist.get_rank()), 4, shuffle=True), trainer=trainer)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    print(collectives, hash(tuple(weights)), torch.rand(1), numpy.random.rand(), random.random())


@pytest.mark.slow
def test_observing_adds_no_collective_and_changes_no_result_or_rng(tmp_path, pytestconfig):
    script = tmp_path / "unobserved.py"
    script.write_text(
        f"import sys; sys.path.append({str(pytestconfig.rootpath)!r})\n"
        "from tests.analysis.findings.test_no_false_alarm import dist, seeded_training\n"
        "from ddplab.safe_exit import safe_exit\n"
        "with safe_exit():\n"
        "    dist.init_process_group('gloo'), seeded_training(), dist.barrier()\n"
    )
    observed = launch(seeded_training)
    assert observed.output == torchrun(script, timeout=300).attempts[0].output
    assert int(observed.output[0].split()[0]) > 10
