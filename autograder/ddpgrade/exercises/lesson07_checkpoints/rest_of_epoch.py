"""`rest_of_epoch`: the batches that an interrupted epoch still owes, and nothing else."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from ddpgrade.exercises.lesson07_checkpoints.job import Batches, whole_epoch
from ddpgrade.kit import Answer, Trial, Wrong, exercise


class Numbered(Dataset[tuple[int, int]]):
    """Each item's input is its own index. `reads` counts the items that were asked for."""

    def __init__(self, size: int) -> None:
        self.size, self.reads = size, 0

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[int, int]:
        self.reads += 1
        return range(self.size)[index], 0


def _resume(
    answer: Answer, size: int, batch_size: int, epoch: int, done: int
) -> tuple[Batches | str, int, bool]:
    """The batches (or the type, if it's no DataLoader), the reads, and whether the RNG moved."""
    torch.manual_seed(1000 + dist.get_rank())
    torch.rand(1 + epoch + done)  # so that seeding it again counts as a change
    dataset, before = Numbered(size), torch.get_rng_state()
    loader = answer(dataset, batch_size, epoch, done)
    batches: Batches | str = type(loader).__name__
    if isinstance(loader, DataLoader):
        batches = [torch.as_tensor(inputs).reshape(-1).tolist() for inputs, _ in loader]
    return batches, dataset.reads, not torch.equal(before, torch.get_rng_state())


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
    if samples and samples == order[len(order) - len(samples) :]:
        return "it skips the wrong number of samples."
    return "these aren't the batches that DistributedSampler had left for this rank."


@exercise(
    hints=[
        "Skip indices, and not batches: `list(sampler)` gives a rank's whole epoch without "
        "loading anything. Set the epoch first.",
        "`done` batches used up how many indices? A `DataLoader` takes any list as its `sampler`.",
        "A loader draws a seed whenever a loop over it begins. It takes that from its `generator` "
        "if it has one, and from the global generator if it hasn't.",
    ],
)
def rest_of_epoch(trial: Trial) -> None:
    batch_size, steps = trial.randint(3, 5), trial.randint(5, 7)
    size = (batch_size * (steps - 1) + 2) * trial.world_size - 1  # padded, with a short last batch
    epoch = trial.randint(1, 9)
    places = [(0, 0), (epoch, 0), (epoch, 2), (0, 1), (epoch + 1, steps - 1), (epoch, steps)]
    cases = [(size, batch_size, *place) for place in places]
    cases.append((batch_size * steps * trial.world_size, batch_size, trial.randint(10, 999), 3))
    by_case = trial.run_each(_resume, cases, nodes=trial.nodes)
    for rank, rests in enumerate(zip(*by_case, strict=True)):
        for (size, _, epoch, done), (batches, reads, disturbed) in zip(cases, rests, strict=True):
            when = f"With epoch={epoch}, done={done} and batch_size={batch_size}, rank {rank}"
            if isinstance(batches, str):
                seen = f"{when} returned a value of type {batches}."
                raise Wrong("it must return a DataLoader.", seen)
            whole, first_epoch = (
                whole_epoch(size, batch_size, trial.world_size, rank, e) for e in (epoch, 0)
            )
            if batches != whole[done:]:
                raise Wrong(
                    _wrong_batches(batches, whole, first_epoch, done),
                    f"{when} of {trial.world_size}",
                    f"  got the samples  {batches}",
                    f"  and had left     {whole[done:]}",
                )
            if reads > (needed := len(_flat(whole[done:]))):
                raise Wrong(
                    "it loads samples only to throw them away.",
                    f"{when} read {reads} samples, for batches that hold {needed}.",
                )
            if disturbed:
                raise Wrong(
                    "it disturbs the global random generator.",
                    "The batches are right, but torch.get_rng_state() changed between the call and "
                    "the end of a loop over the loader.",
                )
