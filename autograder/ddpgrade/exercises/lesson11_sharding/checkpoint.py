"""A sharded model's checkpoint, which a job of another world size can load."""

import copy
import tempfile
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters
from torch.optim import Optimizer

from ddpgrade.exercises.lesson11_sharding.fsdp import cpu_mesh, gathered
from ddpgrade.exercises.lesson11_sharding.plain_optimizers import PlainAdamW
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import Crash, Explainer, LaunchError, cluster_of, raised
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.training import gradient_of, one_thread, weights_of
from ddpgrade.kit.words import brief

_FEATURES = 9
_FIRST_RATE, _LATER_RATE = 0.02, 0.005
_EPS = 1e-2  # with the usual one, Adam would blow up the rounding errors of gradients near zero


class Restored(NamedTuple):
    """What `load` returned on one rank, and what the model and its optimizer then held."""

    step: Any
    weights: Tensor
    averages: Tensor  # Adam's exp_avg of all parameters, and then its exp_avg_sq
    rate: float
    next_weights: Tensor  # after one more step


def _model(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(_FEATURES, width), nn.Tanh(), nn.Linear(width, width))


def _backward(model: nn.Module, rows: Tensor) -> None:
    model(rows).sub(1).square().sum(1).mean().backward()


def _shard(model: nn.Module) -> Optimizer:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=cpu_mesh())
    return torch.optim.Adam(model.parameters(), lr=_FIRST_RATE, eps=_EPS)


def _step(model: nn.Module, optimizer: Optimizer, batch: Tensor) -> None:
    """It clears the gradients last, so that any which `load` leaves behind spoil the step."""
    _backward(model, mine(batch.chunk(dist.get_world_size())))
    optimizer.step()
    optimizer.zero_grad()


def _train_and_save(
    answer: Answer, model: nn.Module, batches: list[Tensor], step: int, folder: Path
) -> None:
    optimizer = _shard(model)
    for batch in batches:
        _step(model, optimizer, batch)
    optimizer.param_groups[0]["lr"] = _LATER_RATE
    answer(folder).save(model, optimizer, step)


def _load_and_train(answer: Answer, width: int, batch: Tensor, folder: Path) -> Restored:
    optimizer = _shard(model := _model(width))
    step = answer(folder).load(model, optimizer)
    weights, group = gathered(model.parameters()), optimizer.param_groups[0]
    states = [optimizer.state.get(parameter, {}) for parameter in group["params"]]
    averages = gathered(state.get(name) for name in ("exp_avg", "exp_avg_sq") for state in states)
    if len(averages) == 2 * len(weights) > 0:
        _step(model, optimizer, batch)
    return Restored(step, weights, averages, float(group["lr"]), gathered(model.parameters()))


@torch.enable_grad()
def _never_stopped(model: nn.Module, batches: list[Tensor], step: int) -> Restored:
    """What one process holds before its last batch, and after it."""
    model, adam = copy.deepcopy(model), PlainAdamW(_FIRST_RATE, _EPS)

    def train(batch: Tensor) -> Tensor:
        model.zero_grad()
        _backward(model, batch)
        vector_to_parameters(adam.step(weights_of(model), gradient_of(model)), model.parameters())
        return weights_of(model)

    *_, weights = map(train, batches[:-1])
    adam.lr, averages = _LATER_RATE, torch.cat([adam.exp_avg, adam.exp_avg_sq])
    return Restored(step, weights, averages, _LATER_RATE, train(batches[-1]))


def _error_in(method: str) -> Explainer:
    def explain(error: LaunchError) -> Wrong | None:
        if error.kind != "exception":
            return None
        lines = str(error).splitlines()
        if method == "load" and raised("Missing key")(error):
            lines.append("Do save() and load() build their dicts in the same way?")
        return Wrong(f"{method}() raises an error.", *lines, cluster=cluster_of(error))

    return explain


@exercise(
    id="ShardedCheckpoint",
    hints=[
        "`dcp.load` fills in the dict that it is given, and only the entries that are in it. So "
        "`load` must first build the same dict as `save` did, from the new model and optimizer.",
        "`get_state_dict(model, optimizer)` gives you two of that dict's three entries. Tensors "
        "are filled in place; anything else, like the step or the learning rate, is replaced in "
        "the dict.",
        'Every rank builds `{"model": ..., "optimizer": ..., "step": ...}` and passes it to '
        "`dcp.save` or `dcp.load` with `checkpoint_id=self.folder`. After loading, hand the "
        "first two entries to `set_state_dict`, and return the third.",
    ],
    timeout=30,
)
def sharded_checkpoint(trial: Trial) -> None:
    writers = trial.world_size
    readers = writers + 1 if writers < 3 else writers - 1
    batches = [trial.randn(2 * writers * readers, _FEATURES) for _ in range(3)]
    width, step = trial.randint(300, 330), trial.randint(100, 99_999)
    model = trial.seeded(_model(width), shrink=20)

    def loads_on_writers(_: LaunchError) -> bool:
        """The new world size is to blame only if the old one works. If not, this says why."""
        trial.run(_load_and_train, width, batches[-1], folder, crashes=[_error_in("load")])
        return True

    move = f"Saved on {writers} ranks and loaded on {readers}"
    mistake = "the checkpoint can't be loaded at another world size."
    resized = Crash([raised(), loads_on_writers], mistake, given=f"{move}:", show="all")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "checkpoint"
        trial.run(_train_and_save, model, batches[:-1], step, folder, crashes=[_error_in("save")])
        for rank, calls in enumerate(trial.trace):
            saving = takewhile(lambda call: not call.in_backward, reversed(calls))
            # The ranks do exchange their plans, in a few kilobytes each.
            if sum(call.bytes for call in saving) >= 4 * width**2 // writers:
                raise Wrong(
                    "save() sends the weights between the ranks.",
                    f"Rank {rank} put at least its whole shard into collectives. A model that "
                    "needs sharding may not fit on one rank: each must write what it holds.",
                )
        expect(folder.is_dir() and any(folder.iterdir()), "save() writes nothing in the folder.")
        loaded = trial.run(
            _load_and_train, width, batches[-1], folder, world_size=readers, crashes=[resized]
        )
    with one_thread():
        wanted = _never_stopped(model, batches, step)
        for rank, found in enumerate(loaded.results):
            _judge_restored(found, wanted, move, rank)


def _judge_restored(found: Restored, wanted: Restored, move: str, rank: int) -> None:
    seen = f"{move}, they aren't the saved ones."
    expect(close(found.weights, wanted.weights), "the weights aren't restored.", seen)
    if not close(found.averages, wanted.averages):
        seen = f"{move}, the weights are right, but Adam's averages are missing or wrong."
        ask = "dcp.load fills only what is in the dict. What is in a new optimizer's state_dict()?"
        raise Wrong("the optimizer's state isn't restored.", seen, ask)
    if not close(found.rate, _LATER_RATE):
        seen = f"It was {_LATER_RATE} at save(), and is {found.rate} after load()."
        ask = "Only tensors are loaded in place. How does the rest get from the dict to its owner?"
        raise Wrong("the learning rate isn't restored.", seen, ask)
    seen = f"{move}, weights and averages are right. Is Adam's own count of steps?"
    carries_on = close(found.next_weights, wanted.next_weights)
    expect(carries_on, "the next step isn't that of a run that never stopped.", seen)
    seen = f"Rank {rank} returned {brief(found.step)}."
    expect(not isinstance(found.step, Tensor), "load() must return the step as an int.", seen)
    if type(found.step) is not int or found.step != wanted.step:
        seen = f"save() was given the int {wanted.step}. {seen}"
        ask = "A number can't be filled in place. Where does dcp.load put it?"
        raise Wrong("load() doesn't return the saved step.", seen, ask)
