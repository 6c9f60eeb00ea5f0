"""`save_atomically`: whenever the writer dies, the file is the old checkpoint or the new one."""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddpgrade.exercises.lesson07_checkpoints import killing
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect

State = dict[str, Any]

_SLOW_DISK_SECONDS = 0.1  # long enough for a rank that doesn't wait to be seen not waiting


class Rename(NamedTuple):
    """How things stood just before a file was given the checkpoint's name."""

    from_its_folder: bool
    had_a_checkpoint: bool


def _holds(path: Path, state: State) -> bool:
    try:
        found = torch.load(path)
        return found["step"] == state["step"] and torch.equal(found["weights"], state["weights"])
    except Exception:  # a cut file raises any of several kinds
        return False


def _save(
    answer: Answer, state: State, path: Path, fatal_size: int | None = None
) -> tuple[bool, list[Rename]]:
    """Whether this rank found the state at `path` when its call returned, and how it got there."""
    renames = []

    def watch(event: str, details: tuple[Any, ...]) -> None:
        if event == "os.rename":  # os.replace, Path.replace and shutil.move all come through here
            source, target = (Path(os.path.abspath(os.fsdecode(name))) for name in details[:2])
            if target == path:
                time.sleep(_SLOW_DISK_SECONDS)
                renames.append(Rename(source.is_relative_to(path.parent), path.exists()))

    dist.barrier()  # nobody dies while another rank is still joining the group
    sys.addaudithook(watch)
    killing.let_only_rank_0_write()
    if fatal_size and dist.get_rank() == 0:
        killing.die_after_writing(fatal_size)
    answer(state, path)
    return _holds(path, state), renames


def _require_saved(trial: Trial, state: State, path: Path) -> tuple[list[bool], list[Rename]]:
    run = trial.run(_save, state, path, crashes=[killing.OTHER_WRITER])
    if not _holds(path, state):
        raise Wrong(
            "the state doesn't end up at `path`.",
            f"After the call, the folder held {sorted(os.listdir(path.parent))}, and "
            f"torch.load of {path.name!r} didn't give the state.",
        )
    return [found for found, _ in run.results], run.results[0][1]


@exercise(
    hints=[
        "Never write to `path` itself. Which operation gives a finished file its name in one go?",
        "`path.with_name(path.name + '.tmp')` is a name in the same folder. A killed save may have "
        "left such a file behind, and writing over that is fine.",
        "Rank 0 saves to the temporary name and then calls `os.replace`. After that, and outside "
        "the `if`, comes a collective that holds the other ranks until rank 0 gets there.",
    ],
)
def save_atomically(trial: Trial) -> None:
    killing.require_signals()
    size = trial.randint(300, 600)
    old, new = ({"step": step, "weights": trial.randn(size)} for step in (100, 200))
    with tempfile.TemporaryDirectory(prefix="ddplab-") as folder:
        path = Path(folder).resolve() / f"run-{size}.pt"
        _, first_renames = _require_saved(trial, old, path)

        killed = trial.run_until_killed(_save, new, path, path.stat().st_size // 2)
        expect(killed, "it saves only once.", "With a file at `path`, a second call wrote nothing.")
        if not _holds(path, old):
            left = "was cut short and can't be loaded" if path.exists() else "was gone"
            raise Wrong(
                "a kill in the middle of a save destroys the last checkpoint.",
                f"Rank 0 was killed halfway through writing. The file at `path` {left}.",
                "Until the new file is written and closed, `path` must be left alone.",
            )

        try:
            found, renames = _require_saved(trial, new, path)
        except Wrong as wrong:
            raise Wrong(
                "it can't save again after a save that was killed.",
                "The half-written file was still in the folder.",
                *wrong.evidence,
                kind=wrong.kind,
                diagnosis=wrong.diagnosis,
            ) from None
    if not renames:
        raise Wrong(
            "it copies the new checkpoint over the old one.",
            "No file was renamed to `path`. A copy can be cut short like any other write.",
        )
    if not renames[-1].from_its_folder:
        raise Wrong(
            "the temporary file is in another folder.",
            "That may be on another file system, where a rename fails or turns into a copy.",
        )
    if not all(rename.had_a_checkpoint for rename in renames):
        raise Wrong(
            "for a moment there is no checkpoint.",
            "The old file was removed or moved before the new one took its name.",
            "A kill between those two lines leaves nothing at `path`.",
        )
    if not first_renames:
        raise Wrong(
            "the first save isn't atomic.",
            "With no file at `path` yet, it wrote to `path` itself.",
            "A kill would leave half a file there, which every restart would try to load.",
        )
    if not all(found):
        raise Wrong(
            "some ranks return before the file is in place.",
            "A rank that loaded `path` straight after its call returned got the old checkpoint.",
        )
