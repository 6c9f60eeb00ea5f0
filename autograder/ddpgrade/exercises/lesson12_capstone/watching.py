"""What runs in a rank: it calls the script, notes what that does, and kills it at a chosen moment.

The script builds its own model and optimizer, so it is watched through PyTorch's global hooks.
Python's audit events show opens, renames and removals. `torch.save` opens its file in C++, unseen,
so contents are noted too: whatever was never renamed into place was written there.
"""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddpgrade.exercises.lesson12_capstone.original import PIXELS
from ddpgrade.kit import Answer, plain_data
from ddpgrade.kit.aliases import rebind
from ddpgrade.kit.crashes import SIGKILL
from ddpgrade.kit.training import flat
from ddplab.instrument.patching import patch

Version = tuple[str, str]  # a file's path within the folder, and a digest of its contents
Moment = Literal[
    "training",
    "evaluating",
    "about to write the log",
    "about to write model.pt",
    "between the writes of two files",
]


class OptimizerStep(NamedTuple):
    """One `optimizer.step()`. Samples are indices into the training set."""

    samples: list[int]
    lr: float
    before: Tensor
    after: Tensor


@dataclass
class Writes:
    """What one rank did to the files in the folder, and what it saw there."""

    opened: set[str] = field(default_factory=set)  # for writing
    removed: set[str] = field(default_factory=set)
    renamed: set[Version] = field(default_factory=set)  # the new name, and what was in the draft
    from_elsewhere: set[str] = field(default_factory=set)  # the draft was outside the folder
    seen: set[Version] = field(default_factory=set)
    finished: dict[int, set[str]] = field(default_factory=dict)  # no drafts; by steps taken


@dataclass
class ScriptHistory:
    """What one rank did, from its start until it returned or was killed."""

    steps: list[OptimizerStep] = field(default_factory=list)
    scored: dict[int, list[int]] = field(default_factory=dict)  # test samples, by steps taken
    writes: Writes = field(default_factory=Writes)
    first_gradient: Tensor | None = None
    logged: list[int] = field(default_factory=list)  # entries in log.json, during each step
    links: list[str] = field(default_factory=list)  # at the end; a copy of the folder has none
    in_group: bool = False  # when the script returned


class KillPoint(NamedTuple):
    """`rank` dies at the first such moment after `steps` steps. Its history goes to `note`.

    With no `rank`, any rank that gets there dies. Given `files`, that is when one of them has been
    written, and the rank comes to write another.
    """

    rank: int | None
    moment: Moment
    steps: int
    note: Path
    files: frozenset[str] = frozenset()

    def victim(self) -> tuple[int, ScriptHistory]:
        """The rank that died, and what it had done."""
        rank, history = plain_data.decode(self.note.read_bytes())
        return rank, history


def watch(script: Answer, args: Namespace, kill: KillPoint | None = None) -> ScriptHistory:
    watcher = _Watcher(args, kill)
    # A file with a relative path must reach neither the next start nor the student's folder.
    with contextlib.chdir(tempfile.mkdtemp(dir=args.out.parent)):
        script(args)
    watcher.history.in_group = dist.is_initialized()
    watcher.history.links = [name for name, path in _inside(args.out).items() if path.is_symlink()]
    return watcher.history


class _Watcher:
    def __init__(self, args: Namespace, kill: KillPoint | None) -> None:
        self.history = ScriptHistory()
        self._rank = int(os.environ["RANK"])
        # A note means that this is the restart, which is left in peace.
        mine = kill and kill.rank in (self._rank, None) and not kill.note.exists()
        self._kill = kill if mine else None
        self._known = {
            tuple(image): (part, index)
            for part, (images, _) in torch.load(args.data).items()
            for index, image in enumerate(images.tolist())
        }
        self._samples: list[int] = []
        self._before = torch.empty(0)
        self._folder = args.out.resolve()
        # Windows can't replace a file that is open, so there our looks and the script's renames
        # take turns.
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if sys.platform == "win32":
            self._turn = FileLock(self._folder.with_name("turn.lock"))
        sys.addaudithook(self._audit)
        os.replace, os.rename = self._renaming(os.replace), self._renaming(os.rename)
        patch("torch:save", self._saving)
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
        with self._turn:
            self.history.writes.seen |= versions(self._folder)
            self.history.logged.append(_entries(self._folder / "log.json"))
        self._before = flat(_parameters(optimizer))
        if not self.history.steps:
            self.history.first_gradient = flat(
                torch.zeros_like(p) if p.grad is None else p.grad for p in _parameters(optimizer)
            )

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        lr = float(optimizer.param_groups[0]["lr"])
        self.history.steps.append(
            OptimizerStep(self._samples, lr, self._before, flat(_parameters(optimizer)))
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
            writes.renamed |= {(f"{name}/{file}", digest) for file, digest in versions(draft)}
            if not draft.parent.resolve().is_relative_to(self._folder):
                writes.from_elsewhere.add(name)
        elif event == "os.remove" and (name := self._name(args[0])) and os.path.exists(args[0]):
            writes.removed.add(name)

    def _renaming(self, rename: Callable[..., None]) -> Callable[..., None]:
        """Ranks that share one draft crash only when they happen to meet, so that is forgiven.

        The attempt is on record, and costs the requirement that is about files.
        """

        def renaming(draft: Any, target: Any, **options: Any) -> None:
            try:
                with self._writing(target), self._turn:
                    rename(draft, target, **options)
            except FileNotFoundError:
                if not os.path.exists(target):
                    raise
            self._finished().discard(self._name(draft))

        return rebind(rename, renaming)

    def _saving(self, save: Callable[..., None]) -> Callable[..., None]:
        def saving(obj: Any, f: Any, *args: Any, **options: Any) -> None:
            with self._writing(f):
                save(obj, f, *args, **options)

        return rebind(save, saving)

    def _finished(self) -> set[str]:
        return self.history.writes.finished.setdefault(len(self.history.steps), set())

    @contextlib.contextmanager
    def _writing(self, target: Any) -> Iterator[None]:
        """Around a call that gives a file its new contents."""
        kill = self._kill
        if name := self._name(target):
            self._finished().add(name)
        if not (kill and name in kill.files and len(self.history.steps) >= kill.steps):
            yield
            return
        first = kill.note.with_suffix(".first")
        with FileLock(kill.note.with_suffix(".lock")):  # whichever rank is faster, one file is new
            if first.exists() and first.read_bytes() != os.fsencode(name):
                self._die(kill)
            first.write_bytes(os.fsencode(name))
            yield

    def _name(self, target: Any) -> str:
        """A file's path within the folder. Empty if it is elsewhere, or is open already."""
        if not isinstance(target, str | bytes | os.PathLike):
            return ""
        path = Path(os.fsdecode(target))
        path = path.parent.resolve() / path.name
        return path.relative_to(self._folder).as_posix() if self._folder in path.parents else ""

    def _before_write(self, name: str) -> None:
        if name == "log.json":
            self._reach("about to write the log")
        elif name == "model.pt":
            self._reach("about to write model.pt")

    def _reach(self, moment: Moment) -> None:
        if (
            self._kill
            and self._kill.moment == moment
            and len(self.history.steps) >= self._kill.steps
        ):
            self._die(self._kill)

    def _die(self, kill: KillPoint) -> None:
        draft = kill.note.with_suffix(f".{self._rank}")  # several ranks may be dying
        draft.write_bytes(plain_data.encode((self._rank, self.history)))
        draft.replace(kill.note)
        os.kill(os.getpid(), SIGKILL)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _entries(log: Path) -> int:
    try:
        return len(json.loads(log.read_bytes()))
    except (OSError, ValueError, TypeError):
        return 0


def _inside(folder: Path) -> dict[str, Path]:
    """Its files and folders, by their paths within it."""
    paths = (Path(at, name) for at, folders, files in os.walk(folder) for name in folders + files)
    return {path.relative_to(folder).as_posix(): path for path in paths}


def versions(folder: Path) -> set[Version]:
    return {(name, digest) for name, path in _inside(folder).items() if (digest := _digest(path))}


def _digest(path: Path) -> str:
    """Empty for a folder, an empty file such as a lock, and a draft that has just been renamed."""
    with contextlib.suppress(OSError):
        if content := path.read_bytes():
            return hashlib.sha256(content).hexdigest()
    return ""
