"""A DDP script to start from: on one machine or many, on NVIDIA GPUs or on the CPU.

    torchrun --standalone --nproc-per-node=2 train.py      on one machine
    sbatch train.sbatch --device=cuda                      on a Slurm cluster

Replace `make_dataset`, `make_model` and the loss with your own. It neither evaluates nor resumes:
add your code from lessons 5 and 7 where the comments say. It has been tested on CPUs and one GPU.
"""

import argparse
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, by DDP, it would keep the group alive (lesson 4)
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset


def make_dataset() -> Dataset:
    """Made-up data. Every rank must build the same dataset, so it has a seed of its own."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2048, 20, generator=generator)
    return TensorDataset(inputs, inputs[:, :10] * inputs[:, 10:])


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 10))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a model with DDP. Start it with torchrun.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=16, help="of one rank")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=0, help="loader processes of one rank")
    parser.add_argument("--timeout", type=float, default=600, help="seconds to wait for a rank")
    parser.add_argument("--output", type=Path, default="weights.pt", help="on shared storage")
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="name cuda, and a node whose GPUs don't work is an error instead of a slow run",
    )
    args = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun: torchrun --standalone --nproc-per-node=1 train.py")
    ranks_here, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if args.device == "cuda" and gpus < ranks_here:
        parser.error(
            f"{socket.gethostname()} has {ranks_here} rank(s) and {gpus} usable GPU(s); "
            f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}. "
            "Start one rank for each GPU, or pass --device=cpu."
        )
    return args


def say(text: str) -> None:
    # One write, so that lines from ranks that share a log don't run into each other.
    print(f"{text}\n", end="", flush=True)


def train(args: argparse.Namespace) -> None:
    first = dist.get_rank() == 0
    torch.manual_seed(args.seed + dist.get_rank())  # dropout differs; DDP sends rank 0's weights
    # If each node needs its own copy of the data, fetch it here (lesson 8).
    dataset = make_dataset()
    shard: DistributedSampler = DistributedSampler(dataset, seed=args.seed)
    on_gpu = args.device == "cuda"
    loader = DataLoader(
        dataset, args.batch_size, sampler=shard, num_workers=args.workers, pin_memory=on_gpu
    )
    net = make_model().to(args.device)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=args.lr, momentum=0.9)
    if first:
        # Fail now, not after the last epoch.
        args.output.parent.mkdir(parents=True, exist_ok=True)
        if args.output.is_dir() or not os.access(args.output.parent, os.W_OK):
            raise ValueError(f"--output must name a file in a writable folder, not {args.output}")
        say(f"global batch {args.batch_size * dist.get_world_size()}, {len(loader)} steps an epoch")

    # Load a checkpoint here, if there is one (lesson 7).
    for epoch in range(args.epochs):
        shard.set_epoch(epoch)
        total, start = torch.zeros((), device=args.device), time.perf_counter()
        for batch in loader:
            inputs, targets = (part.to(args.device, non_blocking=True) for part in batch)
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()  # .item() here would wait for the GPU in every step
        if first:
            mean = total.item() / len(loader)  # waits for the GPU, so read the clock afterwards
            seconds = time.perf_counter() - start
            say(f"epoch {epoch + 1}: {seconds:.2f} s, loss {mean:.3f} on rank 0's shard")
        # Evaluate here (lesson 5), and save a checkpoint (lesson 7).

    if first:
        torch.save(net.cpu().state_dict(), args.output)
        say(f"saved {args.output}")


@record  # puts a failed rank's traceback into torchrun's summary
def main() -> None:
    args = parse_arguments()
    local_rank, backend = int(os.environ["LOCAL_RANK"]), "gloo"
    # Before joining, so that the log of a job that never starts shows who did arrive.
    say(
        f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']} on {socket.gethostname()}: "
        f"local rank {local_rank}, {args.device}, "
        f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '(unset)')}"
    )
    if args.device == "cuda":
        # Before anything touches a GPU. From here on, plain "cuda" means this rank's own.
        torch.cuda.set_device(local_rank)
        backend = "nccl"
    dist.init_process_group(backend, timeout=timedelta(seconds=args.timeout))
    train(args)  # a function of its own, so that the DDP model is gone before the group
    # Not in a `finally`: a rank that has failed should exit at once, so that torchrun notices.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
