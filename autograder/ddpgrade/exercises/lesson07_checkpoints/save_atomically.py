"""`save_atomically`: whenever the writer dies, the file is the old checkpoint or the new one."""

import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddpgrade.exercises.lesson07_checkpoints import killing
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect
from ddpgrade.kit.pacing import let_the_others_run, shorten_sleeps

State = dict[str, Any]


class Rename(NamedTuple):
    """How things stood just before a file was given the checkpoint's name."""

    from_its_folder: bool  # and so was every file that had been copied or renamed until then
    had_a_checkpoint: bool


def _state(trial: Trial, size: int) -> State:
    weights = trial.randn(size)
    return {"step": trial.randint(1, 9999), "weights": weights, "sums": [weights[:9].double() / 3]}


def _same(found: Any, state: Any) -> bool:
    if isinstance(state, dict):
        return len(found) == len(state) and all(_same(found[key], state[key]) for key in state)
    if isinstance(state, list):
        return all(_same(*pair) for pair in zip(found, state, strict=True))
    if isinstance(state, torch.Tensor):
        return found.dtype == state.dtype and torch.equal(found, state)
    return bool(found == state)


def _contents(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _holds(contents: bytes, state: State) -> bool:
    try:
        return _same(torch.load(io.BytesIO(contents), weights_only=True), state)
    except Exception:  # a cut file raises any of several kinds
        return False


def _save(
    answer: Answer, state: State, path: Path, fatal_size: int | None = None
) -> tuple[bytes, list[Rename]]:
    """What this rank found at `path` when its call returned, and how it got there."""
    renames, sources = [], []

    def watch(event: str, details: tuple[Any, ...]) -> None:
        if event in ("os.rename", "shutil.copyfile"):  # os.replace and shutil.move are renames
            source, target = (Path(os.path.abspath(os.fsdecode(name))) for name in details[:2])
            sources.append(source)
            if event == "os.rename" and target == path:
                let_the_others_run()
                inside = all(source.is_relative_to(path.parent) for source in sources)
                renames.append(Rename(inside, path.exists()))

    dist.barrier()  # nobody dies while another rank is still joining the group
    sys.addaudithook(watch)
    shorten_sleeps()
    killing.let_only_rank_0_write()
    if fatal_size and dist.get_rank() == 0:
        killing.die_after_writing(fatal_size)
    answer(state, path)
    return _contents(path), renames


def _require_saved(trial: Trial, state: State, path: Path) -> tuple[list[bool], list[Rename]]:
    """Whether each rank found the state when its call returned, and rank 0's renames."""
    run = trial.run(_save, state, path, nodes=trial.nodes, crashes=[killing.OTHER_WRITER])
    if not _holds(_contents(path), state):
        raise Wrong(
            "the state doesn't end up at `path`.",
            f"After the call, the folder held {sorted(os.listdir(path.parent))}, and "
            f"torch.load of {path.name!r} didn't give the state as it was.",
        )
    return [_holds(found, state) for found, _ in run.results], run.results[0][1]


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
    old, new = _state(trial, size), _state(trial, size)
    with tempfile.TemporaryDirectory(prefix="ddplab-") as folder:
        path = Path(folder).resolve() / f"run-{size}.pt"
        found_first, first_renames = _require_saved(trial, old, path)

        half = path.stat().st_size // 2
        killed = trial.run_until_killed(_save, new, path, half, crashes=[killing.OTHER_WRITER])
        expect(killed, "it saves only once.", "With a file at `path`, a second call wrote nothing.")
        if not _holds(_contents(path), old):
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
    if not all(found_first + found):
        raise Wrong(
            "some ranks return before the file is in place.",
            "A rank that loaded `path` straight after its call returned didn't get the new state.",
        )
