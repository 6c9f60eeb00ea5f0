"""A script for CUDA and NCCL runs on simulated GPUs, and computes what it would on the CPU."""

import copy
import io
import os
import pickle
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from ddplab.analysis.explanations import explain
from ddplab.trace.events import Raised
from tests.instrument.dry_runs import dry_run, join, placement


def passes(*programs, **cluster):
    """Run programs that assert for themselves. Being right, they get no finding and no warning."""

    def run_all():
        warnings.simplefilter("error", UserWarning)
        for program in programs:
            program()

    run = dry_run(run_all, **cluster)
    assert (placement(run), run.unwatched) == ([], [])
    return run


def on(*tensors):
    (name,) = {str(tensor.device) for tensor in tensors}
    return name


def ways_to_a_gpu():
    for name in (1, "cuda:1", torch.device(1), torch.device("cuda", 1)):
        x = torch.ones(2, device=name)
        layers = nn.Linear(1, 1).to(name), nn.Linear(1, 1).cuda(name), nn.Linear(1, 1, device=name)
        moved = torch.ones(1).to(name), torch.ones(1).to(device=name), torch.ones(1).cuda(name)
        assert on(x, *moved, *(layer.weight for layer in layers)) == "cuda:1"
    like = torch.ones(1).to(x), torch.ones(1).type_as(x), x.new_zeros(1), torch.rand_like(x)
    assert on(*like, x[0], x.half(), x.T if x.dim() == 2 else x.data, copy.deepcopy(x)) == "cuda:1"
    assert (x.is_cuda, x.is_cpu, x.get_device(), x.type()) == (
        True,
        False,
        1,
        "torch.cuda.FloatTensor",
    )
    assert repr(x) == "tensor([1., 1.], device='cuda:1' (simulated))"
    assert on(x.cpu(), x.to("cpu"), torch.tensor([x[0], x[1]]), layers[0].to("cpu").bias) == "cpu"
    with torch.cuda.device(1):
        assert on(torch.ones(1).cuda(), torch.cuda.FloatTensor([1])) == "cuda:1"
    assert on(torch.ones(1).cuda(), torch.ones(1).type(torch.cuda.LongTensor)) == "cuda:0"
    lazy = nn.LazyLinear(1).cuda()
    assert on(lazy(torch.ones(1).cuda()), lazy.weight) == "cuda:0"
    with torch.device("meta"):
        empty = nn.Linear(30, 30)
    assert on(empty.weight) == "meta" and on(empty.to_empty(device=1).weight) == "cuda:1"
    assert not empty.weight.any()


def moves_copy():
    array = np.zeros(2, "float32")
    x = torch.from_numpy(array)
    torch.as_tensor(array, device="cuda").add_(1)
    moved = x.cuda().add_(1)
    moved.cpu().add_(1)
    assert moved.to("cuda") is moved and (x.tolist(), moved.tolist()) == ([0, 0], [1, 1])


def default_device():
    with torch.device("cuda:1"):
        assert on(torch.ones(1), nn.Linear(1, 1).weight) == "cuda:1"
    torch.set_default_device("cuda")
    assert on(torch.arange(2)) == str(torch.get_default_device()) == "cuda:0"
    assert on(torch.ones(1, device="cpu")) == "cpu"
    torch.set_default_device(None)
    assert on(torch.ones(1)) == "cpu"


def threads_and_backward():
    with ThreadPoolExecutor(1) as pool:
        x = pool.submit(lambda: torch.ones(1, device="cuda:1", requires_grad=True)).result()
    x.register_hook(lambda grad: grad * torch.full((1,), 2.0, device="cuda:1"))
    x.sum().backward()
    assert (x.grad.item(), on(x.grad, *torch.autograd.grad(x.exp(), x))) == (2, "cuda:1")


def streams_and_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    side = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() is torch.accelerator.current_stream() is side
        torch.ones(1).cuda(non_blocking=True).record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize()
    torch.accelerator.synchronize()
    assert start.elapsed_time(end) >= 0
    assert torch.cuda.current_stream() is torch.cuda.default_stream()
    with torch.Stream(device="cuda") as stream, torch.cuda.nvtx.range("step"):
        assert isinstance(stream, torch.Stream) and stream.record_event(torch.Event()).query()
    with pytest.raises(ValueError, match="enable_timing"):
        side.record_event().elapsed_time(end)


def names_and_memory():
    texts = torch.cuda.get_device_name(), torch.cuda.get_device_properties(1), torch.cuda.Stream()
    assert all("simulated" in str(text) for text in (*texts, torch.cuda.memory_summary()))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = torch.ones(1000, device="cuda")
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated() == before + 4000
    del x
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (
        before,
        before + 4000,
    )
    free, total = torch.cuda.mem_get_info()
    assert total - free == before


def pinned_memory():
    assert torch.ones(1).pin_memory().is_pinned() and torch.ones(1, pin_memory=True).is_pinned()
    assert not torch.ones(1).is_pinned()
    for workers in (0, 1):
        loader = DataLoader(TensorDataset(torch.ones(2)), pin_memory=True, num_workers=workers)
        assert [(x.is_pinned(), on(x)) for (x,) in loader] == [(True, "cpu")] * 2


def random_numbers():
    torch.manual_seed(1)
    on_cpu, on_gpu = torch.rand(3), torch.rand(3, device="cuda")
    torch.manual_seed(1)
    state = torch.cuda.get_rng_state()
    assert torch.rand(3, device="cuda").tolist() == on_gpu.tolist()
    torch.cuda.manual_seed(2)
    assert torch.rand(3, device="cuda").tolist() != on_gpu.tolist()
    assert torch.equal(torch.rand(3), on_cpu)  # neither the GPU's seed nor its draws changed this
    torch.cuda.set_rng_state(state)
    assert torch.rand(3, device="cuda").tolist() == on_gpu.tolist()
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert pickle.loads(pickle.dumps(generator)).initial_seed() == 1
    assert isinstance(generator, torch.Generator) and str(generator.device) == "cuda:0"
    assert torch.rand(3, device="cuda", generator=generator).tolist() == on_gpu.tolist()


def recomputation():
    layer = nn.Linear(8, 8).cuda()

    def block(x):
        return F.dropout(layer(x + torch.ones(8, device="cuda")))

    grads = []
    for reentrant in (None, False, True):
        torch.manual_seed(0)
        x = torch.ones(8, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        y.sum().backward()
        grads.append(x.grad.tolist())
    assert grads[0] == grads[1] == grads[2]


def mixed_precision():
    layer, x = nn.Linear(2, 1).cuda(), torch.ones(1, 2).cuda()
    with torch.autocast("cuda"):
        assert (layer(x).dtype, layer(x).softmax(1).dtype) == (torch.float16, torch.float32)
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert layer(x).dtype == torch.float32
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    scaler, before = torch.amp.GradScaler(init_scale=2.0**16), layer.bias.item()
    for grad, stepped in ((float("inf"), False), (2.0**15, True)):  # 2**16 overflows in float16
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(x).sum()
        scaler.scale(loss).backward()
        assert layer.bias.grad.item() == grad
        scaler.step(optimizer)
        scaler.update()
        assert (layer.bias.item() != before, scaler.get_scale()) == (stepped, 2.0**15)


def attention():
    x = torch.ones(1, 1, 2, 4, device="cuda")
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
        assert_close(F.scaled_dot_product_attention(x, x, x), x)


def checkpoints():
    file = io.BytesIO()
    torch.save([torch.ones(1, device="cuda:1"), torch.ones(1)], file)
    for map_location, expected in (
        (None, ["cuda:1", "cpu"]),
        ("cpu", ["cpu", "cpu"]),
        (torch.device("cuda"), ["cuda:0", "cuda:0"]),
        ({"cuda:1": "cuda:0"}, ["cuda:0", "cpu"]),
        (lambda storage, location: storage, ["cpu", "cpu"]),
        (lambda storage, location: storage.cuda(1), ["cuda:1", "cuda:1"]),
    ):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location)
        assert [(on(x), x.item()) for x in loaded] == [(name, 1) for name in expected]


def test_devices():
    passes(
        ways_to_a_gpu, moves_copy, default_device, threads_and_backward, checkpoints, world_size=1
    )


def test_streams_memory_and_pinning():
    passes(streams_and_events, names_and_memory, pinned_memory, world_size=1)


def test_random_numbers_and_mixed_precision():
    passes(random_numbers, recomputation, mixed_precision, attention, world_size=1)


def test_a_random_program_computes_as_on_the_cpu_and_its_tensors_are_where_they_were_sent():
    steps = [
        lambda x: x * 2 + torch.tensor(1.0),
        lambda x: x.t().contiguous(),
        lambda x: torch.cat([x, x])[torch.tensor([3, 0])],
        lambda x: F.softmax(x, 0) @ torch.eye(2, device=x.device),
        lambda x: x.double().float(),
        lambda x: nn.Parameter(x).detach().add_(1),
        lambda x: torch.stack(x.max(0)).to(x),
    ]

    def compare():
        chance = random.Random(0)
        x, plain, where = torch.eye(2), torch.eye(2), "cpu"
        for _ in range(500):
            if chance.random() < 0.3:
                x = x.to(where := chance.choice(["cpu", "cuda:0", "cuda:1"]))
            else:
                step = chance.choice(steps)
                x, plain = step(x), step(plain)
            assert (on(x), x.tolist()) == (where, plain.tolist())

    passes(compare, world_size=1)


def test_what_needs_a_real_gpu_is_refused_by_name():
    def step_capturable():
        weight = torch.ones(1, device="cuda", requires_grad=True)
        weight.sum().backward()
        torch.optim.Adam([weight], capturable=True).step()

    def to_gpu(values):
        return torch.tensor(values, device="cuda")

    attempts = {
        "CUDA graphs (torch.cuda.CUDAGraph)": lambda: torch.cuda.CUDAGraph(),
        "CUDA graphs": step_capturable,
        "custom CUDA kernels": lambda: torch.cuda.jiterator._create_jit_fn(""),
        "nn.DataParallel": lambda: nn.DataParallel(nn.Linear(1, 1)),
        "torch.cuda.utilization": lambda: torch.cuda.utilization(),
        "torch.cuda.cudart": lambda: torch.cuda.cudart(),
        "default tensor type": lambda: torch.set_default_tensor_type(torch.cuda.FloatTensor),
        "forked subprocess": lambda: list(DataLoader([1], num_workers=1, collate_fn=to_gpu)),
        "there is no cuda:2": lambda: torch.ones(1, device="cuda:2"),
    }

    def refusals():
        for words, attempt in attempts.items():
            with pytest.raises((RuntimeError, AssertionError)) as raised:
                attempt()
            text = f"{raised.value} {explain(Raised('', str(raised.value), ()))}"
            assert words in text and "simulated" in text

    passes(refusals, world_size=1)


def batch(rank):
    return torch.randn(3 + rank, 4, generator=torch.Generator().manual_seed(rank))


def network(norm=nn.Identity):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh(), nn.Linear(4, 2))


def alone(norm=nn.Identity):
    """The network after one backward pass over both ranks' data, on the CPU."""
    model = network(norm)
    (model(torch.cat([batch(0), batch(1)])).square().sum() / 2).backward()
    return model


def test_nccl_and_ddp_with_sync_batch_norm():
    def train():
        assert dist.is_nccl_available() and dist.is_backend_available("nccl")
        device, rank = join(), dist.get_rank()
        assert dist.get_backend() == dist.get_backend(dist.new_group()) == "nccl"
        mean = torch.tensor([2.0 * rank], device=device)
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(means := mean.new_empty(2), mean.clone().requires_grad_())
        assert means.tolist() == [1, 1]
        dist.barrier(device_ids=[rank])
        dist.all_gather_object(ranks := [None, None], rank)
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="cpu:gloo,cuda:nccl"))
        assert (mean.item(), ranks) == (1, [0, 1])
        with pytest.raises(TypeError, match="Expected parameter `tensor`"):
            dist.all_reduce(1)  # PyTorch logs the error with NCCL's version

        model = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d)).cuda()
        wrapper = torch.compile(DDP(model, device_ids=[rank]), fullgraph=True)
        output = wrapper(batch(rank))  # DDP moves it
        output.square().sum().backward()
        assert output.device == wrapper.device == device
        expected = alone(nn.BatchNorm1d)
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            assert_close(ours.grad.cpu(), theirs.grad)
        assert_close(model.cpu().state_dict(), expected.state_dict())

    run = passes(train)
    assert run.findings == []
    assert any("2 simulated GPUs, with torch.compile switched off" in text for text in run.checked)


def same_gradients(model, scale=1):
    for ours, theirs in zip(model.parameters(), alone().parameters(), strict=True):
        assert_close(ours.grad.full_tensor().cpu(), theirs.grad * scale)


def test_fsdp2_and_tensor_parallel():
    def train():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor, parallel

        mesh = init_device_mesh("cuda", (2,))  # which joins the group and chooses the GPU
        rank = torch.cuda.current_device()
        assert rank == int(os.environ["LOCAL_RANK"])
        for options in ({}, {"mesh": mesh, "offload_policy": CPUOffloadPolicy()}):
            model = fully_shard(network(), **options)
            output = model(batch(rank))  # FSDP moves it
            output.square().sum().backward()
            assert on(output) == f"cuda:{rank}"
            same_gradients(model)
        plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(network().cuda(), mesh, plan)
        model(torch.cat([batch(0), batch(1)]).cuda()).square().sum().backward()
        same_gradients(model, scale=2)
        heads = distribute_tensor(torch.ones(1, 2, 2, 4), mesh, [Shard(1)])
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        assert attended.full_tensor().mean() == 1

    passes(train)


def test_the_first_fsdp():
    def train():
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        rank = join().index
        policy = ModuleWrapPolicy([nn.Linear])
        model = FullyShardedDataParallel(network(), auto_wrap_policy=policy, device_id=rank)
        model(batch(rank).cuda()).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        state = model.state_dict()
        for name, theirs in alone().named_parameters():
            assert_close(state[name].cpu(), theirs - theirs.grad)

    passes(train)
