"""A script that prints what a watcher could change: results, warnings and compiled graphs."""

import json
import os
import random
import sys
import tempfile
import warnings

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torch.utils.flop_counter import FlopCounterMode


class Warns(nn.Linear):
    def forward(self, x):
        warnings.warn("from a layer, about its caller", stacklevel=4)
        return super().forward(x)


class Network(nn.Sequential):
    def forward(self, x):  # torch.compile passes over a frame of PyTorch's own
        return super().forward(x.tanh())


def network():
    torch.manual_seed(0)
    return Network(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))


def train(model, parameters, wrap_step=lambda step: step):
    data = TensorDataset(torch.randn(32, 4, generator=torch.Generator().manual_seed(1)))
    optimizer = torch.optim.Adam(parameters, lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).pow(2).mean()
        loss.backward()
        optimizer.step()
        logged = loss.detach().clone()
        dist.all_reduce(logged, async_op=True).wait()
        return logged

    step = wrap_step(step)
    losses = [step(x).item() for (x,) in DataLoader(data, 4, sampler=DistributedSampler(data))]
    return [*losses, torch.rand(1).item(), numpy.random.rand(), random.random()]


def compiled(arrange):
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.op) for node in graph.graph.nodes])
        return graph.forward

    torch.compiler.reset()
    counters.clear()
    net = network()
    model, wrap_step = arrange(net, lambda code: torch.compile(code, backend=backend))
    return {
        "losses": train(model, net.parameters(), wrap_step),
        "graphs": graphs,
        "breaks": sum(counters["graph_break"].values()),
    }


def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Warns(1, 1)(torch.ones(1))
        weight = nn.Parameter(torch.ones(1))
        torch.optim.SGD([weight, weight], lr=0.1)
        DDP(network(), check_reduction=True, broadcast_buffers=False)
        (weight * weight).sum().backward(create_graph=True)
        dist.all_reduce(weight * 2)
        dist.all_reduce(doubled := weight * 2)
        doubled.sum().backward()
    return [(os.path.basename(w.filename), w.lineno, str(w.message)[:40]) for w in caught]


def transformed():
    net, x = network().eval(), torch.ones(2, 4)
    with FlopCounterMode(display=False) as flops:
        train(DDP(counted := network()), counted.parameters())
    slope = torch.func.vmap(torch.func.grad(lambda row: net(row[None]).sum()))(x)
    with tempfile.TemporaryFile() as file:
        torch.save(DDP(network()), file)
    for parameter in counted.parameters():  # as FSDP frees memory
        parameter.untyped_storage().resize_(0)
    return {
        "flops": flops.get_total_flops(),
        "slope": slope.tolist(),
        "fx": [node.name for node in torch.fx.symbolic_trace(net).graph.nodes],
        "export": [node.name for node in torch.export.export(net, (x,)).graph.nodes],
    }


def main():
    dist.init_process_group("gloo")
    numpy.random.seed(0)
    random.seed(0)
    net = network()
    seen = {
        "eager": train(DDP(net), net.parameters()),
        "warnings": warned(),
        "compile(DDP(model))": compiled(lambda net, compile: (compile(DDP(net)), lambda f: f)),
        "DDP(compile(model))": compiled(lambda net, compile: (DDP(compile(net)), lambda f: f)),
        "compile(step)": compiled(lambda net, compile: (DDP(net), compile)),
        "transformed": transformed(),
    }
    if dist.get_rank() == 0:
        with open(sys.argv[1], "w") as file:
            json.dump(seen, file)
    dist.barrier()


if __name__ == "__main__":
    main()
