"""Right programs that train in unusual ways. None gets a bug, and few may get a caution."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from ddplab import launch
from tests.analysis.findings.training import dataset, findings_of, network, step, wrapped

PROGRAMS = []


def right(*cautions, slow=True):
    """Lists a program, with the kinds of caution that it may get."""

    def add(main):
        marks = [pytest.mark.slow] if slow else []
        PROGRAMS.append(pytest.param(main, set(cautions), marks=marks, id=main.__name__))
        return main

    return add


def batches(epochs=2, **options):
    """This rank's shards of one dataset. Its other random numbers are its own."""
    torch.manual_seed(100 + dist.get_rank())
    sampler = DistributedSampler(data := dataset(48), **options)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from (inputs for inputs, _ in DataLoader(data, 4, sampler=sampler))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@right(slow=False)
def a_gan_with_two_optimizers():
    generator, (critic, critic_optimizer) = DDP(nn.Linear(2, 3)), wrapped()
    generator_optimizer = torch.optim.Adam(generator.parameters())
    for real in batches():
        fake = generator(torch.randn(4, 2))
        scores = critic(torch.cat([real, fake.detach()]))
        update(critic_optimizer, scores[4:].mean() - scores[:4].mean())
        update(generator_optimizer, -critic(fake).mean())


@right()
def a_teacher_that_is_a_moving_average():
    student, optimizer = wrapped()
    teacher, center = copy.deepcopy(student.module).requires_grad_(False), torch.zeros(1)
    for inputs in batches():
        targets = teacher(inputs + 0.1 * torch.randn_like(inputs))
        update(optimizer, (student(inputs) - targets + center).square().mean())
        with torch.no_grad():
            dist.all_reduce(mean := targets.mean(0))
            center.lerp_(mean / 2, 0.1)
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.lerp_(fast, 0.1)


@right()
def frozen_layers_that_the_optimizer_is_given_too():
    model = network()
    model[0].requires_grad_(False)
    model = DDP(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs in batches():
        step(model, optimizer, inputs)


@right()
def long_accumulation_with_and_without_no_sync():
    model, optimizer = wrapped()
    for number, inputs in enumerate(batches(4), 1):
        with model.no_sync() if number % 6 and number > 12 else nullcontext():
            model(inputs).square().mean().backward()
        if number % 6 == 0:
            optimizer.step()
            model.zero_grad(set_to_none=False)


@right("unsynced-state")
def a_private_head_on_each_rank():
    body, head = DDP(nn.Linear(3, 4)), nn.Linear(4, 2 + dist.get_rank())
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
    for inputs in batches():
        update(optimizer, head(body(inputs)).square().mean())


@right("unsynced-state")
def a_classifier_that_is_sharded_by_class():
    torch.manual_seed(dist.get_rank())
    body, classes = DDP(nn.Linear(3, 4)), nn.Parameter(torch.randn(5, 4))
    optimizer = torch.optim.SGD([*body.parameters(), classes], lr=0.01)
    for inputs in batches():
        optimizer.zero_grad()
        features, everyones = body(inputs), torch.empty(8, 4)
        dist.all_gather_single(everyones, features.detach())
        (everyones.requires_grad_() @ classes.T).square().mean().backward()
        dist.reduce_scatter_single(own := torch.empty(4, 4), everyones.grad)
        features.backward(own)
        optimizer.step()


@right("same-random-numbers")
def tensor_parallel_with_a_shared_seed():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(), nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs, _ in DataLoader(dataset(), 4, shuffle=True):
        step(model, optimizer, inputs)


@right()
def a_pipeline_made_by_hand():
    stage = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
    for inputs, _ in DataLoader(dataset(), 4):
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            dist.send(hidden := stage(inputs), 1)
            dist.recv(gradient := torch.empty(4, 3), 1)
            hidden.backward(gradient)
        else:
            dist.recv(hidden := torch.empty(4, 3), 0)
            stage(hidden.requires_grad_()).square().mean().backward()
            dist.send(hidden.grad, 0)
        optimizer.step()


@right()
def zero_inside_join_with_uneven_inputs():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    with Join([model, optimizer]):
        for inputs in list(batches(1))[: 3 + 3 * dist.get_rank()]:
            step(model, optimizer, inputs)


@right()
def a_scaler_that_skips_steps():
    (model, optimizer), scaler = wrapped(), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    for inputs in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(inputs).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**18


@right(slow=False)
def gradients_that_are_averaged_by_hand():
    model = network()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    optimizer = torch.optim.Adam(model.parameters())
    for inputs in batches():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        for handle in [dist.all_reduce(p.grad.data, async_op=True) for p in model.parameters()]:
            handle.wait()
        optimizer.step()


@right()
def two_passes_a_step_as_in_sharpness_aware_training():
    model, optimizer = wrapped()
    for inputs in batches():
        optimizer.zero_grad()
        with model.no_sync():
            model(inputs).square().mean().backward()
        before = [parameter.detach().clone() for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data += 0.05 * parameter.grad
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        for parameter, value in zip(model.parameters(), before, strict=True):
            parameter.data.copy_(value)
        optimizer.step()


@right()
def adversarial_inputs_and_checkpointed_layers():
    from torch.utils.checkpoint import checkpoint

    model, optimizer = wrapped()
    for inputs in batches():
        (slope,) = torch.autograd.grad(model.module(inputs.requires_grad_()).sum(), inputs)
        worse = (inputs + 0.1 * slope.sign()).detach()
        update(optimizer, checkpoint(torch.square, model(worse), use_reentrant=False).mean())


@right("duplicate-data")
def ranks_that_split_each_sample_between_them():
    model, optimizer = wrapped()
    for inputs in batches(num_replicas=2, rank=dist.get_rank() // 2):
        step(model, optimizer, inputs.chunk(2)[dist.get_rank() % 2])


@right()
def hybrid_sharding():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    model = fully_shard(network(), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    for inputs in batches():
        step(model, optimizer, inputs)


@right()
def the_samplers_and_loaders_of_accelerate():
    from accelerate.data_loader import prepare_data_loader

    model, optimizer = wrapped()
    for options in ({}, {"use_seedable_sampler": True, "data_seed": 1}, {"split_batches": True}):
        loader = DataLoader(dataset(20), 8, shuffle=True)
        place = {"num_processes": 2, "process_index": dist.get_rank()}
        torch.manual_seed(0)
        loader = prepare_data_loader(loader, dispatch_batches=False, **place, **options)
        for _ in range(3):
            for inputs, _ in loader:
                step(model, optimizer, inputs)


ON_FOUR_RANKS = (ranks_that_split_each_sample_between_them, hybrid_sharding)


@pytest.mark.parametrize(("main", "cautions"), PROGRAMS)
def test_an_unusual_right_program_gets_no_bug(main, cautions):
    run = launch(main, world_size=4 if main in ON_FOUR_RANKS else 2, timeout=180)
    found = {(finding.kind, finding.level) for finding in findings_of(run)}
    assert found <= {(kind, "caution") for kind in cautions}
