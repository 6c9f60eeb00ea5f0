"""What this lesson's checks share: small models, their batches, and words for a hang."""

import torch
from torch import nn

from ddpgrade.kit import Trial
from ddpgrade.kit.crashes import LaunchError

Batch = tuple[torch.Tensor, torch.Tensor]

FEATURES = 3
ROWS = 8


def line(trial: Trial) -> nn.Linear:
    return trial.seeded(nn.Linear(FEATURES, 1), shrink=3)


def batch(trial: Trial) -> Batch:
    return trial.randn(ROWS, FEATURES), trial.randn(ROWS, 1)


def joined(batches: list[Batch]) -> Batch:
    inputs, targets = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(targets)


def odd_rank(by_rank: list[torch.Tensor]) -> int | None:
    """The first rank whose tensor is not rank 0's, if there is one."""
    return next((r for r, own in enumerate(by_rank) if not torch.equal(own, by_rank[0])), None)


def out_of_step(error: LaunchError) -> bool:
    """Whether the ranks took different paths, as opposed to passing one line different tensors."""
    sites = {row.site for row in error.diagnosis.evidence}
    return error.kind == "deadlock" or (error.kind == "mismatch" and len(sites) > 1)
