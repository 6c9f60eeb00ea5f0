"""`train_resumably`: a job that is killed again and again must end as if it never had been."""

import shutil
import tempfile
from pathlib import Path

import torch

from ddpgrade.exercises.lesson07_checkpoints import killing
from ddpgrade.exercises.lesson07_checkpoints.histories import (
    require_plain_training,
    require_resumed,
    require_saves_on_time,
)
from ddpgrade.exercises.lesson07_checkpoints.job import (
    History,
    Job,
    Kill,
    make_job,
    train,
    train_as_script,
    train_plainly,
    train_straight,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError, facts, hangs
from ddplab import launch

# A torchrun job takes seconds for each rank and each start, so it runs at the last size alone.
_TORCHRUN_WORLD_SIZE = 2


def _kills(job: Job) -> list[Kill]:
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


def _saving_alone(error: LaunchError) -> Wrong | None:
    """Rank 0 is in a collective of the student's, and every other rank in one of DDP's."""
    if not hangs(error):
        return None
    own = [row for row in error.diagnosis.evidence if "DDP" not in (row.note or "")]
    if [row.ranks for row in own] != [(0,)] or own[0].doing == "returned":
        return None
    return Wrong(
        "rank 0 calls a collective that the other ranks skip.",
        *facts(error),
        "Is the save under an `if` on the rank? Only the writing is for rank 0 alone.",
    )


def _out_of_step(error: LaunchError) -> Wrong | None:
    if not hangs(error):
        return None
    return Wrong(
        "after a restart, the ranks don't keep in step.",
        "It runs well from the beginning. Does every rank learn where the checkpoint was made?",
        *facts(error),
    )


def _survive_launches(trial: Trial, job: Job, straight: list[History], folder: str) -> None:
    """One job meets all the kills. After each, a copy of its checkpoint is run to the end."""
    path = _new_path(folder)
    for kill in _kills(job):
        if not trial.run_until_killed(train, job, path, kill):
            raise Wrong(
                "a resumed run leaves out steps or saves.",
                f"It never {'saved after' if kill.in_save else 'took'} step {kill.step}.",
            )
        _require_whole(path, kill)
        copy = shutil.copyfile(path, _new_path(folder))
        resumed = trial.run(train, job, copy, explain=_out_of_step)
        require_resumed(resumed.results, straight, job, kill)


def _survive_torchrun(trial: Trial, job: Job, straight: list[History], folder: str) -> None:
    kills = _kills(job)[:2]
    outcome = trial.torchrun(
        train_as_script, job, _new_path(folder), kills, max_restarts=len(kills)
    )
    if outcome.restarts != len(kills):
        raise Wrong(
            "under torchrun, it doesn't reach every step and save.",
            f"The job should have been killed {len(kills)} times, and was {outcome.restarts}.",
        )
    require_resumed(outcome.results, straight, job, kills[-1])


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
        path = _new_path(folder)
        straight = trial.run(
            train_straight, job, path, explain=lambda e: killing.other_writer(e) or _saving_alone(e)
        ).results
        plain = launch(train_plainly, job, straight, world_size=trial.world_size, quiet=True)
        require_plain_training(straight, plain.results)
        _survive_launches(trial, job, straight, folder)
        require_saves_on_time(straight[0], job)
        if trial.world_size == _TORCHRUN_WORLD_SIZE:
            _survive_torchrun(trial, job, straight, folder)
