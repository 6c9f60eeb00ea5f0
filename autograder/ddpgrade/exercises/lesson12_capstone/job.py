"""A small training job on some of the digits, and what a run of it leaves behind."""

import io
import json
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpgrade.exercises.lesson12_capstone.original import make_model, model_with, one_process
from ddpgrade.exercises.lesson12_capstone.watching import (
    OptimizerStep,
    ScriptHistory,
    Version,
    versions,
    watch,
)
from ddpgrade.kit import Trial, Wrong
from ddpgrade.kit.expect import expect
from ddpgrade.kit.training import gradient_of, one_thread, weights_of
from ddpgrade.kit.words import brief
from ddplab import launch
from ddplab.data import digits

EPOCHS = 3
STEPS_IN_EPOCH = 9
SAVE_EVERY = 3  # so an epoch has room for two kills, and ends on a checkpoint
SAVE_SELDOM = 6  # doesn't divide an epoch, so the log gets ahead of the checkpoint
ONE_OFF_WORLD_SIZE = 3  # the cases that needn't be repeated run at this size alone
SCORES = ("train_loss", "test_loss", "accuracy")


class FinishedRun(NamedTuple):
    """A run that came to its end: what each rank did and printed, and what is in `args.out`."""

    histories: list[ScriptHistory]
    output: list[str]
    left: set[Version]
    contents: dict[str, bytes]  # of log.json and model.pt

    @property
    def steps(self) -> list[OptimizerStep]:
        """Rank 0's steps."""
        return self.histories[0].steps

    def log(self) -> list[dict[str, Any]]:
        """The log, which must have the form that the one-process script gives it."""
        try:
            log = json.loads(self.contents["log.json"])
        except KeyError:
            raise Wrong("it leaves no log.", "There is no log.json in `args.out`.") from None
        except ValueError as error:
            seen = f"{error}. Who writes it, and how?"
            raise Wrong("log.json is not valid JSON.", seen) from None
        keys, numbers = ("epoch", *SCORES), (int, float)
        for entry in log if isinstance(log, list) else [None]:
            if not isinstance(entry, dict) or any(type(entry.get(k)) not in numbers for k in keys):
                raise Wrong(
                    "log.json has another form than the script's.",
                    f"It should be a list of dicts with the numbers {', '.join(keys)}.",
                    f"It holds {brief(log)}.",
                )
        epochs = [entry["epoch"] for entry in log]
        seen = f"After {EPOCHS} epochs, log.json has entries for epochs {epochs}."
        expect(epochs == list(range(1, EPOCHS + 1)), "the log doesn't have each epoch once.", seen)
        return log

    def model(self) -> dict[str, Tensor]:
        expect(
            "model.pt" in self.contents,
            "it leaves no model.",
            "There is no model.pt in `args.out`.",
        )
        try:
            state = torch.load(io.BytesIO(self.contents["model.pt"]), weights_only=True)
        except Exception as error:
            seen = f"`torch.load` raises {type(error).__name__}."
            raise Wrong("model.pt can't be loaded.", seen, "It should hold a state dict.") from None
        if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
            raise Wrong("model.pt holds no state dict.", f"It holds {brief(state)}.")
        return state


def finished_run(histories: list[ScriptHistory], output: list[str], out: Path) -> FinishedRun:
    """Read the folder `out` and remove it, so that a later run can neither copy nor change it."""
    files = (out / name for name in ("log.json", "model.pt"))
    contents = {file.name: file.read_bytes() for file in files if file.is_file()}
    links = tuple(f"{link}/" for history in histories for link in history.links)
    left = {(name, digest) for name, digest in versions(out) if not f"{name}/".startswith(links)}
    shutil.rmtree(out, ignore_errors=True)
    return FinishedRun(histories, output, left, contents)


class SmallJob(NamedTuple):
    """The data and options that the script gets, and a scratch folder for its runs."""

    trial: Trial
    scratch: Path
    data: dict[str, tuple[Tensor, ...]]
    options: dict[str, Any]

    def args(self, run: str) -> Namespace:
        """Each run has a folder of its own, which doesn't exist at first."""
        torch.save(self.data, self.scratch / "digits.pt")
        return Namespace(data=self.scratch / "digits.pt", out=self.scratch / run, **self.options)

    def run(self, name: str = "undisturbed", one_rank: bool = False) -> FinishedRun:
        args = self.args(name)
        ranks, nodes = (1, 1) if one_rank else (self.trial.world_size, self.trial.nodes)
        run = self.trial.run(watch, args, init=False, world_size=ranks, nodes=nodes)
        for rank, (history, calls) in enumerate(zip(run.results, run.trace, strict=True)):
            _require_teamwork(rank, history, len(calls), ranks)
        _require_learning(run.results, *self.data["train"])
        return finished_run(run.results, run.output, args.out)

    def alone(self) -> FinishedRun:
        args = self.args("alone")
        run = launch(watch, one_process, args, world_size=1, init=False, quiet=True)
        return finished_run(run.results, run.output, args.out)


@contextmanager
def small_job(trial: Trial) -> Iterator[SmallJob]:
    """Whole batches that divide among the ranks, and a test set with one sample left over.

    So one rank has a batch more to score than the others, for either size of batch.
    """
    batch_size = trial.world_size * trial.randint(3, 5)
    sizes = {"train": STEPS_IN_EPOCH * batch_size, "test": trial.world_size * batch_size + 1}
    data = {}
    for (part, size), whole in zip(sizes.items(), digits(), strict=True):
        data[part] = whole[torch.randperm(len(whole), generator=trial.generator)[:size]]
    options = {
        "epochs": EPOCHS,
        "batch_size": batch_size,
        "lr": trial.randint(11, 19) / 100,
        "seed": trial.randint(1, 999),
        "save_every": SAVE_EVERY,
    }
    with tempfile.TemporaryDirectory(prefix="ddplab-", ignore_cleanup_errors=True) as scratch:
        yield SmallJob(trial, Path(scratch), data, options)


def _require_teamwork(rank: int, history: ScriptHistory, collectives: int, world_size: int) -> None:
    expect(history.steps, "it doesn't train.", f"Rank {rank} never called `optimizer.step()`.")
    if collectives < len(history.steps) and world_size > 1:
        raise Wrong(
            "the ranks don't train together.",
            f"Rank {rank} took {len(history.steps)} steps and made {collectives} collectives, so "
            "it didn't share each gradient. Every requirement starts from one model, under DDP.",
            "Is the model wrapped, and does each step call the wrapper and `backward()`?",
        )
    expected = len(weights_of(make_model()))
    if (found := len(history.steps[0].before)) != expected:
        raise Wrong(
            "it trains another model than the script's.",
            f"The optimizer holds {found} weights, and `make_model()` has {expected}.",
        )


@one_thread()
@torch.enable_grad()
def _require_learning(histories: list[ScriptHistory], images: Tensor, labels: Tensor) -> None:
    """The first step's gradient must come from the job's data, as some mix of the ranks' own.

    Which mix is right is for the first requirement alone to say.
    """
    own = []
    for step in (history.steps[0] for history in histories):
        model = model_with(step.before).requires_grad_()
        outputs = model(images[step.samples])
        F.cross_entropy(outputs, labels[step.samples], reduction="sum").backward()
        own.append(gradient_of(model))
    mixes = torch.stack(own, dim=1).double().nan_to_num(0, 0, 0)
    unmix = torch.linalg.pinv(mixes)
    for rank, history in enumerate(histories):
        gradient = torch.as_tensor(history.first_gradient).double()
        if not (gradient - mixes @ (unmix @ gradient)).norm() < 0.05 * gradient.norm():
            raise Wrong(
                "it doesn't train on the script's loss.",
                f"In the first step, rank {rank}'s gradient wasn't that of the cross-entropy of "
                "`make_model()` on the samples of `args.data` that the ranks had read.",
                "Compare the data, the loss and the order of zero_grad, backward and step.",
            )


def distance(a: Tensor, b: Tensor) -> float:
    """The largest difference between two sets of weights; infinite if one is not a number."""
    return (a - b).abs().nan_to_num(torch.inf).max().item()


def same_weights(a: Tensor, b: Tensor) -> bool:
    return distance(a, b) < 1e-4
