"""FSDP2: sharding a model block by block."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.training import Batch, flat, trained, updates, weights_of
from ddpgrade.kit.words import brief, listed

_WORDS, _LEARNING_RATE = 11, 0.05
_MESH_NAMES = ("shards",)  # which the default mesh lacks
_TWO_UNITS = "embed and head share their weight, but are in two units."
_ONE_UNIT = "Tying them again afterwards doesn't help. Which unit could take both?"
_BAD_UNITS = [
    Crash(
        raised("does not support containers"),
        "a list of modules can't be a unit.",
        "A unit is gathered when it is called, and nothing ever calls a ModuleList.",
        show="all",
    ),
    Crash(
        raised("Cannot concatenate overlapping meshes"),
        "a parameter is sharded twice.",
        "A call takes every parameter below its module. Do your calls go from the inside out?",
        show="all",
    ),
    Crash(raised("already managed by another FSDP group"), _TWO_UNITS, _ONE_UNIT, show="all"),
]


def cpu_mesh() -> dist.DeviceMesh:
    return dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=_MESH_NAMES)


def gathered(shards: Iterable[Any]) -> Tensor:
    """In a rank: the whole tensors as one vector, which is empty unless all are sharded."""
    from torch.distributed.tensor import DTensor  # too slow an import for outside the ranks

    shards = list(shards)
    if not all(isinstance(shard, DTensor) for shard in shards):
        return torch.empty(0)
    return flat(shard.full_tensor() for shard in shards)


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
    on_the_mesh: bool = True
    whole: Sequence[int] = ()  # the most blocks seen whole at once
    weights: Tensor = torch.empty(0)  # after training
    tied_while_running: bool = True  # torch 2.10 lets two units each gather a copy


def _batches(words: Tensor) -> list[Batch]:
    return [(words, (words + 1) % _WORDS)] * 2


def _shard_and_train(answer: Answer, model: Stack, words: Tensor) -> Sharded:
    from torch.distributed.tensor import DTensor

    def sharded(parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor) and any(p.is_shard() for p in parameter.placements)

    def look(*_: Any) -> None:
        whole = [n for n, b in enumerate(model.blocks) if not all(map(sharded, b.parameters()))]
        seen.append(whole)

    tied = model.head.weight is model.embed.weight
    if (returned := answer(model, cpu_mesh())) is not model:
        return Sharded(returned="None" if returned is None else f"a {type(returned).__name__}")
    unsharded = [name for name, p in model.named_parameters() if not sharded(p)]
    ends_tied = model.head.weight is model.embed.weight
    if unsharded or ends_tied != tied:
        return Sharded(unsharded=unsharded, tied=ends_tied)
    meshes = [p.device_mesh for p in model.parameters() if isinstance(p, DTensor)]
    if any(mesh.mesh_dim_names != _MESH_NAMES for mesh in meshes):
        return Sharded(tied=tied, on_the_mesh=False)
    seen: list[list[int]] = [[]]
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(look)
    used: list[Tensor] = []
    for end in (model.embed, model.head):
        end.register_forward_pre_hook(lambda module, _: used.append(module.weight))
    optimizer = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE)
    list(updates(model, _batches(words), nn.CrossEntropyLoss(), optimizer))
    return Sharded(
        tied=tied,
        whole=max(seen, key=len),
        weights=gathered(model.parameters()),
        tied_while_running=all(weight is used[0] for weight in used),
    )


@exercise(
    hints=[
        "Each call of `fully_shard` makes one unit, which is whole while it runs. Which modules "
        "should be units? Which parameters are left over then?",
        "A call takes the parameters that no earlier call has taken, so work from the inside out. "
        "A parameter that two modules share must be in one unit.",
        "Call `fully_shard(block, mesh=mesh)` for each block, and then once on the whole model, "
        "which takes `embed`, `norm` and `head` together. Return the model.",
    ],
    timeout=30,
)
def shard_model(trial: Trial) -> None:
    width, depths = trial.randint(7, 13), {True: trial.randint(2, 3), False: 5}
    models = {tied: trial.seeded(Stack(width, depth, tied), 4) for tied, depth in depths.items()}
    words = torch.randint(_WORDS, (trial.world_size, 6), generator=trial.generator)
    cases = [(model, PerRank(words)) for model in models.values()]
    by_case = trial.run_each(_shard_and_train, cases, crashes=_BAD_UNITS)
    for (tied, model), results in zip(models.items(), by_case, strict=True):
        alone = trained(model, _batches(words.flatten()), nn.CrossEntropyLoss(), _LEARNING_RATE)
        try:
            for rank, found in enumerate(results):
                _judge_units(found, tied, rank)
                if not close(found.weights, weights_of(alone)):
                    expect(found.tied_while_running or not tied, _TWO_UNITS, _ONE_UNIT)
                    raise Wrong(
                        "the sharded model doesn't train as one process would.",
                        f"After two steps on {trial.world_size} ranks, the weights differ.",
                        "Leave the weights' values, their precision and the averaging as they are.",
                    )
        except Wrong as wrong:
            case = "This was on a model whose embed and head came with separate weights."
            raise wrong.amended(before=[] if tied else [case]) from None


def _judge_units(found: Sharded, tied: bool, rank: int) -> None:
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
    why = "Without it, fully_shard takes all ranks, and a device type of its own choice."
    expect(found.on_the_mesh, "a unit isn't sharded over the `mesh` that it was given.", why)
    if len(found.whole) > 1:
        seen = f"In the forward pass, rank {rank} held all of blocks {listed(found.whole)}."
        ask = "Is each block a unit, and is it sharded again when it has run?"
        raise Wrong("several blocks are whole at once.", seen, ask)
