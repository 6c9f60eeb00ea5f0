"""`rest_of_epoch`: the batches that an interrupted epoch still owes, and nothing else."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from ddpgrade.kit import Answer, Trial, Wrong, exercise

Batches = list[list[int]]


class Numbered(Dataset[tuple[int, int]]):
    """Each item's input is its own index. `reads` lists the items that were asked for."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.reads: list[int] = []

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[int, int]:
        self.reads.append(int(index))
        return range(self.size)[index], 0


@dataclass(frozen=True)
class Rest:
    """One call of the student's function, and a loop over what it returned."""

    batches: Batches | str  # or what was there instead of a DataLoader of (inputs, labels)
    reads: list[int]
    disturbed_generator: bool


def whole_epoch(size: int, batch_size: int, world_size: int, rank: int, epoch: int) -> Batches:
    """What a rank's loader gives in an epoch that nothing interrupts."""
    sampler: DistributedSampler[Any] = DistributedSampler(Numbered(size), world_size, rank)
    sampler.set_epoch(epoch)
    return list(BatchSampler(sampler, batch_size, drop_last=False))


def _resume_at(
    answer: Answer, size: int, batch_size: int, places: list[tuple[int, int]]
) -> list[Rest]:
    torch.manual_seed(1000 + dist.get_rank())
    rests = []
    for epoch, done in places:
        torch.rand(1)  # so that seeding it again counts as a change
        dataset, before = Numbered(size), torch.get_rng_state()
        loader = answer(dataset, batch_size, epoch, done)
        batches: Batches | str = f"a value of type {type(loader).__name__}"
        if isinstance(loader, DataLoader):
            batches = [torch.as_tensor(inputs).reshape(-1).tolist() for inputs, _ in loader]
        rests.append(Rest(batches, dataset.reads, not torch.equal(before, torch.get_rng_state())))
    return rests


def _flat(batches: Batches) -> list[int]:
    return [index for batch in batches for index in batch]


def _wrong_batches(got: Batches, whole: Batches, first_epoch: Batches, done: int) -> str:
    samples, order = _flat(got), _flat(whole)
    if done and got == whole:
        return "it starts the epoch again."
    if got == first_epoch[done:]:
        return "the order is epoch 0's, whatever the epoch."
    if got == whole[done:-1]:
        return "it drops the short batch at the end."
    if samples == _flat(whole[done:]):
        return "the samples are right, but not the batches' sizes."
    if samples == order[done:]:
        return "it skips `done` samples, and not `done` batches."
    if samples == order[len(order) - len(samples) :]:
        return "it skips the wrong number of samples."
    return "these aren't the batches that DistributedSampler had left for this rank."


@exercise(
    hints=[
        "Skip indices, and not batches: `list(sampler)` gives a rank's whole epoch without "
        "loading anything. Set the epoch first.",
        "`done` batches used up how many indices? A DataLoader takes any list as its `sampler`.",
        "A loader draws a seed whenever a loop over it begins. It takes that from its `generator` "
        "if it has one, and from the global generator if it hasn't.",
    ],
)
def rest_of_epoch(trial: Trial) -> None:
    batch_size, steps = trial.randint(3, 5), trial.randint(5, 7)
    size = (batch_size * (steps - 1) + 2) * trial.world_size - 1  # padded, with a short last batch
    epoch = trial.randint(1, 9)
    places = [(0, 0), (epoch, 0), (epoch, 2), (0, 1), (epoch + 1, steps - 1), (epoch, steps)]
    run = trial.run(_resume_at, size, batch_size, places)
    for rank, rests in enumerate(run.results):
        for (epoch, done), rest in zip(places, rests, strict=True):
            when = f"With epoch={epoch}, done={done} and batch_size={batch_size}, rank {rank}"
            if isinstance(rest.batches, str):
                raise Wrong("it must return a DataLoader.", f"{when} returned {rest.batches}.")
            whole, first_epoch = (
                whole_epoch(size, batch_size, trial.world_size, rank, e) for e in (epoch, 0)
            )
            if rest.batches != whole[done:]:
                raise Wrong(
                    _wrong_batches(rest.batches, whole, first_epoch, done),
                    f"{when} of {trial.world_size}",
                    f"  got the samples  {rest.batches}",
                    f"  and had left     {whole[done:]}",
                )
            if len(rest.reads) > (needed := len(_flat(whole[done:]))):
                raise Wrong(
                    "it loads samples only to throw them away.",
                    f"{when} read {len(rest.reads)} samples, for batches that hold {needed}.",
                )
            if rest.disturbed_generator:
                raise Wrong(
                    "it disturbs the global random generator.",
                    "The batches are right, but torch.get_rng_state() changed between the call and "
                    "the end of a loop over the loader.",
                )
