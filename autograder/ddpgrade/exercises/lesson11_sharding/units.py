"""FSDP2 on a model of blocks: everything is sharded, and one block at a time is whole."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import brief, listed

_WORDS = 11


class Stack(nn.Module):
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


@dataclass
class Report:
    returned: str | None = None  # what came back, if not the model
    unsharded: list[str] = field(default_factory=list)
    tied: bool = True
    whole: list[int] = field(default_factory=list)  # the most blocks seen whole at once
    same_weights: bool = False


def _try_both(answer: Answer, *args: Any) -> dict[bool, Report]:
    return {tied: _shard_and_train(answer, tied, *args) for tied in (True, False)}


def _shard_and_train(
    answer: Answer, tied: bool, width: int, depth: int, words: Tensor, seed: int
) -> Report:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    def sharded(parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor) and any(p.is_shard() for p in parameter.placements)

    def look(*_: Any) -> None:
        whole = [n for n, b in enumerate(model.blocks) if not all(map(sharded, b.parameters()))]
        report.whole = max(report.whole, whole, key=len)

    torch.manual_seed(seed)
    model, report = Stack(width, depth, tied), Report()
    alone = copy.deepcopy(model)
    returned = answer(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    if returned is not model:
        return Report(returned="None" if returned is None else f"a {type(returned).__name__}")
    report.unsharded = [name for name, p in model.named_parameters() if not sharded(p)]
    report.tied = model.head.weight is model.embed.weight
    if report.unsharded or report.tied != tied:
        return report
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(look)
    for network, batch in ((model, mine(list(words))), (alone, words.flatten())):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(batch), (batch + 1) % _WORDS).backward()
            optimizer.step()
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    matches = [isinstance(p, DTensor) and close(p.full_tensor(), q) for p, q in pairs]
    report.same_weights = all(matches)
    return report


def _explain(error: LaunchError) -> Wrong | None:
    for words, mistake, advice in (
        (
            "does not support containers",
            "a list of modules can't be a unit.",
            "A unit is gathered when it is called, and nothing ever calls a ModuleList.",
        ),
        (
            "Invariant encountered",
            "a parameter is sharded twice.",
            "A call takes every parameter below its module. Do your calls go from the inside out?",
        ),
        (
            "already managed by another FSDP group",
            "embed and head share their weight, but are in two units.",
            "Tying them again afterwards doesn't help. Which unit could take both?",
        ),
    ):
        if words in str(error):
            return Wrong(mistake, *str(error).splitlines(), advice)
    return None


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
    run = trial.run(_try_both, width, depth, words, trial.seed, explain=_explain)
    for rank, reports in enumerate(run.results):
        _require_units(reports[True], True, rank, trial.world_size)
    for rank, reports in enumerate(run.results):
        try:
            _require_units(reports[False], False, rank, trial.world_size)
        except Wrong as wrong:
            case = "This was on a model whose embed and head came with separate weights."
            raise Wrong(wrong.mistake, case, *wrong.evidence) from None


def _require_units(report: Report, tied: bool, rank: int, world_size: int) -> None:
    if report.returned:
        raise Wrong(
            "it must return the model that it was given.",
            f"Rank {rank} returned {report.returned}. fully_shard works in place.",
        )
    if report.unsharded:
        raise Wrong(
            "some parameters aren't sharded.",
            f"Every rank has all of {brief(report.unsharded)}.",
            "They belong to no unit, so nothing would average their gradients either.",
        )
    if report.tied and not tied:
        raise Wrong("it makes embed and head share a weight.", "Each must keep its own.")
    if tied and not report.tied:
        raise Wrong(
            "embed and head no longer share their weight.",
            "Each unit makes new parameters of its own, so the two must be in the same one.",
        )
    if len(report.whole) > 1:
        raise Wrong(
            "several blocks are whole at once.",
            f"In the forward pass, rank {rank} held all of blocks {listed(report.whole)}.",
            "Is each block a unit, and is it sharded again when it has run?",
        )
    if not report.same_weights:
        raise Wrong(
            "the sharded model doesn't train as one process would.",
            f"After two steps on {world_size} ranks, the weights differ.",
            "Leave the weights' values, their precision and the averaging as they are.",
        )
