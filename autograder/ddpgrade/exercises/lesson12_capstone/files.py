"""Requirement 3: each file has one writer and is never half there, and the log is printed once."""

import re

from ddpgrade.exercises.lesson12_capstone.job import EPOCHS, FinishedRun, same_weights, small_job
from ddpgrade.exercises.lesson12_capstone.original import model_with
from ddpgrade.exercises.lesson12_capstone.watching import Version, Writes, versions
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import expect
from ddpgrade.kit.training import flat
from ddpgrade.kit.words import name_ranks

_EPOCH_LINE = re.compile(r"\bepoch +\d+:")


@exercise(
    hints=[
        "Every rank runs every line. Which lines reach outside the process, and what would a "
        "reader find in each file if the job died in the middle of one of them?",
        "Choose one rank of the whole job to print and to write. It writes each file under another "
        "name in the same folder, and gives it its real name in one move, as in lesson 7.",
        "One helper can serve the log, the model and the checkpoint: write a draft, close it, "
        "and replace the real file with it. Take model.pt from the model inside the wrapper.",
    ],
)
def main_files(trial: Trial) -> None:
    with small_job(trial) as job:
        judge_files(job.run(), trial.nodes)


def judge_files(run: FinishedRun, nodes: int) -> None:
    writes = [history.writes for history in run.histories]
    left = versions(run.out)
    names = sorted({name for name, _ in left})
    for name in names:
        _judge_writers(name, writes, nodes)
    counts = [len(_EPOCH_LINE.findall(text)) for text in run.output]
    seen = f"In {EPOCHS} epochs, lines like `epoch 1: ...` were printed {counts} times, by rank."
    expect(sum(counts) == EPOCHS, "each epoch's line should be printed once.", seen)
    for name in names:
        _judge_atomic(name, writes, left)
    run.log()  # reading it judges its form
    _judge_model(run)
    # Seen during training, so the log of a job that dies is not lost with it.
    if not any(name == "log.json" for each in writes for name, _ in each.seen):
        raise Wrong("the log appears only at the end.", "The script writes it after every epoch.")


def _judge_writers(name: str, writes: list[Writes], nodes: int) -> None:
    ranks = [r for r, each in enumerate(writes) if name in {*each.opened, *dict(each.renamed)}]
    if len(ranks) > 1:
        raise Wrong(
            f"several ranks write {name}.",
            f"{name_ranks(ranks).capitalize()} did. The job ran on {nodes} nodes, which all see "
            "the same `args.out`.",
        )


def _judge_atomic(name: str, writes: list[Writes], left: set[Version]) -> None:
    def contents(found: set[Version]) -> set[str]:
        return {digest for file, digest in found if file == name}

    renamed = contents(set().union(*(each.renamed for each in writes)))
    seen = contents(left.union(*(each.seen for each in writes)))
    if not renamed or any(name in each.opened for each in writes):
        raise Wrong(
            f"{name} is written in place.",
            "A job that is killed in the middle of that leaves half a file, and has lost the one "
            "from before.",
        )
    if seen - renamed:
        raise Wrong(
            f"{name} changes after it has got its name.",
            "It came to hold something that was not in the draft when that was renamed. Is the "
            "draft closed by then? Does another line write the file directly?",
        )
    if any(name in each.removed for each in writes):
        raise Wrong(
            f"{name} is removed before it is replaced.",
            "A job that is killed between the two leaves no file at all.",
        )
    if any(name in each.from_elsewhere for each in writes):
        raise Wrong(
            f"the draft of {name} is outside `args.out`.",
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
