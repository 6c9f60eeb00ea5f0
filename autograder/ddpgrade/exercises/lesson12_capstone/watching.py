"""In a rank: run the script, note what it does, and kill it at a chosen moment.

The script builds its own model and optimizer, so it is watched through PyTorch's global hooks.
"""

import os
import pickle
import signal
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddpgrade.exercises.lesson12_capstone.folder import FolderWatch, Writes
from ddpgrade.exercises.lesson12_capstone.original import PIXELS
from ddpgrade.kit.training import flat

Script = Callable[[Namespace], Any]


@dataclass(frozen=True)
class Step:
    """One `optimizer.step()`. Samples are indices into the training set."""

    samples: list[int]
    lr: float
    before: Tensor
    after: Tensor


@dataclass
class Life:
    """One rank, from its start to its return or its death."""

    steps: list[Step] = field(default_factory=list)
    scored: dict[int, list[int]] = field(default_factory=dict)  # test samples, by steps taken
    writes: Writes = field(default_factory=Writes)
    in_group: bool = False  # when the script returned


@dataclass(frozen=True)
class Kill:
    """`rank` dies at the first such moment after `steps` steps, and leaves its life in `note`."""

    rank: int
    moment: Literal["training", "evaluating", "about to write the log", "about to write model.pt"]
    steps: int
    note: Path

    def life(self) -> Life:
        return pickle.loads(self.note.read_bytes())


def watch(script: Script, args: Namespace, kill: Kill | None = None) -> Life:
    watcher = _Watcher(args, kill)
    # A file with a relative path must reach neither the next start nor the student's folder.
    home = Path.cwd()
    os.chdir(tempfile.mkdtemp(dir=args.out.parent))
    try:
        script(args)
    finally:
        os.chdir(home)
    watcher.life.in_group = dist.is_initialized()
    return watcher.life


class _Watcher:
    def __init__(self, args: Namespace, kill: Kill | None) -> None:
        self.life = Life()
        # A note means that this is the restart, which is left in peace.
        mine = kill and kill.rank == int(os.environ["RANK"]) and not kill.note.exists()
        self._kill = kill if mine else None
        self._known = {
            tuple(image): (part, index)
            for part, (images, _) in torch.load(args.data).items()
            for index, image in enumerate(images.tolist())
        }
        self._samples: list[int] = []
        self._before = torch.empty(0)
        self._folder = FolderWatch(args.out, self.life.writes, self._before_write)
        register_module_forward_pre_hook(self._before_forward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _before_forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not (isinstance(module, nn.Linear) and module.in_features == PIXELS and inputs):
            return
        for image in inputs[0].reshape(-1, PIXELS).tolist():
            part, index = self._known.get(tuple(image), ("", 0))
            if part == "test":
                self._reach("evaluating")
                self.life.scored.setdefault(len(self.life.steps), []).append(index)
            elif part == "train" and torch.is_grad_enabled():
                self._samples.append(index)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._reach("training")
        self._folder.look()
        self._before = _weights(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        lr = float(optimizer.param_groups[0]["lr"])
        self.life.steps.append(Step(self._samples, lr, self._before, _weights(optimizer)))
        self._samples = []

    def _before_write(self, name: str) -> None:
        if name == "log.json":
            self._reach("about to write the log")
        elif name == "model.pt":
            self._reach("about to write model.pt")

    def _reach(self, moment: str) -> None:
        if self._kill and self._kill.moment == moment and len(self.life.steps) >= self._kill.steps:
            self._kill.note.write_bytes(pickle.dumps(self.life))
            os.kill(os.getpid(), signal.SIGKILL)


def _weights(optimizer: Optimizer) -> Tensor:
    return flat(each for group in optimizer.param_groups for each in group["params"])
