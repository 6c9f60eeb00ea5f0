"""The models and datasets that evaluation is tried on, and what one process makes of them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import Dataset

from ddpgrade.kit import Answer, Trial, Wrong
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.words import counted

AnyCase = TypeVar("AnyCase")


@dataclass(frozen=True)
class Forward:
    """One call of the model, in a rank."""

    samples: int
    training: bool
    with_gradients: bool


# Not kept on the model, so that the calls of a copy count too.
_forwards: list[Forward] = []


class Classifier(nn.Module):
    """A model with dropout that notes how it is called."""

    def __init__(self, trial: Trial, features: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(trial.randn(features, 16))
        self.dropout = nn.Dropout(0.5)
        self.scores = nn.Parameter(trial.randn(16, classes) / 2)

    def compute(self, inputs: torch.Tensor, dropout: nn.Module) -> torch.Tensor:
        hidden: torch.Tensor = dropout(torch.tanh(inputs @ self.hidden))
        return hidden @ self.scores

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        samples = inputs.numel() // len(self.hidden)
        _forwards.append(Forward(samples, self.dropout.training, torch.is_grad_enabled()))
        return self.compute(inputs, self.dropout)


class Items(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """No more than any dataset offers: a length, and one item for an index."""

    def __init__(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        self._items = list(zip(inputs, labels, strict=True))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(index, slice | list | range):
            raise TypeError("a dataset takes one index at a time. Use a sampler or a Subset.")
        return self._items[operator.index(index)]


@dataclass(frozen=True)
class Case:
    """`outputs` are one process's, in eval mode."""

    model: Classifier
    dataset: Items
    batch_size: int
    outputs: torch.Tensor
    labels: torch.Tensor

    def describe(self, world_size: int) -> str:
        return f"With {counted(len(self.dataset), 'sample')} on {counted(world_size, 'rank')}"


@dataclass(frozen=True)
class Outcome:
    """What one rank did with one case."""

    result: Any
    forwards: list[Forward]
    mode_kept: bool


def make_case(trial: Trial, size: int, batch_size: int, training: bool = True) -> Case:
    features, classes = trial.randint(3, 6), trial.randint(3, 6)
    model = Classifier(trial, features, classes).train(training)
    inputs = trial.randn(size, features)
    outputs = model.compute(inputs, nn.Identity()).detach()
    # Mixed hits and misses, starting with a hit, so that padding moves the accuracy.
    missed = trial.randn(size) > 0
    missed[-1], missed[0] = True, False
    labels = (outputs.argmax(dim=1) + missed) % classes
    return Case(model, Items(inputs, labels), batch_size, outputs, labels)


def dataset_sizes(trial: Trial) -> list[int]:
    """The most padding, the least, and none. No shard is a whole number of batches of 4."""
    rounds = 4 * trial.randint(1, 2) + 1
    return [rounds * trial.world_size + extra for extra in (1, trial.world_size - 1, 0)]


def small_sizes(trial: Trial) -> list[int]:
    """Sizes that leave some rank without a sample."""
    return sorted({1, trial.world_size - 1}) if trial.world_size > 1 else []


def evaluate_each(answer: Answer, cases: Sequence[Case]) -> list[Outcome]:
    outcomes = []
    for case in cases:
        _forwards.clear()
        training = case.model.training
        result = answer(case.model, case.dataset, case.batch_size)
        if isinstance(result, torch.Tensor):
            result = result.detach()
        mode_kept = all(layer.training == training for layer in case.model.modules())
        outcomes.append(Outcome(result, list(_forwards), mode_kept))
    return outcomes


def require_eval_mode(outcomes: Sequence[Outcome]) -> None:
    for rank, outcome in enumerate(outcomes):
        if any(forward.training and forward.samples for forward in outcome.forwards):
            raise Wrong(
                "the model runs in training mode.",
                f"On rank {rank} its dropout was on, so the outputs are partly random.",
                "Switching gradients off doesn't change the mode.",
            )


def require_shared_work(case: Case, outcomes: Sequence[Outcome]) -> None:
    share = math.ceil(len(case.dataset) / len(outcomes))
    for rank, outcome in enumerate(outcomes):
        if (done := sum(forward.samples for forward in outcome.forwards)) > share:
            probed = "A sample that is run only to learn the output's shape counts too."
            raise Wrong(
                "a rank does more than its share.",
                f"{case.describe(len(outcomes))}, a share is at most {share}. "
                f"Rank {rank} ran the model on {done}.",
                *([probed] if done == share + 1 else []),
            )


def require_small_batches(case: Case, outcomes: Sequence[Outcome]) -> None:
    for rank, outcome in enumerate(outcomes):
        largest = max((forward.samples for forward in outcome.forwards), default=0)
        if largest > case.batch_size:
            raise Wrong(
                "a batch is too large.",
                f"batch_size is {case.batch_size}, "
                f"and rank {rank} gave the model {largest} at once.",
            )


def judge_cases(
    trial: Trial,
    probe: Callable[[Answer, Sequence[AnyCase]], Sequence[Any]],
    judge: Callable[[AnyCase, Sequence[Any]], None],
    usual: Sequence[AnyCase],
    sparse: Sequence[AnyCase],
    sparse_mistake: str,
    explain: Callable[[LaunchError], Wrong | None] | None = None,
) -> None:
    """Judge what `probe` returns for each case. In the `sparse` ones some rank has nothing."""

    def judge_all(cases: Sequence[AnyCase], by_rank: Sequence[Sequence[Any]]) -> None:
        for case, results in zip(cases, zip(*by_rank, strict=True), strict=True):
            judge(case, results)

    try:
        run = trial.run(probe, [*usual, *sparse], explain=explain)
    except Wrong as failure:
        failed = trial.last_run
        if not sparse or not failed or not failed.diagnosis or failed.diagnosis.kind == "timeout":
            raise
        # A failed launch doesn't say which case it was in. A second one, of the usual cases, does.
        judge_all(usual, trial.run(probe, usual, explain=explain).results)
        trial.last_run = failed
        raise Wrong(sparse_mistake, *failure.evidence) from None
    judge_all([*usual, *sparse], run.results)
