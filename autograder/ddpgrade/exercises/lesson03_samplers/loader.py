"""A loader for training, judged by the batches that come out of it."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from ddpgrade.exercises.lesson03_samplers.oracle import shown
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.words import brief, listed

Batches = list[list[int]]


def _two_epochs(answer: Answer, size: int, batch_size: int) -> list[Batches] | Wrong:
    loader = answer(TensorDataset(torch.zeros(size, 2), torch.arange(size)), batch_size)
    if not isinstance(loader, DataLoader):
        what = "None" if loader is None else f"a {type(loader).__name__}"
        return Wrong("it must return a DataLoader.", f"It returned {what}.")
    if not hasattr(loader.sampler, "set_epoch"):
        return Wrong(
            "loader.sampler has no set_epoch.",
            f"It is a {type(loader.sampler).__name__}, which knows nothing of ranks or epochs. "
            "What did you pass as sampler=?",
        )
    epochs = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        batches = list(loader)
        for batch in batches:
            if not _is_batch(batch):
                return Wrong(
                    "the loader must yield batches of the dataset's items.",
                    f"The items are (input, label) pairs, and one batch was {brief(batch)}.",
                )
        epochs.append([labels.tolist() for _, labels in batches])
    return epochs


def _is_batch(batch: Any) -> bool:
    paired = isinstance(batch, list | tuple) and len(batch) == 2
    return paired and isinstance(batch[1], torch.Tensor) and batch[1].dim() == 1


def _load_each(answer: Answer, cases: list[tuple[int, int]]) -> list[list[Batches] | Wrong]:
    torch.manual_seed(9000 + dist.get_rank())
    return [_two_epochs(answer, *case) for case in cases]


def _explain(error: LaunchError) -> Wrong | None:
    if "mutually exclusive with shuffle" not in str(error):
        return None
    return Wrong(
        "the loader is given both a sampler and shuffle=True.",
        "DataLoader refuses that. Which of the two does the shuffling?",
    )


@exercise(
    hints=[
        "Two objects: a sampler that picks this rank's indices, and a loader that fetches them.",
        "DistributedSampler finds the rank and the world size itself, and its defaults shuffle "
        "and pad. Its seed must be the same on every rank.",
        "Give the DataLoader the dataset, the batch size as it is, and sampler=. Leave its own "
        "shuffle and drop_last alone.",
    ],
)
def make_loader(trial: Trial) -> None:
    ranks, batch_size = trial.world_size, trial.randint(4, 6)
    # One sample past a full step, where shards without padding differ in their step counts.
    cases = [(ranks * batch_size * 4 + 1, batch_size), (ranks * 24, 7)]
    by_rank = trial.run(_load_each, cases, explain=_explain).results
    for (size, batch_size), outcomes in zip(cases, zip(*by_rank, strict=True), strict=True):
        for outcome in outcomes:
            if isinstance(outcome, Wrong):
                raise outcome
        setting = f"With {size} samples, {ranks} ranks and batch_size={batch_size}"
        first, second = (
            _judge_epoch(setting, size, batch_size, batches)
            for batches in zip(*outcomes, strict=True)
        )
        for rank, (before, after) in enumerate(zip(first, second, strict=True)):
            # The last may be padding, which is out of order even without a shuffle.
            if after[:-1] == sorted(after[:-1]):
                raise Wrong("it doesn't shuffle.", f"{setting}, rank {rank} read {shown(after)}.")
            if before == after or (ranks > 1 and set(before) == set(after)):
                raise Wrong(
                    "the shards don't change with set_epoch.",
                    f"{setting}, rank {rank} read the same samples in epochs 0 and 1.",
                )


def _judge_epoch(
    setting: str, size: int, batch_size: int, by_rank: tuple[Batches, ...]
) -> list[list[int]]:
    """Each rank's samples, if together they make a sound epoch."""
    shards = [[sample for batch in batches for sample in batch] for batches in by_rank]
    for rank, batches in enumerate(by_rank):
        sizes = [len(batch) for batch in batches]
        if set(sizes[:-1]) - {batch_size} or max(sizes, default=0) > batch_size:
            raise Wrong(
                "the batches have the wrong size.",
                f"{setting}, rank {rank}'s batches held {shown(sizes)} samples.",
                "batch_size is what one rank takes in a step.",
            )
    steps = [len(batches) for batches in by_rank]
    if len(set(steps)) > 1:
        raise Wrong(
            "the ranks get different numbers of batches.",
            f"{setting}, they got {listed(steps)}. Training would hang.",
        )
    read = [sample for shard in shards for sample in shard]
    missing = sorted(set(range(size)) - set(read))
    if len(shards) > 1 and all(set(shard) == set(shards[0]) for shard in shards):
        raise Wrong(
            "every rank reads the same samples.",
            f"{setting}, each read the same {len(shards[0])}. Does the sampler know its rank?",
        )
    padding = math.ceil(size / len(shards)) * len(shards) - size
    if (repeats := len(read) - len(set(read))) > padding:
        raise Wrong(
            "the shards overlap by more than padding.",
            f"{setting}, {repeats} reads were repeats, where padding explains {padding}, and "
            f"{len(missing)} samples were never read.",
            "Do all ranks deal from the same shuffled list?",
        )
    if missing:
        raise Wrong(
            "some samples are never read.",
            f"{setting}, no rank read {shown(missing)}. Is something dropping them?",
        )
    return shards
