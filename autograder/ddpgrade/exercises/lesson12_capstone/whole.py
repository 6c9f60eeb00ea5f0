"""Requirement 5: all of it under real torchrun, which restarts the job after a kill."""

from collections.abc import Iterator
from contextlib import contextmanager

from ddpgrade.exercises.lesson12_capstone.files import judge_files
from ddpgrade.exercises.lesson12_capstone.job import (
    SAVE_EVERY,
    STEPS_IN_EPOCH,
    Finished,
    Job,
    small_job,
)
from ddpgrade.exercises.lesson12_capstone.resume import Story, judge_resume
from ddpgrade.exercises.lesson12_capstone.scores import judge_scores
from ddpgrade.exercises.lesson12_capstone.watching import Kill, watch
from ddpgrade.exercises.lesson12_capstone.weights import judge_weights
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.words import name_ranks


@exercise(
    hints=[
        "Meet the other four requirements first. They are judged in seconds, with the cause of "
        "any hang, and this check starts by repeating them.",
        "Under torchrun every rank is a fresh interpreter, and a restart runs `main` from its "
        "first line with the same `args`. Only what is in `args.out` survives.",
        "Take rank, world size and address from the environment as they are, decide whether to "
        "resume from what is on disk, and leave the process group before you return.",
    ],
    world_sizes=(3,),  # a job takes many seconds, so the other size is the hidden test's
)
def main_torchrun(trial: Trial) -> None:
    with small_job(trial) as job:
        undisturbed = _judge_by_launches(job)
        steps = STEPS_IN_EPOCH + SAVE_EVERY + 1
        kill = Kill(trial.world_size - 1, "training", steps, job.scratch / "under torchrun")
        args = job.args("torchrun")
        outcome = trial.torchrun(watch, args, kill, max_restarts=1)
        story = Story(job, undisturbed)
        try:
            if kill.note.exists():
                story.died(kill)
            with story.told():
                story.end(Finished(outcome.results, outcome.output, args.out))
        except Wrong as wrong:
            raise Wrong(
                f"under torchrun, {wrong.mistake}",
                *wrong.evidence,
                "With `launch` it was right. Here the ranks were fresh interpreters on one node, "
                "and had torchrun's own environment variables.",
            ) from None


def _judge_by_launches(job: Job) -> Finished:
    run = job.run()
    with _first("main_weights"):
        judge_weights(run, job.alone())
    with _first("main_scores"):
        judge_scores(job, run)
    with _first("main_files"):
        judge_files(run, job.trial.nodes)
    with _first("main_resume"):
        judge_resume(job, run)
    if ranks := [rank for rank, life in enumerate(run.lives) if life.in_group]:
        raise Wrong(
            "it never leaves the process group.",
            f"When `main` returned, it was still open on {name_ranks(ranks)}. `launch` cleans up "
            "after a function, and torchrun leaves that to the script.",
        )
    return run


@contextmanager
def _first(requirement: str) -> Iterator[None]:
    try:
        yield
    except Wrong as wrong:
        raise Wrong(
            f"{requirement} must pass first.", f"There, {wrong.mistake}", *wrong.evidence
        ) from None
