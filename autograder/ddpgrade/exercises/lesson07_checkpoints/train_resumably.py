"""`train_resumably`: a job that is killed again and again must end as if it never had been."""

import shutil
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from ddpgrade.exercises.lesson07_checkpoints import killing
from ddpgrade.exercises.lesson07_checkpoints.job import (
    Kill,
    LoopHistory,
    StepStart,
    TrainingJob,
    learning_rate,
    make_job,
    plain_weights,
    rng_state,
    train,
    train_as_script,
    train_straight,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, hangs
from ddpgrade.kit.expect import close, expect
from ddplab.trace.events import DDP_ORIGINS

Histories = list[LoopHistory]  # by rank

_TORCHRUN_WORLD_SIZE = 2  # the last stage runs at this size alone


def _only_rank_0_leaves_ddp(error: LaunchError) -> bool:
    """Whether rank 0 is in a collective of the student's, and the others in one of DDP's."""
    calls = error.diagnosis.calls
    own = [call.rank for call in calls if call.origin not in DDP_ORIGINS]
    return own == [0] and len(calls) == len(error.ranks)


SAVING_ALONE = Crash(
    [hangs, _only_rank_0_leaves_ddp],
    "rank 0 calls a collective that the other ranks skip.",
    "Is the save under an `if` on the rank? Only the writing is for rank 0 alone.",
)
OUT_OF_STEP = Crash(
    hangs,
    "after a restart, the ranks don't keep in step.",
    "It runs well from the beginning. Does every rank learn where the checkpoint was made?",
)


@exercise(
    world_sizes=(3, _TORCHRUN_WORLD_SIZE),
    hints=[
        "Make one dict from the model, the optimizer, the scheduler and `RngStates()`. Saving is "
        "then a loop over `state_dict()`, and loading a loop over `load_state_dict()`.",
        "Keep one counter, `step`, over the whole run, and save it too. With the number of batches "
        "in a whole epoch, `divmod` turns it into the two numbers that `rest_of_epoch` needs.",
        "Only the first epoch after a restart has batches to skip. Save at the very end of a "
        "step, when the scheduler and the counter have moved on.",
        "Every rank builds the checkpoint, since `RngStates.state_dict` is a collective. Every "
        "rank calls `save_atomically`, and every rank loads.",
    ],
)
def train_resumably(trial: Trial) -> None:
    killing.require_signals()
    job = make_job(trial)
    with tempfile.TemporaryDirectory(prefix="ddplab-") as folder:
        crashes = [killing.OTHER_WRITER, SAVING_ALONE]
        path, nodes = _new_path(folder), trial.nodes
        straight = trial.run(train_straight, job, path, nodes=nodes, crashes=crashes).results
        _require_plain_training(straight, job)

        # One job meets all the kills. After each, a copy of its checkpoint is run to the end.
        path = _new_path(folder)
        for kill in _kills(job):
            killed = trial.run_until_killed(train, job, path, kill, nodes=nodes)
            seen = f"It never {'saved after' if kill.in_save else 'took'} step {kill.step}."
            expect(killed, "a resumed run leaves out steps or saves.", seen)
            _require_whole(path, kill)
            copy = shutil.copyfile(path, _new_path(folder))
            resumed = trial.run(train, job, copy, nodes=nodes, crashes=[OUT_OF_STEP])
            _require_resumed(resumed.results, straight, job, kill)
        _require_saves_on_time(straight[0], job)

        if trial.world_size == _TORCHRUN_WORLD_SIZE:
            kills, path = _kills(job)[:2], _new_path(folder)
            outcome = trial.torchrun(train_as_script, job, path, kills, max_restarts=len(kills))
            expect(
                outcome.restarts == len(kills),
                "under torchrun, it doesn't reach every step and save.",
                f"The job should have been killed {len(kills)} times, and was {outcome.restarts}.",
            )
            _require_resumed(outcome.results, straight, job, kills[-1])


def _kills(job: TrainingJob) -> list[Kill]:
    """Each falls a whole step or more after a save, when rank 0 is sure to have finished it."""
    every = job.save_every
    return [
        Kill(4 * every + 2),  # back to the middle of the second epoch
        Kill(6 * every, in_save=True),  # back to a save that a resumed run made in that epoch
        Kill(every * (3 * every + 1) + 2),  # back to the very end of an epoch
    ]


def _new_path(folder: str) -> Path:
    return Path(tempfile.mkdtemp(dir=folder), "latest.pt")


def _require_whole(path: Path, kill: Kill) -> None:
    try:
        torch.load(path, weights_only=True)
    except Exception:  # a cut file raises any of several kinds
        if kill.in_save:
            raise Wrong(
                "a kill in the middle of a save destroys the last checkpoint.",
                f"{kill}. That left nothing at `args.path` that could be loaded.",
            ) from None
        if not path.exists():
            raise Wrong(
                "there is no checkpoint to resume from.",
                f"{kill}, and there was no file at `args.path`.",
            ) from None
        raise Wrong(
            "torch.load refuses the checkpoint.",
            "It accepts tensors, numbers, strings and plain containers of them. Save state dicts, "
            "and not the objects that they come from.",
        ) from None


def _require_plain_training(got: Histories, job: TrainingJob) -> None:
    """With no interruption, the student's loop must train as one without checkpoints does."""
    when, weights = "With no checkpoint and no kill", plain_weights(job, got)
    for rank, own in enumerate(got):
        expect(own.steps, "it doesn't train `model`.", f"Rank {rank} never ran a forward pass.")
        batches = job.batches(len(got), rank)
        for number, (step, batch) in enumerate(zip(own.steps, batches, strict=False), 1):
            if step.samples != batch:
                raise Wrong(
                    "it doesn't train on the plain loop's batches.",
                    f"{when}, step {number} on rank {rank} had the samples {step.samples}, and "
                    f"not {batch}. Epochs count from 0.",
                )
            if not close(step.lr, lr := learning_rate(number - 1)):
                raise Wrong(
                    "it doesn't follow the schedule.",
                    f"{when}, step {number} had the learning rate {step.lr:.4f}, and not "
                    f"{lr:.4f}. The scheduler steps once after each optimizer step.",
                )
        seen = f"{when}, rank {rank} took {len(own.steps)}, and not {len(batches)}."
        expect(len(own.steps) == len(batches), "it takes the wrong number of steps.", seen)
        if not close(own.weights, weights):
            raise Wrong(
                "it doesn't train as the plain loop does.",
                f"{when}, the batches and learning rates were right, but not the last weights.",
                "Check zero_grad, the criterion, backward and step, and that the forward pass uses "
                "the wrapper.",
            )
    steps = [step for own in got for step in own.steps]
    torch_states = {step.torch_state for step in steps}
    if min(len(torch_states), len({step.python_draw for step in steps})) < len(steps):
        raise Wrong(
            "it uses the same random numbers more than once.",
            f"{when}, two ranks or two steps began with a generator in the same state.",
            "They would drop the same units. Does something seed the generators again?",
        )


def _require_saves_on_time(rank_0: LoopHistory, job: TrainingJob) -> None:
    """Further saves do no harm, but none that is due may be missing."""
    due = range(job.save_every, len(rank_0.steps), job.save_every)
    if missed := [step for step in due if step not in rank_0.saved_after]:
        raise Wrong(
            "it saves after the wrong steps.",
            f"With save_every={job.save_every} and no kill, it didn't save after step {missed[0]}. "
            f"Its first saves came after steps {list(rank_0.saved_after[:4])}.",
            "Steps count from 1, over the whole run.",
        )


def _require_resumed(got: Histories, straight: Histories, job: TrainingJob, kill: Kill) -> None:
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
            if wrong := _difference(step, rank, straight, saved + index):
                raise wrong.amended(before=[story])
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
    got: Histories, straight: Histories, job: TrainingJob, kill: Kill, story: str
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


def _skips_ahead(step: StepStart, straight: LoopHistory, index: int, job: TrainingJob) -> bool:
    """Whether an epoch begins at `index`, and `step` has one of its later batches."""
    length = len(straight.steps) // job.epochs
    later = straight.steps[index + 1 : index + length]
    return index % length == 0 and any(step.samples == other.samples for other in later)


def _difference(step: StepStart, rank: int, straight: Histories, index: int) -> Wrong | None:
    """How `step` first differs from the straight run's at `index`. The rest follows from that."""
    wanted, where = straight[rank].steps[index], f"In step {index + 1}, rank {rank}"
    if not close(step.momentum, wanted.momentum):
        had = "other momentum than" if any(step.momentum) else "no momentum, unlike"
        seen = f"{where} had {had} the straight run."
        return Wrong("the optimizer's state isn't restored.", seen)
    if step.samples != wanted.samples:
        earlier = [other.samples for other in straight[rank].steps]
        whose = (
            f"the batch of step {earlier.index(step.samples) + 1}"
            if step.samples in earlier
            else "a batch that the straight run never had"
        )
        return Wrong(
            "the sampler's position isn't restored.",
            f"{where} trained on {whose}: the samples {step.samples}, and not {wanted.samples}.",
        )
    if not close(step.lr, wanted.lr):
        return Wrong(
            "the scheduler's state isn't restored.",
            f"{where} had the learning rate {step.lr:.4f}, and not {wanted.lr:.4f}.",
            "Is the scheduler in the checkpoint, and had it taken its step by then?",
        )
    if step.torch_state != wanted.torch_state:
        if rank and step.torch_state == straight[0].steps[index].torch_state:
            return Wrong(
                "every rank resumes with rank 0's RNG state.",
                f"{where} drew the numbers that rank 0 drew in the straight run, and not its own.",
            )
        own, right = step.torch_state, wanted.torch_state
        if _after_a_loader(own) == right or _after_a_loader(right) == own:
            return Wrong(
                "a DataLoader puts the RNG state out of step.",
                f"{where} had PyTorch's generator exactly one loader's seed away from where the "
                "straight run had it.",
                "A loop over a loader begins with a draw, and the two runs don't begin the same "
                "loops.",
            )
        return Wrong(
            "the RNG state isn't restored.",
            f"{where} drew other numbers from PyTorch's generator than in the straight run.",
        )
    if step.python_draw != wanted.python_draw:
        return Wrong(
            "only PyTorch's RNG state is restored.",
            f"{where} drew other numbers from Python's `random` than in the straight run.",
        )
    return None


def _after_a_loader(state: bytes) -> bytes:
    generator = torch.Generator().set_state(rng_state(state))
    iter(DataLoader(TensorDataset(torch.zeros(1)), generator=generator))
    return generator.get_state().numpy().tobytes()
