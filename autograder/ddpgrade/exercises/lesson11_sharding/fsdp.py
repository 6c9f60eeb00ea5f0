"""FSDP2: sharding a model block by block, and a checkpoint that another world size can load."""

import tempfile
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import Crash, Explainer, LaunchError, cluster_of, raised
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.training import trained, updates
from ddpgrade.kit.words import brief, listed

_WORDS, _FEATURES = 11, 9
_FIRST_RATE, _LATER_RATE = 0.02, 0.005
_BAD_UNITS = [
    Crash(
        raised("does not support containers"),
        "a list of modules can't be a unit.",
        "A unit is gathered when it is called, and nothing ever calls a ModuleList.",
        show="all",
    ),
    Crash(
        raised("Invariant encountered"),
        "a parameter is sharded twice.",
        "A call takes every parameter below its module. Do your calls go from the inside out?",
        show="all",
    ),
    Crash(
        raised("already managed by another FSDP group"),
        "embed and head share their weight, but are in two units.",
        "Tying them again afterwards doesn't help. Which unit could take both?",
        show="all",
    ),
]


def _mesh() -> dist.DeviceMesh:
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def _are_shards_of(shards: Iterable[Any], wholes: Iterable[Any]) -> bool:
    from torch.distributed.tensor import DTensor  # too slow an import for outside the ranks

    pairs = zip(shards, wholes, strict=True)
    matches = [isinstance(a, DTensor) and close(a.full_tensor(), b) for a, b in pairs]
    return all(matches)


class Stack(nn.Module):
    """A small language model of residual blocks. If `tied`, embed and head share their weight."""

    def __init__(self, width: int, depth: int, tied: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(_WORDS, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, _WORDS, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, words: Tensor) -> Tensor:
        x = self.embed(words)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))


class Sharded(NamedTuple):
    """What became of a `Stack` on one rank."""

    returned: str | None = None  # what came back, if not the model
    unsharded: Sequence[str] = ()
    tied: bool = True
    whole: Sequence[int] = ()  # the most blocks seen whole at once
    same_weights: bool = False


def _shard_both(answer: Answer, *args: Any) -> dict[bool, Sharded]:
    return {tied: _shard_and_train(answer, tied, *args) for tied in (True, False)}


def _shard_and_train(
    answer: Answer, tied: bool, width: int, depth: int, words: Tensor, seed: int
) -> Sharded:
    from torch.distributed.tensor import DTensor

    def sharded(parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor) and any(p.is_shard() for p in parameter.placements)

    def look(*_: Any) -> None:
        whole = [n for n, b in enumerate(model.blocks) if not all(map(sharded, b.parameters()))]
        seen.append(whole)

    torch.manual_seed(seed)
    model, criterion = Stack(width, depth, tied), nn.CrossEntropyLoss()
    own, every = ([(w, (w + 1) % _WORDS)] * 2 for w in (mine(list(words)), words.flatten()))
    alone = trained(model, every, criterion, lr=0.05)
    if (returned := answer(model, _mesh())) is not model:
        return Sharded(returned="None" if returned is None else f"a {type(returned).__name__}")
    unsharded = [name for name, p in model.named_parameters() if not sharded(p)]
    ends_tied = model.head.weight is model.embed.weight
    if unsharded or ends_tied != tied:
        return Sharded(unsharded=unsharded, tied=ends_tied)
    seen: list[list[int]] = [[]]
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(look)
    list(updates(model, own, criterion, torch.optim.SGD(model.parameters(), lr=0.05)))
    same = _are_shards_of(model.parameters(), alone.parameters())
    return Sharded(tied=tied, whole=max(seen, key=len), same_weights=same)


@exercise(
    hints=[
        "Each call of fully_shard makes one unit, which is whole while it runs. Which modules "
        "should be units? Which parameters are left over then?",
        "A call takes the parameters that no earlier call has taken, so work from the inside out. "
        "A parameter that two modules share must be in one unit.",
        "Call fully_shard(block, mesh=mesh) for each block, and then once on the whole model, "
        "which takes embed, norm and head together. Return the model.",
    ],
    timeout=30,
)
def shard_model(trial: Trial) -> None:
    width, depth = trial.randint(7, 13), trial.randint(3, 5)
    words = torch.randint(_WORDS, (trial.world_size, 6), generator=trial.generator)
    results = trial.run(_shard_both, width, depth, words, trial.seed, crashes=_BAD_UNITS).results
    for tied in (True, False):
        try:
            for rank, found in enumerate(results):
                _judge_units(found[tied], tied, rank, trial.world_size)
        except Wrong as wrong:
            case = "This was on a model whose embed and head came with separate weights."
            raise wrong.amended(before=[] if tied else [case]) from None


def _judge_units(found: Sharded, tied: bool, rank: int, world_size: int) -> None:
    seen = f"Rank {rank} returned {found.returned}. fully_shard works in place."
    expect(found.returned is None, "it must return the model that it was given.", seen)
    if found.unsharded:
        seen = f"Every rank has all of {brief(found.unsharded)}."
        why = "They belong to no unit, so nothing would average their gradients either."
        raise Wrong("some parameters aren't sharded.", seen, why)
    if found.tied and not tied:
        raise Wrong("it makes embed and head share a weight.", "Each must keep its own.")
    if tied and not found.tied:
        why = "Each unit makes new parameters of its own, so the two must be in the same one."
        raise Wrong("embed and head no longer share their weight.", why)
    if len(found.whole) > 1:
        seen = f"In the forward pass, rank {rank} held all of blocks {listed(found.whole)}."
        ask = "Is each block a unit, and is it sharded again when it has run?"
        raise Wrong("several blocks are whole at once.", seen, ask)
    if not found.same_weights:
        seen = f"After two steps on {world_size} ranks, the weights differ."
        advice = "Leave the weights' values, their precision and the averaging as they are."
        raise Wrong("the sharded model doesn't train as one process would.", seen, advice)


class InterruptedRun(NamedTuple):
    """A training run that is saved before its last batch, and loaded to train on that."""

    width: int
    seed: int
    batches: list[Tensor]  # each has a number of rows that both world sizes divide
    step: int


class Restored(NamedTuple):
    """What `load` returned on one rank, and whether it restored each thing."""

    step: Any
    weights: bool
    state: bool
    rate: float
    carries_on: bool


def _build(width: int, seed: int, sharded: bool) -> tuple[nn.Module, Optimizer]:
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(_FEATURES, width), nn.Tanh(), nn.Linear(width, width))
    if sharded:
        fully_shard(model, mesh=_mesh())
    # With the usual eps, Adam would blow up the rounding errors of gradients near zero.
    return model, torch.optim.Adam(model.parameters(), lr=_FIRST_RATE, eps=1e-2)


def _step(model: nn.Module, optimizer: Optimizer, batch: Tensor, sharded: bool) -> None:
    """It clears the gradients last, so that any which `load` leaves behind spoil the step."""
    rows = mine(batch.chunk(dist.get_world_size())) if sharded else batch
    model(rows).sub(1).square().sum(1).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _until_saved(run: InterruptedRun, sharded: bool) -> tuple[nn.Module, Optimizer]:
    model, optimizer = _build(run.width, run.seed, sharded)
    for batch in run.batches[:-1]:
        _step(model, optimizer, batch, sharded)
    optimizer.param_groups[0]["lr"] = _LATER_RATE
    return model, optimizer


def _train_and_save(answer: Answer, run: InterruptedRun, folder: Path) -> None:
    answer(folder).save(*_until_saved(run, sharded=True), run.step)


def _load_and_train(answer: Answer, run: InterruptedRun, folder: Path) -> Restored:
    def moments(of: Optimizer) -> list[Any]:
        states = [of.state.get(p, {}) for p in of.param_groups[0]["params"]]
        return [state.get(name) for state in states for name in ("exp_avg", "exp_avg_sq")]

    alone, plain = _until_saved(run, sharded=False)
    model, optimizer = _build(run.width, run.seed + 1, sharded=True)
    step = answer(folder).load(model, optimizer)
    weights = _are_shards_of(model.parameters(), alone.parameters())
    state = _are_shards_of(moments(optimizer), moments(plain))
    if weights and state:
        _step(model, optimizer, run.batches[-1], sharded=True)
        _step(alone, plain, run.batches[-1], sharded=False)
    carries_on = _are_shards_of(model.parameters(), alone.parameters())
    return Restored(step, weights, state, optimizer.param_groups[0]["lr"], carries_on)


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
    run = InterruptedRun(trial.randint(300, 330), trial.seed, batches, trial.randint(100, 999))

    def loads_on_writers(_: LaunchError) -> bool:
        """The new world size is to blame only if the old one works. If not, this says why."""
        trial.run(_load_and_train, run, folder, crashes=[_error_in("load")])
        return True

    mistake = f"what {writers} ranks saved can't be loaded by {readers}."
    resized = Crash([raised(), loads_on_writers], mistake, show="all")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "checkpoint"
        trial.run(_train_and_save, run, folder, crashes=[_error_in("save")])
        for rank, calls in enumerate(trial.trace):
            saving = takewhile(lambda call: not call.in_backward, reversed(calls))
            # The ranks do exchange their plans, in a few kilobytes each.
            if sum(call.bytes for call in saving) >= 4 * run.width**2 // writers:
                raise Wrong(
                    "save() sends the weights between the ranks.",
                    f"Rank {rank} put at least its whole shard into collectives. A model that "
                    "needs sharding may not fit on one rank: each must write what it holds.",
                )
        expect(folder.is_dir() and any(folder.iterdir()), "save() writes nothing in the folder.")
        loaded = trial.run(_load_and_train, run, folder, world_size=readers, crashes=[resized])
    for rank, found in enumerate(loaded.results):
        _judge_restored(found, run.step, f"Saved on {writers} ranks and loaded on {readers}", rank)


def _judge_restored(found: Restored, step: int, move: str, rank: int) -> None:
    expect(found.weights, "the weights aren't restored.", f"{move}, they aren't the saved ones.")
    if not found.state:
        seen = f"{move}, the weights are right, but Adam's averages are missing or wrong."
        ask = "dcp.load fills only what is in the dict. What is in a new optimizer's state_dict()?"
        raise Wrong("the optimizer's state isn't restored.", seen, ask)
    if not close(found.rate, _LATER_RATE):
        seen = f"It was {_LATER_RATE} at save(), and is {found.rate} after load()."
        ask = "Only tensors are loaded in place. How does the rest get from the dict to its owner?"
        raise Wrong("the learning rate isn't restored.", seen, ask)
    seen = f"{move}, weights and averages are right. Is Adam's own count of steps?"
    expect(found.carries_on, "the next step isn't that of a run that never stopped.", seen)
    seen = f"Rank {rank} returned {brief(found.step)}."
    expect(not isinstance(found.step, Tensor), "load() must return the step as an int.", seen)
    if type(found.step) is not int or found.step != step:
        seen = f"save() was given the int {step}, and rank {rank} returned {brief(found.step)}."
        ask = "A number can't be filled in place. Where does dcp.load put it?"
        raise Wrong("load() doesn't return the saved step.", seen, ask)
