"""A checkpoint that one job writes in shards, and a job of another size carries on from."""

import tempfile
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import brief

_FEATURES = 9
_FIRST_RATE, _LATER_RATE = 0.02, 0.005


@dataclass(frozen=True)
class Job:
    width: int
    seed: int
    batches: list[Tensor]  # each has a number of rows that both world sizes divide
    step: int


@dataclass(frozen=True)
class Resumed:
    step: Any
    weights: bool
    state: bool
    rate: float
    carries_on: bool


def _build(job: Job, seed: int, sharded: bool) -> tuple[nn.Module, torch.optim.Optimizer]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(_FEATURES, job.width), nn.Tanh(), nn.Linear(job.width, job.width)
    )
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    # With the usual eps, Adam would blow up the rounding errors of gradients near zero.
    return model, torch.optim.Adam(model.parameters(), lr=_FIRST_RATE, eps=1e-2)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    model(batch).sub(1).square().sum(1).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _own(batch: Tensor) -> Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def _first_job(job: Job, sharded: bool) -> tuple[nn.Module, torch.optim.Optimizer]:
    model, optimizer = _build(job, job.seed, sharded)
    for batch in job.batches[:-1]:
        _step(model, optimizer, _own(batch) if sharded else batch)
    optimizer.param_groups[0]["lr"] = _LATER_RATE
    return model, optimizer


def _train_and_save(answer: Answer, job: Job, folder: Path) -> None:
    answer(folder).save(*_first_job(job, sharded=True), job.step)


def _load_and_train(answer: Answer, job: Job, folder: Path) -> Resumed:
    from torch.distributed.tensor import DTensor

    def same(shards: Any, whole: Any) -> bool:
        pairs = zip(shards, whole, strict=True)
        matches = [isinstance(a, DTensor) and close(a.full_tensor(), b) for a, b in pairs]
        return all(matches)

    def moments(of: torch.optim.Optimizer) -> list[Any]:
        states = [of.state.get(p, {}) for p in of.param_groups[0]["params"]]
        return [state.get(name) for state in states for name in ("exp_avg", "exp_avg_sq")]

    alone, plain = _first_job(job, sharded=False)
    model, optimizer = _build(job, job.seed + 1, sharded=True)
    step = answer(folder).load(model, optimizer)
    weights = same(model.parameters(), alone.parameters())
    state = same(moments(optimizer), moments(plain))
    if weights and state:
        _step(model, optimizer, _own(job.batches[-1]))
        _step(alone, plain, job.batches[-1])
    carries_on = same(model.parameters(), alone.parameters())
    return Resumed(step, weights, state, optimizer.param_groups[0]["lr"], carries_on)


def _explain_saving(error: LaunchError) -> Wrong | None:
    if error.kind != "exception":
        return None
    return Wrong(
        f"save() raises an error on {error.run.world_size} ranks.", *str(error).splitlines()
    )


def _explain_loading(error: LaunchError) -> Wrong | None:
    if error.kind != "exception":
        return None
    lines = str(error).splitlines()
    if "Missing key" in lines[0]:
        lines.append("Do save() and load() build their dicts in the same way?")
    return Wrong(f"load() raises an error on {error.run.world_size} ranks.", *lines)


@exercise(
    id="ShardedCheckpoint",
    hints=[
        "dcp.load fills in the dict that it is given, and only the entries that are in it. So "
        "load must first build the same dict as save did, from the new model and optimizer.",
        "get_state_dict(model, optimizer) gives you two of its three entries. Tensors are filled "
        "in place; anything else, like the step or the learning rate, is replaced in the dict.",
        'Every rank builds {"model": ..., "optimizer": ..., "step": ...} and passes it to '
        "dcp.save or dcp.load with checkpoint_id=folder. After loading, hand the first two "
        "entries to set_state_dict, and return the third.",
    ],
    timeout=30,
)
def sharded_checkpoint(trial: Trial) -> None:
    writers = trial.world_size
    readers = writers + 1 if writers < 3 else writers - 1
    batches = [trial.randn(2 * writers * readers, _FEATURES) for _ in range(3)]
    job = Job(trial.randint(300, 330), trial.seed, batches, trial.randint(100, 999))
    move = f"Saved on {writers} ranks and loaded on {readers}"

    def explain(error: LaunchError) -> Wrong | None:
        if error.kind != "exception":
            return None
        try:  # the new world size is to blame only if the old one works
            trial.run(_load_and_train, job, folder, explain=_explain_loading)
        except Wrong as wrong:
            return wrong
        return Wrong(
            f"what {writers} ranks saved can't be loaded by {readers}.", *str(error).splitlines()
        )

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "checkpoint"
        saved = trial.run(_train_and_save, job, folder, explain=_explain_saving)
        for rank, calls in enumerate(saved.trace):
            saving = takewhile(lambda call: not call.in_backward, reversed(calls))
            # The ranks do exchange their plans, in a few kilobytes each.
            if sum(call.bytes for call in saving) >= 4 * job.width**2 // writers:
                raise Wrong(
                    "save() sends the weights between the ranks.",
                    f"Rank {rank} put at least its whole shard into collectives. A model that "
                    "needs sharding may not fit on one rank: each must write what it holds.",
                )
        if not folder.is_dir() or not any(folder.iterdir()):
            raise Wrong("save() writes nothing in the folder.")
        run = trial.run(_load_and_train, job, folder, world_size=readers, explain=explain)
    for rank, resumed in enumerate(run.results):
        _require_resumed(resumed, job, move, rank)


def _require_resumed(resumed: Resumed, job: Job, move: str, rank: int) -> None:
    if not resumed.weights:
        raise Wrong("the weights aren't restored.", f"{move}, they aren't the saved ones.")
    if not resumed.state:
        raise Wrong(
            "the optimizer's state isn't restored.",
            f"{move}, the weights are right, but Adam's averages are missing or wrong.",
            "dcp.load fills only what is in the dict. What is in a new optimizer's state_dict()?",
        )
    if not close(resumed.rate, _LATER_RATE):
        raise Wrong(
            "the learning rate isn't restored.",
            f"It was {_LATER_RATE} at save(), and is {resumed.rate} after load().",
            "Only tensors are loaded in place. How does the rest get from the dict to its owner?",
        )
    if not resumed.carries_on:
        raise Wrong(
            "the next step isn't that of a run that never stopped.",
            f"{move}, weights and averages are right. Is Adam's own count of steps?",
        )
    if isinstance(resumed.step, Tensor):
        raise Wrong(
            "load() must return the step as an int.", f"Rank {rank} returned {brief(resumed.step)}."
        )
    if type(resumed.step) is not int or resumed.step != job.step:
        raise Wrong(
            "load() doesn't return the saved step.",
            f"save() was given the int {job.step}, and rank {rank} returned {brief(resumed.step)}.",
            "A number can't be filled in place. Where does dcp.load put it?",
        )
