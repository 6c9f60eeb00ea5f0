"""Requirement 4: a job that is killed again and again ends as it would have, left in peace.

The checkpoint's form is the student's own. Where a restart began is read from its weights.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ddpgrade.exercises.lesson12_capstone.job import (
    EPOCHS,
    SAVE_EVERY,
    SAVE_SELDOM,
    SCORES,
    Finished,
    Job,
    distance,
    read_log,
    read_model,
    same_weights,
    small_job,
)
from ddpgrade.exercises.lesson12_capstone.watching import Kill, Life, Step, watch
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close


@exercise(
    hints=[
        "Stop the script in your mind after any step, and list every variable that the lines to "
        "come will read. What can't be worked out again from `args` belongs in the checkpoint.",
        "Beyond lesson 7's list, this script has the log so far and the epoch's running loss. Each "
        "rank has its own running loss, and only one rank saves: add them up before that.",
        "Count steps over the whole job, so that epoch and batch follow from the count, even on a "
        "second restart. Let the checkpoint's own copy of the log say which epochs are finished: "
        "one from an epoch's last step has no batch left, and still owes the evaluation and the "
        "files.",
    ],
)
def main_resume(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_resume(job, job.run())


def judge_resume(job: Job, undisturbed: Finished) -> None:
    epoch, last = len(undisturbed.lives[0].steps) // EPOCHS, job.trial.world_size - 1
    # A kill in training is neither just before a save nor just after one, or the verdict would
    # depend on how far the other ranks get.
    kills = [
        # Twice within the second epoch, each time too late for an older checkpoint to do.
        Kill(last, "training", epoch + SAVE_EVERY + 1, job.scratch / "first"),
        Kill(last, "training", SAVE_EVERY + 1, job.scratch / "second"),
        Kill(0, "evaluating", 1, job.scratch / "third"),
        # A whole epoch on from there, the log that is due is the last.
        Kill(0, "about to write the log", epoch, job.scratch / "fourth"),
        Kill(0, "about to write model.pt", 0, job.scratch / "fifth"),
    ]
    _judge_kills(job, "killed", undisturbed, kills)

    seldom = replace(job, options={**job.options, "save_every": SAVE_SELDOM})
    kills = [
        # The first epoch is in log.json, and the latest checkpoint may be from the middle of it.
        Kill(last, "training", epoch + 1, job.scratch / "sixth"),
        # Too late for that checkpoint, and too soon for a count that began again with the epoch.
        Kill(last, "training", SAVE_SELDOM + 1, job.scratch / "seventh"),
    ]
    _judge_kills(seldom, "seldom-killed", seldom.run("seldom-undisturbed"), kills)


def _judge_kills(job: Job, name: str, undisturbed: Finished, kills: Sequence[Kill]) -> None:
    trial, args, story = job.trial, job.args(name), Story(job, undisturbed)
    for kill in (*kills, None):
        with story.told():
            if not trial.run_until_killed(watch, args, kill, init=False, nodes=trial.nodes):
                assert trial.last_run
                story.end(Finished(trial.last_run.results, trial.last_run.output, args.out))
                return
            if not (kill and kill.note.exists()):
                raise Wrong("a rank dies of a SIGKILL that the check didn't send.")
            story.died(kill)


class Story:
    """The starts of one job, each held to the steps of an undisturbed run."""

    def __init__(self, job: Job, undisturbed: Finished) -> None:
        self._job, self._undisturbed = job, undisturbed
        self._save_every = job.options["save_every"]
        self._done = 0  # steps of the job, at the latest kill
        self._kills: list[str] = []

    @contextmanager
    def told(self) -> Iterator[None]:
        """Whatever goes wrong after a kill, the verdict says what had happened."""
        try:
            yield
        except Wrong as wrong:
            if not self._kills:
                raise
            epoch = len(self._undisturbed.lives[0].steps) // EPOCHS
            past = [
                f"The job has {EPOCHS} epochs of {epoch} steps, and `save_every` is "
                f"{self._save_every}. It was started again after this:",
                *self._kills,
            ]
            raise Wrong(f"after a kill, {wrong.mistake}", *wrong.evidence, *past) from None

    def died(self, kill: Kill) -> None:
        self._follow(kill.rank, kill.life())
        self._kills.append(
            f"  rank {kill.rank} killed after step {self._done}, while {kill.moment}"
        )

    def end(self, run: Finished) -> None:
        if not self._kills:
            raise Wrong(
                "it ends before it can be interrupted.",
                f"It took only {len(run.lives[0].steps)} steps. Meet main_weights first.",
            )
        killed_at = self._done
        for rank, life in enumerate(run.lives):
            self._done = killed_at
            self._follow(rank, life)
        if self._done != (steps := len(self._undisturbed.lives[0].steps)):
            raise Wrong("it stops too soon.", f"It ended after step {self._done} of {steps}.")
        _judge_results(run, self._undisturbed)

    def _follow(self, rank: int, life: Life) -> None:
        if not life.steps:
            return
        expected = self._undisturbed.lives[rank].steps
        start = self._start(life.steps[0], expected) if self._done else 0
        for index, step in enumerate(life.steps[: len(expected) - start], start):
            if not self._done and not same_weights(step.after, expected[index].after):
                raise Wrong(
                    "two runs with the same options differ.",
                    f"They part in step {index + 1}, with no kill. Is everything seeded?",
                )
            _judge_step(rank, index, step, expected)
        self._done = start + len(life.steps)
        if self._done > len(expected):
            raise Wrong(
                "it trains past the end.", f"It took {self._done} steps of {len(expected)}."
            )

    def _start(self, first: Step, expected: Sequence[Step]) -> int:
        """How many of the job's steps are behind the weights that a restart begins with."""
        states = [expected[0].before, *(step.after for step in expected)]
        start = min(range(len(states)), key=lambda n: distance(states[n], first.before))
        if not same_weights(states[start], first.before):
            raise Wrong(
                "it goes on from weights that the job never had.",
                "They match no step of an undisturbed run. What was saved, and what was loaded?",
            )
        if self._done - start > self._save_every:
            if start == 0:
                raise Wrong(
                    "it starts over.",
                    "The restart began from the initial weights. Is there a checkpoint in "
                    "`args.out`, and does the script load it?",
                )
            raise Wrong(
                "it loses more than `save_every` steps.",
                f"The restart began from the weights of step {start}.",
            )
        return start


def _judge_step(rank: int, index: int, step: Step, expected: Sequence[Step]) -> None:
    wanted, number = expected[index], index + 1
    if sorted(step.samples) != sorted(wanted.samples):
        same = [n for n, each in enumerate(expected, 1) if each.samples == step.samples]
        source = f"the batch of step {same[0]}" if same else "a batch that no step should have"
        raise Wrong(
            "it loses its place in the data.",
            f"For step {number} of the job, rank {rank} read {source}.",
        )
    if not math.isclose(step.lr, wanted.lr, rel_tol=1e-5, abs_tol=1e-9):
        raise Wrong(
            "the learning rate leaves its schedule.",
            f"In step {number} it is {step.lr:.6f}, and {wanted.lr:.6f} in an undisturbed run.",
        )
    if not same_weights(step.after, wanted.after):
        raise Wrong(
            "the same batch gives another step.",
            f"In step {number}, rank {rank} had the weights, samples and learning rate of an "
            "undisturbed run. What else does a step depend on, and does every rank restore it?",
        )


def _judge_results(run: Finished, undisturbed: Finished) -> None:
    for entry, wanted in zip(read_log(run.out), read_log(undisturbed.out), strict=True):
        for name in SCORES:
            if not close(entry[name], wanted[name]):
                raise Wrong(
                    f"the log's {name} is off.",
                    f"Epoch {entry['epoch']} has {entry[name]:.5f}, and {wanted[name]:.5f} in an "
                    "undisturbed run. What had each rank added up when the checkpoint was made?",
                )
    state, wanted = read_model(run.out), read_model(undisturbed.out)
    if state.keys() != wanted.keys() or not all(same_weights(state[k], wanted[k]) for k in state):
        raise Wrong("model.pt is not what an undisturbed run leaves.")
