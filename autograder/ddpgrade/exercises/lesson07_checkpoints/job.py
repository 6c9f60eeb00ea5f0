"""A small training job for the student's loop: it notes every step, and dies on cue."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from ddpgrade.exercises.lesson07_checkpoints import killing
from ddpgrade.exercises.lesson07_checkpoints.generators import seed_by_rank
from ddpgrade.exercises.lesson07_checkpoints.position import whole_epoch
from ddpgrade.kit import Answer, Trial, mine
from ddpgrade.kit.training import flat, weights_of

_FEATURES, _HIDDEN, _CLASSES = 5, 24, 3


@dataclass(frozen=True)
class Job:
    inputs: Tensor
    targets: Tensor
    seed: int
    epochs: int
    batch_size: int
    save_every: int

    def batches(self, world_size: int, rank: int) -> list[list[int]]:
        """The samples of each step of the whole run."""
        shape = len(self.inputs), self.batch_size, world_size, rank
        return [batch for epoch in range(self.epochs) for batch in whole_epoch(*shape, epoch)]


@dataclass(frozen=True)
class Kill:
    """The last rank dies in this step, counted from 1, or else rank 0 in the save after it."""

    step: int
    in_save: bool = False

    def __str__(self) -> str:
        if self.in_save:
            return f"Rank 0 was killed halfway through the save after step {self.step}"
        return f"The last rank was killed during step {self.step}"


@dataclass(frozen=True)
class Step:
    """How things stood on one rank when a forward pass began."""

    samples: list[int]
    weights: Tensor
    momentum: Tensor
    lr: float
    torch_state: Tensor
    python_state: tuple[Any, ...]


@dataclass(frozen=True)
class History:
    """One rank's life, from a fresh start until the student's function returned."""

    steps: list[Step]
    weights: Tensor
    saved_after: Sequence[int] = ()  # steps of this life, as rank 0 saw when the next one began


def make_job(trial: Trial) -> Job:
    # An epoch is one step longer than three saves, so saves fall at every place in it. Only the
    # last epoch but one ends with a save.
    save_every, batch_size = 2 + (trial.world_size + trial.seed + 1) % 2, trial.randint(3, 5)
    size = (3 * save_every * batch_size + 2) * trial.world_size - 1
    inputs, targets = trial.randn(size, _FEATURES), trial.randn(size, _CLASSES).argmax(1)
    return Job(inputs, targets, trial.seed, save_every + 1, batch_size, save_every)


class Noisy(nn.Module):
    """It draws from both global generators in each forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(_FEATURES, _HIDDEN), nn.Linear(_HIDDEN, _CLASSES)
        self.dropout = nn.Dropout(0.3)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.dropout(self.body(inputs * random.uniform(0.5, 1.5)).tanh()))


def _build(job: Job) -> tuple[nn.Module, torch.optim.SGD, Any]:
    seed_by_rank(job.seed)
    model = DistributedDataParallel(Noisy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    # Its rate depends on its own count alone, so the optimizer's state can't stand in for it.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 10 / (10 + step))
    return model, optimizer, scheduler


def _note(job: Job, model: nn.Module, optimizer: torch.optim.SGD, inputs: Tensor) -> Step:
    momentum = [
        optimizer.state.get(p, {}).get("momentum_buffer", torch.zeros_like(p))
        for p in model.parameters()
    ]
    return Step(
        samples=(inputs[:, None] - job.inputs).norm(dim=2).argmin(1).tolist(),
        weights=weights_of(model),
        momentum=flat(momentum),
        lr=optimizer.param_groups[0]["lr"],
        torch_state=torch.get_rng_state(),
        python_state=random.getstate(),
    )


def train(answer: Answer, job: Job, path: Path, kill: Kill | None = None) -> History:
    """Start as a script would, whatever is at `path`, and hand over to the student's loop."""
    model, optimizer, scheduler = _build(job)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # A resumed process doesn't know its step, but each step has samples of its own.
    fatal_samples = job.batches(world_size, rank)[kill.step - 1] if kill else None
    steps: list[Step] = []
    files: list[bytes] = []  # what was at `path` when each step began

    def before_forward(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if rank == 0:
            files.append(path.read_bytes() if path.exists() else b"")
        steps.append(_note(job, model, optimizer, arguments[0]))
        if kill and steps[-1].samples == fatal_samples:
            if kill.in_save and rank == 0:
                killing.die_after_writing(path.stat().st_size // 2)
            elif not kill.in_save and rank == world_size - 1:
                killing.die()

    model.get_submodule("module").register_forward_pre_hook(before_forward)
    args = SimpleNamespace(
        path=path, epochs=job.epochs, batch_size=job.batch_size, save_every=job.save_every
    )
    dataset = TensorDataset(job.inputs, job.targets)
    answer(model, optimizer, scheduler, nn.CrossEntropyLoss(), dataset, args)
    saved_after = [step for step in range(1, len(files)) if files[step] != files[step - 1]]
    return History(steps, weights_of(model), saved_after)


def train_straight(answer: Answer, job: Job, path: Path) -> History:
    killing.let_only_rank_0_write()
    return train(answer, job, path)


def train_plainly(job: Job, histories: list[History]) -> History:
    """A loop with no checkpoints, given the random numbers that each step of `histories` had."""
    history = mine(histories)
    model, optimizer, scheduler = _build(job)
    steps = []
    batches = job.batches(dist.get_world_size(), dist.get_rank())
    for number, batch in enumerate(batches):
        if number < len(history.steps):
            torch.set_rng_state(history.steps[number].torch_state)
            random.setstate(history.steps[number].python_state)
        steps.append(_note(job, model, optimizer, job.inputs[batch]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(job.inputs[batch]), job.targets[batch]).backward()
        optimizer.step()
        scheduler.step()
    return History(steps, weights_of(model))


def train_as_script(answer: Answer, job: Job, path: Path, kills: list[Kill]) -> History:
    """Under torchrun: each start meets the next of the `kills`, until none is left."""
    dist.init_process_group("gloo")
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    history = train(answer, job, path, next(iter(kills[restarts:]), None))
    dist.barrier()  # a rank that left early would break its peers' connections
    dist.destroy_process_group()
    return history
