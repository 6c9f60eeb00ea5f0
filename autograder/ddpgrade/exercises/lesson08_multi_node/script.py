"""A script that was written for one machine, on several: launched first, then under torchrun."""

import copy
import io
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ddpgrade.exercises.lesson08_multi_node.disks import Disks, Download, disks, judge_downloads
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import brief, name_ranks

State = dict[str, torch.Tensor]

_GLOBAL_BATCH, _EPOCHS, _LEARNING_RATE = 48, 3, 0.2
_UNDER_TORCHRUN = 4  # the world size at which two real agents run it too
_IN_TORCH_LOAD = re.compile(r'serialization\.py", line \d+, in load$', re.MULTILINE)


@dataclass
class _Seen:
    """What one rank did. A sample is known by its first feature."""

    downloads: int = 0
    batches: list[list[float]] = field(default_factory=list)
    saved: list[Any] = field(default_factory=list)
    moved_master: str | None = None
    still_joined: bool = False


def _main(answer: Answer, model: nn.Module, cluster: Disks) -> _Seen:
    seen, download = _Seen(), Download(cluster.content)
    if cluster.stocked:  # under its other name, so that writing either one over it shows
        os.environ["MASTER_ADDR"] = "localhost"
    master = os.environ["MASTER_ADDR"]

    def note(module: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            seen.batches.append(args[0][:, 0].tolist())

    model.register_forward_pre_hook(note)
    path = cluster.path(int(os.environ["GROUP_RANK"]))
    answer(model, path, download, lambda state: seen.saved.append(copy.deepcopy(state)))
    seen.downloads, seen.still_joined = download.calls, dist.is_initialized()
    if os.environ.get("MASTER_ADDR", master) != master:
        seen.moved_master = os.environ["MASTER_ADDR"]
    return seen


def _one_process(model: nn.Module, data: TensorDataset) -> State:
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE)
    order: DistributedSampler = DistributedSampler(data, num_replicas=1, rank=0)
    for epoch in range(_EPOCHS):
        order.set_epoch(epoch)
        for rows in DataLoader(data, _GLOBAL_BATCH, sampler=order, generator=torch.Generator()):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(rows[0]), rows[1]).backward()
            optimizer.step()
    return model.state_dict()


def _explain(cluster: Disks, error: LaunchError) -> Wrong | None:
    lines = str(error).splitlines()
    if error.kind == "exception" and any(map(_IN_TORCH_LOAD.search, error.tracebacks.values())):
        return Wrong(
            "a rank loads the data before its node has all of it.",
            str(cluster),
            *(line.replace(str(cluster.folder), "...") for line in lines),
            "Who downloads on that rank's node, and does the rank wait for it?",
        )
    return None


@exercise(
    world_sizes=(3, 4),
    hints=[
        "Go through one_machine_main line by line, and ask of each number and each `if`: is this "
        "about the job, or about the node? On one machine you can't tell.",
        "Five things need mending: where the ranks meet, who downloads, how the data is shared "
        "out, the size of a rank's batch, and who saves.",
        "Leave MASTER_ADDR alone. Use your fetch_once. The sampler's defaults are the global "
        "rank and the world size, and the world size also divides the batch. Global rank 0 saves.",
    ],
)
def cluster_main(trial: Trial) -> None:
    # Enough for every rank to fill even a batch that is far too large.
    size, width = _GLOBAL_BATCH * trial.world_size, trial.randint(4, 7)
    inputs = trial.randn(size, width)
    inputs[:, 0] = torch.linspace(-1, 1, size)
    data = TensorDataset(inputs, trial.randn(size, 3).argmax(1))
    model = trial.seeded(nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 3)), shrink=2)
    file = io.BytesIO()
    torch.save(data.tensors, file)
    judge = partial(_judge, size=size, expected=_one_process(model, data))

    node_of = [rank * trial.nodes // trial.world_size for rank in range(trial.world_size)]
    for stocked in ([], [0]):
        with disks(file.getvalue(), node_of, stocked) as cluster:
            explain = partial(_explain, cluster)
            run = trial.run(_main, model, cluster, init=False, nodes=trial.nodes, explain=explain)
            judge(cluster, run.results)
    if trial.world_size == _UNDER_TORCHRUN:
        with disks(file.getvalue(), node_of, []) as cluster:
            judge(cluster, trial.torchrun(_main, model, cluster, nodes=trial.nodes).results)


def _judge(cluster: Disks, ranks: Sequence[_Seen], size: int, expected: State) -> None:
    for rank, seen in enumerate(ranks):
        if seen.moved_master:
            raise Wrong(
                "it overwrites the launcher's MASTER_ADDR.",
                f"Rank {rank} set it to {seen.moved_master!r}. That works here, where the nodes "
                "are one machine. Where would a rank on a second machine look for the store?",
            )
    judge_downloads(cluster, [seen.downloads for seen in ranks])
    _judge_samples(cluster, ranks, size)
    savers = [rank for rank, seen in enumerate(ranks) if seen.saved]
    saved = [state for seen in ranks for state in seen.saved]
    if not saved:
        raise Wrong("it never saves.", "No rank called save.")
    if len(saved) > 1:
        raise Wrong(
            "it saves more than once.",
            str(cluster),
            f"save was called {len(saved)} times, by {name_ranks(savers)}, and all nodes share "
            "the storage that it writes to.",
        )
    _judge_weights(saved[0], expected, ranks)
    if joined := [rank for rank, seen in enumerate(ranks) if seen.still_joined]:
        raise Wrong("it doesn't leave the group.", f"It still existed on {name_ranks(joined)}.")


def _judge_samples(cluster: Disks, ranks: Sequence[_Seen], size: int) -> None:
    uses = Counter(sample for seen in ranks for batch in seen.batches for sample in batch)
    if not uses:
        raise Wrong("it doesn't train `model`.", "No rank ran a forward pass with gradients.")
    if len(uses) == size and set(uses.values()) == {_EPOCHS}:
        return
    evidence = (
        f"{_EPOCHS} epochs of {size} samples make {_EPOCHS * size}. The ranks went through "
        f"{uses.total()}, of which {len(uses)} were different."
    )
    firsts = [set(seen.batches[0]) if seen.batches else set() for seen in ranks]
    for rank, first in enumerate(firsts):
        if twins := [other for other in range(rank) if first & firsts[other]]:
            raise Wrong(
                "ranks repeat each other's work.",
                str(cluster),
                f"Ranks {twins[0]} and {rank} began with the same samples. {evidence}",
            )
    raise Wrong("it doesn't use each sample once in each epoch.", evidence)


def _judge_weights(saved: Any, expected: State, ranks: Sequence[_Seen]) -> None:
    if not isinstance(saved, dict) or saved.keys() != expected.keys():
        got = f"the keys {brief(list(saved))}" if isinstance(saved, dict) else type(saved).__name__
        raise Wrong("it must save the plain model's state dict.", f"save was given {got}.")
    if all(close(saved[name], expected[name]) for name in expected):
        return
    sizes = [len(seen.batches[0]) if seen.batches else 0 for seen in ranks]
    if sum(sizes) != _GLOBAL_BATCH:
        raise Wrong(
            f"the global batch is {sum(sizes)}, not {_GLOBAL_BATCH}.",
            f"In the first step the ranks took {sizes} samples. How many ranks share a batch?",
        )
    raise Wrong(
        "the saved weights aren't those of one process.",
        "The samples are shared out properly. Compare the rest with one_machine_main: the "
        "wrapper, set_epoch, the optimizer, and when it saves.",
    )
