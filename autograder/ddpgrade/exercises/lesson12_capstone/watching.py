"""What runs in a rank: it calls the script, notes what that does, and kills it at a chosen moment.

The script builds its own model and optimizer, so it is watched through PyTorch's global hooks.
Python's audit events show opens, renames and removals. `torch.save` opens its file in C++, unseen,
so contents are noted too: whatever was never renamed into place was written there.
"""

import contextlib
import hashlib
import os
import pickle
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddpgrade.exercises.lesson12_capstone.original import PIXELS
from ddpgrade.kit import Answer
from ddpgrade.kit.training import flat

Version = tuple[str, str]  # a file's name, and a digest of its contents


class OptimizerStep(NamedTuple):
    """One `optimizer.step()`. Samples are indices into the training set."""

    samples: list[int]
    lr: float
    before: Tensor
    after: Tensor


@dataclass
class Writes:
    """What one rank did to the files at the top of the folder, and what it saw there."""

    opened: set[str] = field(default_factory=set)  # for writing
    removed: set[str] = field(default_factory=set)
    renamed: set[Version] = field(default_factory=set)  # the new name, and what was in the draft
    from_elsewhere: set[str] = field(default_factory=set)  # the draft was outside the folder
    seen: set[Version] = field(default_factory=set)


@dataclass
class ScriptHistory:
    """What one rank did, from its start until it returned or was killed."""

    steps: list[OptimizerStep] = field(default_factory=list)
    scored: dict[int, list[int]] = field(default_factory=dict)  # test samples, by steps taken
    writes: Writes = field(default_factory=Writes)
    in_group: bool = False  # when the script returned


class KillPoint(NamedTuple):
    """`rank` dies at the first such moment after `steps` steps. Its history goes to `note`."""

    rank: int
    moment: Literal["training", "evaluating", "about to write the log", "about to write model.pt"]
    steps: int
    note: Path

    def history(self) -> ScriptHistory:
        return pickle.loads(self.note.read_bytes())


def watch(script: Answer, args: Namespace, kill: KillPoint | None = None) -> ScriptHistory:
    watcher = _Watcher(args, kill)
    # A file with a relative path must reach neither the next start nor the student's folder.
    with contextlib.chdir(tempfile.mkdtemp(dir=args.out.parent)):
        script(args)
    watcher.history.in_group = dist.is_initialized()
    return watcher.history


class _Watcher:
    def __init__(self, args: Namespace, kill: KillPoint | None) -> None:
        self.history = ScriptHistory()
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
        self._folder = args.out.resolve()
        sys.addaudithook(self._audit)
        os.replace, os.rename = _forgiving(os.replace), _forgiving(os.rename)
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
                self.history.scored.setdefault(len(self.history.steps), []).append(index)
            elif part == "train" and torch.is_grad_enabled():
                self._samples.append(index)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._reach("training")
        self.history.writes.seen |= versions(self._folder)
        self._before = _weights(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        lr = float(optimizer.param_groups[0]["lr"])
        self.history.steps.append(
            OptimizerStep(self._samples, lr, self._before, _weights(optimizer))
        )
        self._samples = []

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        writes = self.history.writes
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            if name := self._name(args[0]):
                self._before_write(name)
                writes.opened.add(name)
        elif event == "os.rename" and (name := self._name(args[1])):
            self._before_write(name)
            draft = Path(os.fsdecode(args[0]))
            writes.renamed.add((name, _digest(draft)))
            if not draft.parent.resolve().is_relative_to(self._folder):
                writes.from_elsewhere.add(name)
        elif event == "os.remove" and (name := self._name(args[0])) and os.path.exists(args[0]):
            writes.removed.add(name)

    def _name(self, target: Any) -> str | None:
        if isinstance(target, int):  # a file that is open already
            return None
        path = Path(os.fsdecode(target))
        return path.name if path.parent.resolve() == self._folder else None

    def _before_write(self, name: str) -> None:
        if name == "log.json":
            self._reach("about to write the log")
        elif name == "model.pt":
            self._reach("about to write model.pt")

    def _reach(self, moment: str) -> None:
        if (
            self._kill
            and self._kill.moment == moment
            and len(self.history.steps) >= self._kill.steps
        ):
            self._kill.note.write_bytes(pickle.dumps(self.history))
            os.kill(os.getpid(), signal.SIGKILL)


def _weights(optimizer: Optimizer) -> Tensor:
    return flat(each for group in optimizer.param_groups for each in group["params"])


def versions(folder: Path) -> set[Version]:
    files = (path for path in folder.glob("*") if path.is_file() and not path.is_symlink())
    return {(path.name, digest) for path in files if (digest := _digest(path))}


def _digest(path: Path) -> str:
    """Empty for an empty file, such as a lock, and for a draft that has just been renamed."""
    with contextlib.suppress(OSError):
        if content := path.read_bytes():
            return hashlib.sha256(content).hexdigest()
    return ""


def _forgiving(rename: Callable[..., None]) -> Callable[..., None]:
    """Ranks that share one draft crash only when they happen to meet, and a grade can't hang on it.

    The attempt is on record, and costs the requirement that is about files.
    """

    def forgiving(draft: Any, target: Any, **options: Any) -> None:
        try:
            rename(draft, target, **options)
        except FileNotFoundError:
            if not os.path.exists(target):
                raise

    return forgiving
