"""Requirements 4 and 5: a job that is killed and restarted ends as an undisturbed one does.

The checkpoint's form is the student's own. Where a restart began is read from its weights.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ddpgrade.exercises.lesson12_capstone.files import judge_files, judge_files_of_one_rank
from ddpgrade.exercises.lesson12_capstone.job import (
    EPOCHS,
    ONE_OFF_WORLD_SIZE,
    SAVE_EVERY,
    SAVE_SELDOM,
    SCORES,
    STEPS_IN_EPOCH,
    FinishedRun,
    SmallJob,
    distance,
    finished_run,
    same_weights,
    small_job,
)
from ddpgrade.exercises.lesson12_capstone.watching import (
    KillPoint,
    OptimizerStep,
    ScriptHistory,
    watch,
)
from ddpgrade.exercises.lesson12_capstone.weights_and_scores import (
    judge_another_test_set,
    judge_scores,
    judge_weights,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.words import listed, name_ranks


@exercise(
    hints=[
        "Imagine that the script stops after some step, and list every variable that the rest of "
        "the run will read. What can't be worked out again from `args` belongs in the checkpoint.",
        "Beyond lesson 7's list, this script has the log so far and the epoch's running loss. "
        "Each rank has its own running loss, and only one rank saves: all-reduce a copy of it "
        "before saving.",
        "Count steps over the whole job, so that epoch and batch follow from the count, even on a "
        "second restart. Let the checkpoint's own copy of the log say which epochs are finished: "
        "after a checkpoint from an epoch's last step, no batch of that epoch is left, but you "
        "must still evaluate and write the files.",
    ],
)
def main_resume(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_resume(job, job.run())


def judge_resume(job: SmallJob, undisturbed: FinishedRun) -> None:
    epoch, last = len(undisturbed.steps) // EPOCHS, job.trial.world_size - 1
    _judge_kill_between_files(job, undisturbed, epoch)
    # A kill in training is neither just before a save nor just after one, or the verdict would
    # depend on how far the other ranks get.
    kills = [
        # Twice within the second epoch, each time too late for an older checkpoint to do.
        KillPoint(last, "training", epoch + SAVE_EVERY + 1, job.scratch / "first"),
        KillPoint(last, "training", SAVE_EVERY + 1, job.scratch / "second"),
        KillPoint(0, "evaluating", 1, job.scratch / "third"),
        # A whole epoch on from there, the log that is due is the last.
        KillPoint(0, "about to write the log", epoch, job.scratch / "fourth"),
        KillPoint(0, "about to write model.pt", 0, job.scratch / "fifth"),
    ]
    _judge_kills(job, "killed", undisturbed, kills)

    kills = [
        # The first epoch is in log.json, and the latest checkpoint may be from the middle of it.
        KillPoint(last, "training", epoch + 1, job.scratch / "sixth"),
        # Too late for that checkpoint, and too soon for a count that began again with the epoch.
        KillPoint(last, "training", SAVE_SELDOM + 1, job.scratch / "seventh"),
    ]
    _judge_save_every(job, SAVE_SELDOM, undisturbed, kills)

    if job.trial.world_size == ONE_OFF_WORLD_SIZE:
        # No rank is left to go on to the save after this step, and be stopped halfway through it.
        kill = KillPoint(None, "training", epoch + 2, job.scratch / "eighth")
        _judge_save_every(job, 1, undisturbed, [kill])


def _judge_save_every(
    job: SmallJob, every: int, undisturbed: FinishedRun, kills: Sequence[KillPoint]
) -> None:
    job, name = job._replace(options={**job.options, "save_every": every}), f"every-{every}"
    try:
        _judge_kills(job, f"{name}-killed", undisturbed, kills)
    except Wrong:
        # `save_every` may change the results with no kill too. Only then is another run needed.
        kills = [kill._replace(note=kill.note.with_suffix(".again")) for kill in kills]
        _judge_kills(job, f"{name}-killed-again", job.run(name), kills)


def _judge_kill_between_files(job: SmallJob, undisturbed: FinishedRun, epoch: int) -> None:
    """A script that saves to several files is killed when one of them is new, and the rest old.

    This comes first, since the other kills would part its files only now and then.
    """
    for steps in range(epoch + 1, 2 * epoch):
        written = (each.writes.finished.get(steps, ()) for each in undisturbed.histories)
        if len(files := frozenset[str]().union(*written)) > 1:
            break
    else:
        return
    kill = KillPoint(None, "between the writes of two files", steps, job.scratch / "parted", files)
    try:
        _judge_kills(job, "killed-between-files", undisturbed, [kill])
    except Wrong as wrong:
        if not kill.note.exists():  # the files have other names in each run, and nobody was killed
            return
        seen = (
            f"After step {steps} it saves to {listed(sorted(files))}, and a kill can leave one of "
            "them newer than the rest. One file is replaced in one move."
        )
        raise wrong.amended(after=[seen]) from None


def _judge_kills(
    job: SmallJob, name: str, undisturbed: FinishedRun, kills: Sequence[KillPoint]
) -> None:
    trial, args, restarts = job.trial, job.args(name), Restarts(job, undisturbed)
    for kill in (*kills, None):
        with restarts.explained():
            if not trial.run_until_killed(watch, args, kill, init=False, nodes=trial.nodes):
                assert trial.last_run
                restarts.end(finished_run(trial.last_run.results, trial.last_run.output, args.out))
                return
            if not (kill and kill.note.exists()):
                mistake = "a rank dies of a SIGKILL that the check didn't send."
                assert trial.last_run
                raise Wrong(mistake, kind="died", diagnosis=trial.last_run.diagnosis)
            restarts.died(kill)


class Restarts:
    """Follows one job through its kills, and compares each start with an undisturbed run."""

    def __init__(self, job: SmallJob, undisturbed: FinishedRun) -> None:
        self._undisturbed, self._save_every = undisturbed, job.options["save_every"]
        self._done = 0  # steps of the job, at the latest kill
        self._kills: list[str] = []

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Whatever goes wrong after a kill, the verdict says what had happened."""
        try:
            yield
        except Wrong as wrong:
            if not self._kills:
                raise
            epoch = len(self._undisturbed.steps) // EPOCHS
            past = [
                f"The job has {EPOCHS} epochs of {epoch} steps, and `save_every` is "
                f"{self._save_every}. It was started again after this:",
                *self._kills,
            ]
            raise wrong.amended(prefix="after a kill, ", after=past) from None

    def died(self, kill: KillPoint) -> None:
        rank, history = kill.victim()
        self._follow(rank, history)
        self._kills.append(f"  rank {rank} killed after step {self._done}, while {kill.moment}")

    def end(self, run: FinishedRun) -> None:
        seen = f"It took only {len(run.steps)} steps. Meet main_weights first."
        expect(self._kills, "it ends before it can be interrupted.", seen)
        killed_at, steps = self._done, len(self._undisturbed.steps)
        ends = []
        for rank, history in enumerate(run.histories):
            self._done = killed_at
            self._follow(rank, history)
            ends.append(self._done)
        seen = f"It ended after step {min(ends)} of {steps}."
        expect(min(ends) == steps, "it stops too soon.", seen)
        _judge_results(run, self._undisturbed)

    def _follow(self, rank: int, history: ScriptHistory) -> None:
        if not history.steps:
            return
        expected = self._undisturbed.histories[rank].steps
        start = self._start(history.steps[0], expected) if self._done else 0
        for index, step in enumerate(history.steps[: len(expected) - start], start):
            if not self._done and not same_weights(step.after, expected[index].after):
                raise Wrong(
                    "two runs with the same options differ.",
                    f"They part in step {index + 1}, with no kill. Is everything seeded?",
                )
            _judge_step(rank, index, step, expected)
        self._done = start + len(history.steps)
        seen = f"It took {self._done} steps of {len(expected)}."
        expect(self._done <= len(expected), "it trains past the end.", seen)

    def _start(self, first: OptimizerStep, expected: Sequence[OptimizerStep]) -> int:
        """How many of the job's steps are behind the weights that a restart begins with."""
        states = [expected[0].before, *(step.after for step in expected)]
        start = min(range(len(states)), key=lambda n: distance(states[n], first.before))
        if not same_weights(states[start], first.before):
            raise Wrong(
                "it goes on from weights that the job never had.",
                "They match no step of an undisturbed run. What was saved, and what was loaded?",
            )
        too_early = self._done - start > self._save_every
        if too_early and start == 0:
            raise Wrong(
                "it starts over.",
                "The restart began from the initial weights. Is there a checkpoint in `args.out`, "
                "and does the script load it?",
            )
        seen = f"The restart began from the weights of step {start}."
        expect(not too_early, "it loses more than `save_every` steps.", seen)
        return start


def _judge_step(
    rank: int, index: int, step: OptimizerStep, expected: Sequence[OptimizerStep]
) -> None:
    wanted, number = expected[index], index + 1
    if sorted(step.samples) != sorted(wanted.samples):
        same = [n for n, each in enumerate(expected, 1) if each.samples == step.samples]
        source = f"the batch of step {same[0]}" if same else "a batch that no step should have"
        seen = f"For step {number} of the job, rank {rank} read {source}."
        raise Wrong("it loses its place in the data.", seen)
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


def _judge_results(run: FinishedRun, undisturbed: FinishedRun) -> None:
    for entry, wanted in zip(run.log(), undisturbed.log(), strict=True):
        for name in SCORES:
            if not close(entry[name], wanted[name]):
                raise Wrong(
                    f"the log's {name} is off.",
                    f"Epoch {entry['epoch']} has {entry[name]:.5f}, and {wanted[name]:.5f} in an "
                    "undisturbed run. What had each rank added up when the checkpoint was made?",
                )
    state, wanted = run.model(), undisturbed.model()
    if state.keys() != wanted.keys() or not all(same_weights(state[k], wanted[k]) for k in state):
        raise Wrong("model.pt is not what an undisturbed run leaves.")


@exercise(
    hints=[
        "Meet the other four requirements first. Their checks take seconds and explain any hang, "
        "and this check starts by repeating them.",
        "Under `torchrun` a restart gives every rank a new process, which runs `main` from its "
        "first line with the same `args`. Only what is in `args.out` survives.",
        "Take rank, world size and address from the environment as they are, decide whether to "
        "resume from what is on disk, and leave the process group before you return.",
    ],
    world_sizes=(3,),  # it repeats four checks, so the other size is the hidden test's
)
def main_torchrun(trial: Trial) -> None:
    with small_job(trial) as job:
        undisturbed = _judge_by_launches(job)
        steps = STEPS_IN_EPOCH + SAVE_EVERY + 1
        kill = KillPoint(trial.world_size - 1, "training", steps, job.scratch / "under torchrun")
        args = job.args("torchrun")
        outcome = trial.torchrun(watch, args, kill, max_restarts=1)
        restarts = Restarts(job, undisturbed)
        try:
            if kill.note.exists():
                restarts.died(kill)
            with restarts.explained():
                restarts.end(finished_run(outcome.results, outcome.output, args.out))
        except Wrong as wrong:
            advice = (
                "With `launch` it was right. Here the ranks were on one node, and had torchrun's "
                "own environment variables."
            )
            raise wrong.amended(prefix="under torchrun, ", after=[advice]) from None


def _judge_by_launches(job: SmallJob) -> FinishedRun:
    run = job.run()
    with _first("main_weights"):
        judge_weights(run, job.alone())
    with _first("main_scores"):
        judge_scores(job, run)
        judge_another_test_set(job)
    with _first("main_files"):
        judge_files(run, job.trial.nodes)
        judge_files_of_one_rank(job)
    with _first("main_resume"):
        judge_resume(job, run)
    if ranks := [rank for rank, history in enumerate(run.histories) if history.in_group]:
        raise Wrong(
            "it never leaves the process group.",
            f"When `main` returned, it was still open on {name_ranks(ranks)}. `launch` cleans up "
            "after a function, and torchrun leaves that to the script.",
        )
    return run


@contextmanager
def _first(requirement: str) -> Iterator[None]:
    """Restate a verdict as that of an earlier requirement."""
    try:
        yield
    except Wrong as wrong:
        raise Wrong(
            f"{requirement} must pass first.",
            f"There, {wrong.mistake}",
            wrong.cluster and f"That was on {wrong.cluster}.",
            *wrong.evidence,
            kind=wrong.kind,
            diagnosis=wrong.diagnosis,
        ) from None
