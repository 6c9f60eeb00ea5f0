"""Requirement 3: each file has one writer and is never half there, and the log is printed once."""

import re

from ddpgrade.exercises.lesson12_capstone.job import (
    EPOCHS,
    ONE_OFF_WORLD_SIZE,
    FinishedRun,
    SmallJob,
    same_weights,
    small_job,
)
from ddpgrade.exercises.lesson12_capstone.original import model_with
from ddpgrade.exercises.lesson12_capstone.watching import Version, Writes
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import expect
from ddpgrade.kit.training import flat
from ddpgrade.kit.words import counted, name_ranks

_EPOCH_LINE = re.compile(r"\bepoch +(\d+):")


@exercise(
    hints=[
        "Every rank runs every line. Which lines print or write a file, and what would a reader "
        "find in each file if the job died in the middle of one of them?",
        "Choose one rank of the whole job to print and to write. It writes each file under "
        "another name in the same folder, and then renames it with `os.replace`, as in lesson 7.",
        "One helper can serve the log, the model and the checkpoint: write a draft, close it, and "
        "replace the real file with it. Take the weights for `model.pt` from `model.module`.",
    ],
)
def main_files(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_files(job.run(), trial.nodes)
        judge_files_of_one_rank(job)


def judge_files_of_one_rank(job: SmallJob) -> None:
    """Whichever rank the script chooses to write, a job of one rank must have it too."""
    if job.trial.world_size != ONE_OFF_WORLD_SIZE:
        return
    try:
        judge_files(job.run("one-rank", one_rank=True), nodes=1)
    except Wrong as wrong:
        raise wrong.amended(prefix="in a job of one rank, ") from None


def judge_files(run: FinishedRun, nodes: int) -> None:
    writes = [history.writes for history in run.histories]
    names = sorted({name for name, _ in run.left})
    for name in names:
        _judge_writers(name, writes, nodes)
    printed = [list(map(int, _EPOCH_LINE.findall(text))) for text in run.output]
    if sorted(epoch for own in printed for epoch in own) != list(range(1, EPOCHS + 1)):
        seen = f"Of {EPOCHS} epochs, these got a line like `epoch 1: ...`, by rank: {printed}."
        raise Wrong("each epoch's line should be printed once.", seen)
    for name in names:
        _judge_atomic(name, writes, run.left)
    run.log()  # reading it judges its form
    _judge_model(run)
    _judge_log_is_current(run)


def _judge_log_is_current(run: FinishedRun) -> None:
    """In the first step of an epoch, the rank that writes has the epoch before in the log."""
    for epoch in range(1, EPOCHS):
        step = len(run.steps) * epoch // EPOCHS
        entries = max(history.logged[step] for history in run.histories)
        expect(
            entries >= epoch,
            "the log isn't brought up to date after every epoch.",
            f"When epoch {epoch + 1} had begun, log.json had {counted(entries, 'epoch')} in it.",
            "A job that dies would take its results with it.",
        )


def _called(name: str) -> str:
    """A mistake shows no name that the script chose. Its evidence does."""
    return name if name in ("log.json", "model.pt") else "a file in `args.out`"


def _judge_writers(name: str, writes: list[Writes], nodes: int) -> None:
    ranks = [r for r, each in enumerate(writes) if name in {*each.opened, *dict(each.renamed)}]
    if len(ranks) > 1:
        raise Wrong(
            f"several ranks write {_called(name)}.",
            f"{name_ranks(ranks).capitalize()} wrote {name}. The job ran on {nodes} nodes, which "
            "all see the same `args.out`.",
        )


def _judge_atomic(name: str, writes: list[Writes], left: set[Version]) -> None:
    def contents(found: set[Version]) -> set[str]:
        return {digest for file, digest in found if file == name}

    called = _called(name)
    which = "" if called == name else f"That is {name}."
    renamed = contents(set().union(*(each.renamed for each in writes)))
    seen = contents(left.union(*(each.seen for each in writes)))
    if not renamed or any(name in each.opened for each in writes):
        raise Wrong(
            f"{called} is written in place.",
            which,
            "A job that is killed in the middle of that leaves half a file, and has lost the one "
            "from before.",
        )
    if seen - renamed:
        raise Wrong(
            f"{called} changes after it has got its name.",
            which,
            "It came to hold something that was not in the draft when that was renamed. Is the "
            "draft closed by then? Does another line write the file directly?",
        )
    if any(name in each.removed for each in writes):
        raise Wrong(
            f"{called} is removed before it is replaced.",
            which,
            "A job that is killed between the two leaves no file at all.",
        )
    if any(name in each.from_elsewhere for each in writes):
        raise Wrong(
            f"the draft of {called} is outside `args.out`.",
            which,
            "On a cluster that is another file system, and a rename can't cross from one to the "
            "other.",
        )


def _judge_model(run: FinishedRun) -> None:
    state, last = run.model(), run.steps[-1].after
    plain = model_with(last).state_dict()
    if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in plain.items()}:
        raise Wrong(
            "model.pt doesn't fit a plain `make_model()`.",
            f"  its keys:    {list(state)}",
            f"  the model's: {list(plain)}",
        )
    if not same_weights(flat(state[key] for key in plain), last):
        raise Wrong(
            "model.pt doesn't hold the final weights.",
            f"They differ from what the optimizer held after step {len(run.steps)}.",
        )
