"""A DDP script for CUDA, whose ranks all use one GPU: `job.py BACKEND FAULT [TIMEOUT]`.

NCCL refuses two ranks on one GPU of a host. So each rank names a host of its own, and NCCL joins
them by sockets, as it would two nodes.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(rank, fault):
    torch.manual_seed(rank)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)).cuda()
    model = DistributedDataParallel(net, device_ids=[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fault == "amp")
    scaler = torch.amp.GradScaler("cuda", enabled=fault == "amp")
    for step in range(400 if fault == "long" else 8):
        inputs = torch.randn(16, 4, device="cuda")
        if (fault, rank, step) == ("nan", 1, 3):
            inputs[0, 0] = float("nan")
        if (fault, rank, step) == ("busy", 1, 3):
            time.sleep(600)
        if (fault, rank, step) == ("raise", 1, 3):
            raise KeyError("label")
        with torch.autocast("cuda", enabled=fault == "amp"):
            loss = (net if fault == "bypass" else model)(inputs).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if (fault, rank, step) == ("mismatch", 0, 3):
            dist.all_reduce(loss.detach())
        loss.item()
    if (fault, rank) == ("alone", 0):
        dist.all_reduce(loss.detach())
        loss.item()
    print(f"weights {sum(p.sum().item() for p in net.parameters()):.6f}\n", end="", flush=True)


def main(backend, fault, timeout="600"):
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if fault != "one-host":
        os.environ["NCCL_HOSTID"] = f"host{rank}"
    torch.cuda.set_device(0)
    dist.init_process_group(backend, timeout=timedelta(seconds=float(timeout)))
    train(rank, fault)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
