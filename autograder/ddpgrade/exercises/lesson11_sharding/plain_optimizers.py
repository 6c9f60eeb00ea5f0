"""What SGD and AdamW do to a vector of weights in one process.

A process's first `torch.optim` optimizer costs it seconds of imports, and these cost nothing.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class PlainSGD:
    lr: float
    momentum: float
    weight_decay: float
    velocity: Any = 0

    def step(self, weights: Tensor, gradient: Tensor) -> Tensor:
        self.velocity = self.momentum * self.velocity + gradient + self.weight_decay * weights
        return weights - self.lr * self.velocity


@dataclass
class PlainAdamW:
    lr: float
    eps: float
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0
    steps: int = 0
    exp_avg: Any = 0
    exp_avg_sq: Any = 0

    def step(self, weights: Tensor, gradient: Tensor) -> Tensor:
        first, second = self.betas
        self.steps += 1
        self.exp_avg = first * self.exp_avg + (1 - first) * gradient
        self.exp_avg_sq = second * self.exp_avg_sq + (1 - second) * gradient.square()
        mean = self.exp_avg / (1 - first**self.steps)
        spread = (self.exp_avg_sq / (1 - second**self.steps)).sqrt()
        return weights * (1 - self.lr * self.weight_decay) - self.lr * mean / (spread + self.eps)
