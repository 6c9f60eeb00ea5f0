"""Porting a one-machine script to several nodes, checked under `launch` and then under torchrun."""

import copy
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, TensorDataset

from ddpgrade.exercises.lesson08_multi_node.downloads import (
    Disks,
    SlowDownload,
    expect_no_spare_download,
    temporary_disks,
)
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.aliases import rebind
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.training import Batch, trained
from ddpgrade.kit.words import brief, name_ranks
from ddplab.instrument.patching import patch

GLOBAL_BATCH, EPOCHS, LR = 48, 3, 0.2
ONE_RANK_WORLD_SIZE = 3  # at which it also runs as a job of one rank
TORCHRUN_WORLD_SIZE = 4  # at which two real agents run it too
IN_TORCH_LOAD = re.compile(r'serialization\.py", line \d+, in load$', re.MULTILINE)


@dataclass
class RankActions:
    """What one rank did. In `batches`, a sample is known by its first feature."""

    downloads: int = 0
    batches: list[list[float]] = field(default_factory=list)
    saved: list[Any] = field(default_factory=list)
    moved_master: str | None = None
    still_joined: bool = False


def _main(answer: Answer, model: nn.Module, disks: Disks) -> RankActions:
    history, download = RankActions(), SlowDownload(disks.content)
    if disks.stocked:  # under its other name, so that writing either one over it shows
        os.environ["MASTER_ADDR"] = "localhost"
    master = os.environ["MASTER_ADDR"]

    def note(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            history.batches.append(args[0][:, 0].tolist())

    def noting_the_host(init: Callable[..., None]) -> Callable[..., None]:
        def join(backend: Any = None, init_method: Any = None, *args: Any, **options: Any) -> None:
            if (url := urlsplit(init_method or "")).scheme == "tcp" and url.hostname != master:
                history.moved_master = url.hostname
            init(backend, init_method, *args, **options)

        return rebind(init, join)

    model.register_forward_pre_hook(note)
    patch("torch.distributed:init_process_group", noting_the_host)
    path = disks.path(int(os.environ["GROUP_RANK"]))
    answer(model, path, download, lambda state: history.saved.append(copy.deepcopy(state)))
    history.downloads, history.still_joined = download.calls, dist.is_initialized()
    if os.environ.get("MASTER_ADDR", master) != master:
        history.moved_master = os.environ["MASTER_ADDR"]
    return history


def _global_batches(inputs: Tensor, targets: Tensor) -> Iterator[Batch]:
    sampler: DistributedSampler[int] = DistributedSampler(TensorDataset(inputs), 1, 0)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for rows in torch.tensor(list(sampler)).split(GLOBAL_BATCH):
            yield inputs[rows], targets[rows]


def _loads_too_soon(disks: Disks, error: LaunchError) -> Wrong | None:
    if error.kind != "exception" or not any(map(IN_TORCH_LOAD.search, error.tracebacks.values())):
        return None
    lines = str(error).replace(str(disks.folder), "...").splitlines()
    advice = "Who downloads on that rank's node, and does the rank wait for it?"
    return Wrong("a rank loads the data before its node has all of it.", str(disks), *lines, advice)


@exercise(
    world_sizes=(3, 4),
    hints=[
        "Go through `one_machine_main` line by line, and ask of each number and each `if`: is this "
        "about the job, or about the node? On one machine you can't tell.",
        "Five things need mending: where the ranks meet, who downloads, how the data is shared "
        "out, the size of a rank's batch, and who saves.",
        "Leave `MASTER_ADDR` alone. Use your `fetch_once`. The sampler's defaults are the global "
        "rank and the world size, and the world size also divides the batch. Global rank 0 saves.",
    ],
)
def cluster_main(trial: Trial) -> None:
    # Enough for every rank to fill even a batch that is far too large.
    size, width = GLOBAL_BATCH * trial.world_size, trial.randint(4, 7)
    inputs, targets = trial.randn(size, width), trial.randn(size, 3).argmax(1)
    inputs[:, 0] = torch.linspace(-1, 1, size)
    model = trial.seeded(nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 3)), shrink=2)
    alone = trained(model, _global_batches(inputs, targets), nn.CrossEntropyLoss(), LR)
    torch.save((inputs, targets), file := io.BytesIO())

    node_of = [rank * trial.nodes // trial.world_size for rank in trial.ranks]
    for stocked in ([], [0]):
        with temporary_disks(file.getvalue(), node_of, stocked) as disks:
            crashes = [partial(_loads_too_soon, disks)]
            run = trial.run(_main, model, disks, init=False, nodes=trial.nodes, crashes=crashes)
            _judge(disks, run.results, alone, size)
    if trial.world_size == ONE_RANK_WORLD_SIZE:
        with temporary_disks(file.getvalue(), [0], [0]) as disks:
            try:
                run = trial.run(_main, model, disks, init=False, world_size=1)
                _judge(disks, run.results, alone, size)
            except Wrong as wrong:
                raise wrong.amended(prefix="in a job of one rank, ") from None
    if trial.world_size == TORCHRUN_WORLD_SIZE:
        with temporary_disks(file.getvalue(), node_of, []) as disks:
            outcome = trial.torchrun(_main, model, disks, nodes=trial.nodes)
            _judge(disks, outcome.results, alone, size)


def _judge(disks: Disks, ranks: list[RankActions], alone: nn.Module, size: int) -> None:
    for rank, own in enumerate(ranks):
        if own.moved_master:
            raise Wrong(
                "it overwrites the launcher's MASTER_ADDR.",
                f"Rank {rank} put {own.moved_master!r} in its place. That works here, where the "
                "nodes are one machine. Where would a rank on a second machine look for the store?",
            )
    expect_no_spare_download(disks, [own.downloads for own in ranks])
    _judge_samples(disks, ranks, size)
    saved = [state for own in ranks for state in own.saved]
    expect(saved, "it never saves.", "No rank called save.")
    if len(saved) > 1:
        savers = name_ranks(rank for rank, own in enumerate(ranks) if own.saved)
        seen = f"save was called {len(saved)} times, by {savers}"
        seen += ", and all nodes share the storage that it writes to."
        raise Wrong("it saves more than once.", str(disks), seen)
    _judge_weights(saved[0], alone.state_dict(), ranks)
    if joined := [rank for rank, own in enumerate(ranks) if own.still_joined]:
        raise Wrong("it doesn't leave the group.", f"It still existed on {name_ranks(joined)}.")


def _judge_samples(disks: Disks, ranks: list[RankActions], size: int) -> None:
    uses = Counter(sample for own in ranks for batch in own.batches for sample in batch)
    expect(uses, "it doesn't train `model`.", "No rank ran a forward pass with gradients.")
    if len(uses) == size and set(uses.values()) == {EPOCHS}:
        return
    seen = f"{EPOCHS} epochs of {size} samples make {EPOCHS * size}. "
    seen += f"The ranks went through {uses.total()}, of which {len(uses)} were different."
    firsts = [set(own.batches[0]) if own.batches else set() for own in ranks]
    for rank, first in enumerate(firsts):
        if twins := [other for other in range(rank) if first & firsts[other]]:
            seen = f"Ranks {twins[0]} and {rank} began with the same samples. {seen}"
            raise Wrong("ranks repeat each other's work.", str(disks), seen)
    raise Wrong("it doesn't use each sample once in each epoch.", seen)


def _judge_weights(saved: Any, expected: dict[str, Tensor], ranks: list[RankActions]) -> None:
    if not isinstance(saved, dict) or saved.keys() != expected.keys():
        got = f"the keys {brief(list(saved))}" if isinstance(saved, dict) else brief(saved)
        raise Wrong("it must save the plain model's state dict.", f"save was given {got}.")
    for name, value in saved.items():
        if not isinstance(value, Tensor) or value.dtype != expected[name].dtype:
            seen = f"Under {name!r}, save was given {brief(value)}."
            raise Wrong("it must save the plain model's state dict.", seen)
    if all(close(saved[name], expected[name]) for name in expected):
        return
    sizes = [len(own.batches[0]) if own.batches else 0 for own in ranks]
    if sum(sizes) != GLOBAL_BATCH:
        seen = f"In the first step the ranks took {sizes} samples. How many ranks share a batch?"
        raise Wrong(f"the global batch isn't {GLOBAL_BATCH}.", seen)
    raise Wrong(
        "the saved weights aren't those of one process.",
        "The samples are shared out properly. Compare the rest with one_machine_main: the "
        "wrapper, set_epoch, the optimizer, and when it saves.",
    )
