"""`RngStates`: every rank's random generators, through one file that rank 0 writes."""

import io
import pickle
import random
from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.exercises.lesson07_checkpoints.job import seed_by_rank, seed_of
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, killed, raised

Draws = dict[str, float]

_SAVES = 3
_NEW_JOBS_SEED = 0

# Given a slice, PyTorch reads from the wrong address, and either crashes or finds nonsense.
STATE_IN_A_SLICE = Crash(
    lambda error: killed("SIGSEGV", "SIGBUS")(error) or raised("Invalid mt19937 state")(error),
    "PyTorch can't read the state that it is given back.",
    "Is that a row or a slice of a larger tensor? torch.set_rng_state misreads those, so give "
    "it a `.clone()`.",
    show="all",
)


def draw(generator: torch.Generator | None = None, python: Any = random) -> Draws:
    """The next number from each generator: by default, the global ones.

    `gauss` makes two numbers at a time, and keeps the second in the generator's state.
    """
    return {
        "PyTorch": torch.rand((), dtype=torch.float64, generator=generator).item(),
        "Python": python.random() + python.gauss(),
    }


def _draws_after(seed: int, count: int) -> list[Draws]:
    generators = torch.Generator().manual_seed(seed), random.Random(seed)
    return [draw(*generators) for _ in range(count)]


def _save(answer: Answer, seed: int) -> tuple[bytes, Draws]:
    """On rank 0 the file's contents, and on every rank what it draws after the save."""
    seed_by_rank(seed)
    states, file = answer(), io.BytesIO()
    for _ in range(_SAVES):  # as in training, one object is asked again and again
        draw()
        state = states.state_dict()
    if dist.get_rank() == 0:
        torch.save(state, file)
    return file.getvalue(), draw()


def _load(answer: Answer, saved: bytes) -> Draws:
    """What the rank draws after loading."""
    seed_by_rank(_NEW_JOBS_SEED)
    answer().load_state_dict(torch.load(io.BytesIO(saved)))
    return draw()


def _require_loadable(saved: bytes) -> None:
    try:
        state = torch.load(io.BytesIO(saved), weights_only=True)
    except pickle.UnpicklingError:
        raise Wrong(
            "torch.load refuses the state.",
            "It accepts tensors, numbers, strings and plain containers of them, and the state "
            "holds something else, such as a NumPy array or an object of your own.",
        ) from None
    if state is None:
        raise Wrong("state_dict() returns nothing on rank 0.", "That is the rank which saves it.")


def _mistake(name: str, rank: int, got: float, untouched: float, by_rank: list[list[float]]) -> str:
    if got == untouched:
        return f"{name}'s generator isn't restored."
    if got == by_rank[rank][0]:
        return f"{name}'s generator goes back to its seed, and not to where it had got to."
    if got in by_rank[rank]:
        return "the state is that of an earlier call."
    if any(got == draws[-1] for draws in by_rank):
        return "a rank goes on with another rank's random numbers."
    return f"{name}'s generator doesn't go on from where it was."


@exercise(
    id="RngStates",
    hints=[
        "Only rank 0's result reaches the file. What must it hold, for rank 1 to find its own?",
        "`dist.all_gather_object(everyone, mine)` fills a list that has a place for each rank.",
        "`state_dict` gathers each rank's pair of states. `load_state_dict` needs no collective: "
        "every rank has read the whole list, and picks the entry for its global rank.",
    ],
)
def rng_states(trial: Trial) -> None:
    seed = trial.randint(1, 999_999)
    expected = [_draws_after(seed_of(rank, seed), _SAVES + 1) for rank in trial.ranks]
    saves = trial.run(_save, seed, nodes=trial.nodes).results
    for rank, (_, got) in enumerate(saves):
        if got != expected[rank][-1]:
            raise Wrong(
                "saving changes the random numbers.",
                f"After state_dict(), rank {rank} didn't draw what it would have drawn without it.",
            )
    saved = saves[0][0]
    _require_loadable(saved)
    loads = trial.run(_load, saved, nodes=trial.nodes, crashes=[STATE_IN_A_SLICE]).results
    for rank, got in enumerate(loads):
        (untouched,) = _draws_after(seed_of(rank, _NEW_JOBS_SEED), 1)
        for name in untouched:
            by_rank = [[draws[name] for draws in own] for own in expected]
            if got[name] != by_rank[rank][-1]:
                raise Wrong(
                    _mistake(name, rank, got[name], untouched[name], by_rank),
                    f"{trial.world_size} new processes on {trial.nodes} nodes loaded what rank 0's "
                    "state_dict() had returned.",
                    f"Rank {rank} then drew {got[name]:.4f} from {name}'s generator. Without the "
                    f"interruption it draws {by_rank[rank][-1]:.4f}.",
                )
