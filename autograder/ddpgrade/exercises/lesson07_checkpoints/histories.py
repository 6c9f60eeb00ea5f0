"""Where two runs part ways. The first difference is the cause, and later ones follow from it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from ddpgrade.exercises.lesson07_checkpoints.job import History, Job, Kill, Step
from ddpgrade.kit import Wrong
from ddpgrade.kit.expect import close


def require_plain_training(got: Sequence[History], plain: Sequence[History]) -> None:
    """With no interruption, the student's loop must train as the plain one does."""
    when = "With no checkpoint and no kill"
    for rank, (own, wanted) in enumerate(zip(got, plain, strict=True)):
        for number, (step, other) in enumerate(zip(own.steps, wanted.steps, strict=False), 1):
            if step.samples != other.samples:
                raise Wrong(
                    "it doesn't train on the plain loop's batches.",
                    f"{when}, step {number} on rank {rank} had the samples {step.samples}, and "
                    f"not {other.samples}. Epochs count from 0.",
                )
            if not close(step.lr, other.lr):
                raise Wrong(
                    "it doesn't follow the schedule.",
                    f"{when}, step {number} had the learning rate {step.lr:.4f}, and not "
                    f"{other.lr:.4f}. The scheduler steps once after each optimizer step.",
                )
        if len(own.steps) != len(wanted.steps):
            raise Wrong(
                "it takes the wrong number of steps.",
                f"{when}, rank {rank} took {len(own.steps)}, and not {len(wanted.steps)}.",
            )
        if not close(own.weights, wanted.weights):
            raise Wrong(
                "it doesn't train as the plain loop does.",
                f"{when}, the batches and learning rates were right, but not the last weights.",
                "Check zero_grad, backward and step, and that the forward pass uses the wrapper.",
            )
    steps = [step for own in got for step in own.steps]
    torch_states = {step.torch_state.numpy().tobytes() for step in steps}
    if min(len(torch_states), len({step.python_state for step in steps})) < len(steps):
        raise Wrong(
            "it uses the same random numbers more than once.",
            f"{when}, two ranks or two steps began with a generator in the same state.",
            "They would drop the same units. Does something seed the generators again?",
        )


def require_saves_on_time(rank_0: History, job: Job) -> None:
    """Further saves do no harm, but none that is due may be missing."""
    due = range(job.save_every, len(rank_0.steps), job.save_every)
    if missed := [step for step in due if step not in rank_0.saved_after]:
        raise Wrong(
            "it saves after the wrong steps.",
            f"With save_every={job.save_every} and no kill, it didn't save after step {missed[0]}. "
            f"Its first saves came after steps {list(rank_0.saved_after[:4])}.",
            "Steps count from 1, over the whole run.",
        )


def require_resumed(
    got: Sequence[History], straight: Sequence[History], job: Job, kill: Kill
) -> None:
    """After `kill`, a new start must go on from the last save just as the straight run did."""
    story = f"{kill}, and the job was started again."
    saved = _steps_restored(got, straight, job, kill, story)
    story += f" It had the weights of step {saved}."
    for index in range(min(len(got[0].steps), len(straight[0].steps) - saved)):
        steps = [own.steps[index] for own in got if index < len(own.steps)]
        for rank, step in enumerate(steps):
            if index and _skips_ahead(step, straight[rank], saved + index, job):
                raise Wrong(
                    "it skips batches in a later epoch too.",
                    story,
                    f"It went on rightly until step {saved + index}, the last of an epoch, and "
                    "then left out the start of the next.",
                )
            if found := _difference(step, rank, straight, saved + index):
                raise Wrong(found[0], story, *found[1:])
    for own, wanted in zip(got, straight, strict=True):
        if saved + len(own.steps) != len(wanted.steps):
            raise Wrong(
                "the resumed run doesn't stop where the straight run does.",
                story,
                f"It went on to step {saved + len(own.steps)}, and not to {len(wanted.steps)}.",
            )
        if not close(own.weights, wanted.weights):
            raise Wrong("the resumed run ends with other weights than the straight run.", story)


def _steps_restored(
    got: Sequence[History], straight: Sequence[History], job: Job, kill: Kill, story: str
) -> int:
    """After how many steps the straight run had the weights that this one began with."""
    if not all(own.steps for own in got):
        raise Wrong("the resumed run doesn't train.", story, "It returned without taking a step.")
    first = [own.steps[0].weights for own in got]
    if not all(close(weights, first[0]) for weights in first):
        raise Wrong(
            "the ranks resume with different weights.",
            story,
            "DDP copies rank 0's weights when it is built, and never again. Who reads the file?",
        )
    matches = (n for n, step in enumerate(straight[0].steps) if close(step.weights, first[0]))
    saved = next(matches, None)
    if not saved:
        had = (
            "the first step's weights" if saved == 0 else "weights that the straight run never had"
        )
        raise Wrong("the model's weights aren't restored.", story, f"It began with {had}.")
    due = (kill.step - 1) // job.save_every * job.save_every
    if saved < due:
        raise Wrong(
            "it doesn't save as often as `save_every` says.",
            story,
            f"It went back to step {saved}. With save_every={job.save_every}, and steps counted "
            f"over the whole run, there was a save due after step {due}.",
        )
    return saved


def _skips_ahead(step: Step, straight: History, index: int, job: Job) -> bool:
    """Whether an epoch begins at `index`, and `step` has one of its later batches."""
    length = len(straight.steps) // job.epochs
    later = straight.steps[index + 1 : index + length]
    return index % length == 0 and any(step.samples == other.samples for other in later)


def _difference(step: Step, rank: int, straight: Sequence[History], index: int) -> list[str]:
    """The mistake and its evidence, if `step` isn't the straight run's step at `index`."""
    wanted, where = straight[rank].steps[index], f"In step {index + 1}, rank {rank}"
    if not close(step.momentum, wanted.momentum):
        had = "other momentum than" if step.momentum.any() else "no momentum, unlike"
        return ["the optimizer's state isn't restored.", f"{where} had {had} the straight run."]
    if step.samples != wanted.samples:
        earlier = [other.samples for other in straight[rank].steps]
        whose = (
            f"the batch of step {earlier.index(step.samples) + 1}"
            if step.samples in earlier
            else "a batch that the straight run never had"
        )
        return [
            "the sampler's position isn't restored.",
            f"{where} trained on {whose}: the samples {step.samples}, and not {wanted.samples}.",
        ]
    if not close(step.lr, wanted.lr):
        return [
            "the scheduler's state isn't restored.",
            f"{where} had the learning rate {step.lr:.4f}, and not {wanted.lr:.4f}.",
            "Is the scheduler in the checkpoint, and had it taken its step by then?",
        ]
    if not torch.equal(step.torch_state, wanted.torch_state):
        if rank and torch.equal(step.torch_state, straight[0].steps[index].torch_state):
            return [
                "every rank resumes with rank 0's RNG state.",
                f"{where} drew the numbers that rank 0 drew in the straight run, and not its own.",
            ]
        if _one_loader_apart(step.torch_state, wanted.torch_state):
            return [
                "a DataLoader puts the RNG state out of step.",
                f"{where} had PyTorch's generator exactly one loader's seed away from where the "
                "straight run had it.",
                "A loop over a loader begins with a draw, and the two runs don't begin the same "
                "loops.",
            ]
        return [
            "the RNG state isn't restored.",
            f"{where} drew other numbers from PyTorch's generator than in the straight run.",
        ]
    if step.python_state != wanted.python_state:
        return [
            "only PyTorch's RNG state is restored.",
            f"{where} drew other numbers from Python's `random` than in the straight run.",
        ]
    return []


def _one_loader_apart(a: Tensor, b: Tensor) -> bool:
    def after_a_loader(state: Tensor) -> Tensor:
        generator = torch.Generator().set_state(state)
        iter(DataLoader(TensorDataset(torch.zeros(1)), generator=generator))
        return generator.get_state()

    return torch.equal(after_a_loader(a), b) or torch.equal(after_a_loader(b), a)
