"""A small training job for the student's loop. In a rank, it notes each step and dies on cue."""

import os
import random
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DistributedSampler, TensorDataset

from ddpgrade.exercises.lesson07_checkpoints import killing
from ddpgrade.kit import Answer, Trial
from ddpgrade.kit.training import flat, gradient_of, one_thread, weights_of

Batches = list[list[int]]  # the indices of each batch's samples

_FEATURES, _HIDDEN, _CLASSES = 5, 24, 3
_MOMENTUM = 0.9
_CRITERION = nn.CrossEntropyLoss(label_smoothing=0.1)  # not the one that a loop would guess


def learning_rate(steps_done: int) -> float:
    """It depends on the scheduler's count alone, so the optimizer's state can't stand in for it."""
    return 1 / (10 + steps_done)


def seed_of(rank: int, seed: int) -> int:
    return 1000 * seed + rank


def seed_by_rank(seed: int) -> None:
    torch.manual_seed(seed_of(dist.get_rank(), seed))
    random.seed(seed_of(dist.get_rank(), seed))


def rng_state(raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def whole_epoch(size: int, batch_size: int, world_size: int, rank: int, epoch: int) -> Batches:
    """What a rank's loader gives in an epoch that nothing interrupts."""
    sampler = DistributedSampler[int](TensorDataset(torch.empty(size)), world_size, rank)
    sampler.set_epoch(epoch)
    return list(BatchSampler(sampler, batch_size, drop_last=False))


class TrainingJob(NamedTuple):
    inputs: Tensor
    targets: Tensor
    seed: int
    epochs: int
    batch_size: int
    save_every: int

    def batches(self, world_size: int, rank: int) -> Batches:
        """The samples of each step of the whole run."""
        shape = len(self.inputs), self.batch_size, world_size, rank
        return [batch for epoch in range(self.epochs) for batch in whole_epoch(*shape, epoch)]


class Kill(NamedTuple):
    """The last rank dies in this step, counted from 1, or else rank 0 in the save after it."""

    step: int
    in_save: bool = False

    def __str__(self) -> str:
        if self.in_save:
            return f"Rank 0 was killed halfway through the save after step {self.step}"
        return f"The last rank was killed during step {self.step}"


class StepStart(NamedTuple):
    """How things stood on one rank when a forward pass began. Tensors would be slow to send."""

    samples: list[int]
    weights: list[float]
    momentum: list[float]
    lr: float
    torch_state: bytes
    python_draw: float  # the next number from `random`, which stands for its state


class LoopHistory(NamedTuple):
    """What one rank did, from a fresh start until the student's function returned."""

    steps: list[StepStart]
    weights: Tensor
    saved_after: list[int]  # steps since that start; only rank 0 looks


def make_job(trial: Trial) -> TrainingJob:
    # An epoch is one step longer than three saves, so saves fall at every place in it. Only the
    # last epoch but one ends with a save.
    save_every, batch_size = 2 + (trial.world_size + trial.seed + 1) % 2, trial.randint(3, 5)
    size = (3 * save_every * batch_size + 2) * trial.world_size - 1
    inputs, targets = trial.randn(size, _FEATURES), trial.randn(size, _CLASSES).argmax(1)
    seed = trial.randint(1, 999_999)
    return TrainingJob(inputs, targets, seed, save_every + 1, batch_size, save_every)


class Noisy(nn.Module):
    """A model that draws from both global generators in each forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(_FEATURES, _HIDDEN), nn.Linear(_HIDDEN, _CLASSES)
        self.dropout = nn.Dropout(0.3)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.with_noise(inputs, random.random())

    def with_noise(self, inputs: Tensor, draw: float) -> Tensor:
        return self.head(self.dropout(self.body(inputs * (0.5 + draw)).tanh()))


def _note(job: TrainingJob, model: Noisy, optimizer: torch.optim.SGD, inputs: Tensor) -> StepStart:
    momentum = flat(
        optimizer.state.get(p, {}).get("momentum_buffer", torch.zeros_like(p))
        for p in model.parameters()
    )
    samples = (inputs[:, None] - job.inputs).norm(dim=2).argmin(1).tolist()
    lr, torch_state = optimizer.param_groups[0]["lr"], torch.get_rng_state().numpy().tobytes()
    python_state, draw = random.getstate(), random.random()
    random.setstate(python_state)
    return StepStart(samples, weights_of(model).tolist(), momentum.tolist(), lr, torch_state, draw)


def train(answer: Answer, job: TrainingJob, path: Path, kill: Kill | None = None) -> LoopHistory:
    """Start as a script would, whatever is at `path`, and hand over to the student's loop."""
    seed_by_rank(job.seed)
    model = DistributedDataParallel(Noisy())
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate(0), momentum=_MOMENTUM)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 10 * learning_rate(n))
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # A resumed process doesn't know its step, but each step has samples of its own.
    fatal_samples = job.batches(world_size, rank)[kill.step - 1] if kill else None
    steps: list[StepStart] = []
    files: list[bytes] = []  # what was at `path` when each step began

    def before_forward(module: Noisy, arguments: tuple[Tensor, ...]) -> None:
        if rank == 0:
            files.append(path.read_bytes() if path.exists() else b"")
        steps.append(_note(job, module, optimizer, arguments[0]))
        if kill and steps[-1].samples == fatal_samples:
            if kill.in_save and rank == 0:
                killing.die_after_writing(path.stat().st_size // 2)
            elif not kill.in_save and rank == world_size - 1:
                killing.die()

    model.module.register_forward_pre_hook(before_forward)
    args = SimpleNamespace(
        path=path, epochs=job.epochs, batch_size=job.batch_size, save_every=job.save_every
    )
    dataset = TensorDataset(job.inputs, job.targets)
    answer(model, optimizer, scheduler, _CRITERION, dataset, args)
    saved_after = [step for step in range(1, len(files)) if files[step] != files[step - 1]]
    return LoopHistory(steps, weights_of(model), saved_after)


def train_straight(answer: Answer, job: TrainingJob, path: Path) -> LoopHistory:
    killing.let_only_rank_0_write()
    return train(answer, job, path)


def train_as_script(answer: Answer, job: TrainingJob, path: Path, kills: list[Kill]) -> LoopHistory:
    """Under torchrun: each start meets the next of the `kills`, until none is left."""
    dist.init_process_group("gloo")
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    history = train(answer, job, path, next(iter(kills[restarts:]), None))
    dist.barrier()  # a rank that left early would break its peers' connections
    dist.destroy_process_group()
    return history


@one_thread()
@torch.enable_grad()
def plain_weights(job: TrainingJob, histories: list[LoopHistory]) -> Tensor:
    """The last weights of one process that has the samples and random numbers of all the ranks.

    It applies SGD's momentum by hand, since a process's first optimizer costs seconds of imports.
    """
    torch.default_generator.manual_seed(seed_of(0, job.seed))  # DDP copies rank 0's weights
    model, momentum = Noisy(), torch.zeros(())
    by_rank = [
        zip(own.steps, job.batches(len(histories), rank), strict=False)
        for rank, own in enumerate(histories)
    ]
    for index, shares in enumerate(zip(*by_rank, strict=False)):
        model.zero_grad()
        for step, batch in shares:
            torch.set_rng_state(rng_state(step.torch_state))
            outputs = model.with_noise(job.inputs[batch], step.python_draw)
            _CRITERION(outputs, job.targets[batch]).backward()
        momentum = _MOMENTUM * momentum + gradient_of(model) / len(histories)
        weights = weights_of(model) - learning_rate(index) * momentum
        nn.utils.vector_to_parameters(weights, model.parameters())
    return weights_of(model)
