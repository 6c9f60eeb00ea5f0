"""What a wrapper is given to train, and the gradients that one process gets from it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpgrade.kit import Trial

GAIN = 1.5
LEARNING_RATE = 0.05
_FEATURES, _ROWS = 5, 4

Named = dict[str, Tensor]


class Awkward(nn.Module):
    """Frozen and tied weights, buffers of two dtypes, and layers declared out of order."""

    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(_FEATURES, width).requires_grad_(False)
        self.first = nn.Linear(width, width)
        self.third = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.tied = nn.Linear(width, width)
        self.tied.weight = self.first.weight
        self.head = nn.Linear(width, 3 * width + 1)
        self.register_buffer("shift", torch.zeros(width))
        self.head.register_buffer("seen", torch.tensor(0))

    def forward(self, inputs: Tensor, offset: Tensor, *, gain: float = 1.0) -> Tensor:
        hidden = self.frozen(inputs) + self.shift
        for layer in (self.first, self.second, self.third, self.tied):
            hidden = layer(hidden).tanh()
        return gain * self.head(hidden) + offset


class Step(NamedTuple):
    """Passes in `no_sync()` blocks, so many in each, and then one ordinary pass."""

    blocks: tuple[int, ...] = ()
    after_error: bool = False  # an exception has just left a `no_sync()` block


@dataclass(frozen=True)
class Task:
    models: list[Awkward]  # by rank, and different in every tensor
    steps: Sequence[Step]
    batches: list[list[list[tuple[Tensor, Tensor]]]]  # by step, rank and pass

    @property
    def gradients(self) -> list[Tensor]:
        """A tensor of each gradient's size."""
        return [p.detach() for p in self.models[0].parameters() if p.requires_grad]


def make_task(trial: Trial, steps: Sequence[Step] = (Step(),) * 4) -> Task:
    width, ranks = trial.randint(6, 9), range(trial.world_size)
    models = [Awkward(width) for _ in ranks]
    for rank, model in enumerate(models):
        for tensor in state_of(model).values():
            if tensor.is_floating_point():
                tensor.copy_(0.4 * trial.randn(*tensor.shape))
            else:
                tensor.fill_(100 + rank)

    def passes(step: Step) -> list[tuple[Tensor, Tensor]]:
        count = sum(step.blocks) + 1
        return [(trial.randn(_ROWS, _FEATURES), trial.randn(_ROWS, 1)) for _ in range(count)]

    return Task(models, steps, [[passes(step) for _ in ranks] for step in steps])


def state_of(model: nn.Module) -> Named:
    return {name: t.detach() for name, t in (*model.named_parameters(), *model.named_buffers())}


def loss_of(outputs: Tensor) -> Tensor:
    return outputs.square().mean()


@torch.enable_grad()
def local_gradients(task: Task) -> list[list[list[Named]]]:
    """By step, rank and pass: what one process gets, if it steps by the mean over the ranks."""
    model = copy.deepcopy(task.models[0])
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def gradient(batch: tuple[Tensor, Tensor]) -> Named:
        found = torch.autograd.grad(loss_of(model(*batch, gain=GAIN)), list(trained.values()))
        return dict(zip(trained, found, strict=True))

    steps = []
    for by_rank in task.batches:
        steps.append([[gradient(batch) for batch in batches] for batches in by_rank])
        for name, mean in mean_over_ranks(steps[-1]).items():
            trained[name].data -= LEARNING_RATE * mean
    return steps


def mean_over_ranks(by_rank: list[list[Named]]) -> Named:
    """Of each rank's sum over its passes."""
    every = [one for passes in by_rank for one in passes]
    return {
        name: torch.stack([one[name] for one in every]).sum(0) / len(by_rank) for name in every[0]
    }
