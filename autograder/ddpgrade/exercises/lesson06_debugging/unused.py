"""A model with parameters that never get a gradient."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.exercises.lesson06_debugging import training
from ddpgrade.exercises.lesson06_debugging.training import FEATURES
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.training import weights_of
from ddpgrade.kit.words import listed

_ROLES = ("frozen", "dormant", "last", "discarded", "uncalled")


class _Patchwork(nn.Module):
    """Five layers, whose names don't tell which role each has."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__()
        self.names = names
        for name in sorted(names.values()):
            self.add_module(name, nn.Linear(FEATURES, FEATURES))

    def layer(self, role: str) -> nn.Module:
        return self.get_submodule(self.names[role])

    def named(self, *roles: str) -> set[str]:
        return {f"{self.names[role]}.{part}" for role in roles for part in ("weight", "bias")}

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.layer("dormant")(self.layer("frozen")(inputs))
        self.layer("discarded")(hidden)
        outputs: torch.Tensor = self.layer("last")(hidden)
        return outputs


@dataclass(frozen=True)
class _Wrapping:
    returned: str | None  # what came back, if not the model in DDP
    searches: bool = False
    frozen: frozenset[str] = frozenset()
    stale: tuple[str, ...] = ()
    weights: torch.Tensor | None = None


def _wrap(answer: Answer, net: _Patchwork, by_rank: list[torch.Tensor]) -> _Wrapping:
    model = answer(net, mine(by_rank))
    if not isinstance(model, DDP):
        return _Wrapping("None" if model is None else f"a {type(model).__name__.lstrip('_')}")
    named = dict(model.module.named_parameters())
    wrapping = _Wrapping(
        None,
        model.find_unused_parameters,
        frozenset(name for name, p in named.items() if not p.requires_grad),
        tuple(name for name, p in named.items() if p.grad is not None and p.grad.any()),
        weights_of(model),
    )
    if wrapping.frozen == net.named("frozen", "discarded", "uncalled"):
        for _ in range(3):  # only training shows which parameters DDP is waiting for
            model(mine(by_rank)).sum().backward()
    return wrapping


def _explain(error: LaunchError) -> Wrong | None:
    if "Expected to have finished reduction" not in error.diagnosis.cause:
        return None
    return Wrong(
        "DDP still waits for the unused parameters.",
        "Training raised 'Expected to have finished reduction'. DDP makes its list of parameters "
        "once, when it is built.",
    )


@exercise(
    hints=[
        "You needn't read the model's code. Autograd can tell you which parameters the output "
        "depends on.",
        "Before wrapping, run the plain model on `inputs`, and call backward on the sum of its "
        "output. What is in `.grad` of a parameter that took no part?",
        "Call requires_grad_(False) on each parameter whose .grad is None. Then clear the trial's "
        "gradients, and wrap last.",
    ],
)
def freeze_and_wrap(trial: Trial) -> None:
    numbers = torch.randperm(90, generator=trial.generator)[: len(_ROLES)].tolist()
    names = {role: f"layer{10 + number}" for role, number in zip(_ROLES, numbers, strict=True)}
    net = trial.seeded(_Patchwork(names), shrink=3)
    net.layer("frozen").requires_grad_(False)
    # Behind a layer that starts at zero, the gradient is zero at first, but it is a gradient.
    nn.init.zeros_(net.layer("last").get_parameter("weight"))
    inputs = [training.batch(trial)[0] for _ in range(trial.world_size)]
    for rank, seen in enumerate(trial.run(_wrap, net, inputs, explain=_explain).results):
        if seen.returned:
            raise Wrong(
                "it must return the model in DDP.", f"Rank {rank} returned {seen.returned}."
            )
        if seen.searches:
            raise Wrong(
                "it has DDP search for unused parameters in every step.",
                "That works, but costs time, and here the answer never changes.",
            )
        _judge_frozen(rank, net, seen.frozen)
        if seen.stale:
            raise Wrong(
                "it leaves gradients behind.",
                f"On rank {rank}, {listed(seen.stale)} would carry them into the first step.",
            )
        if not torch.equal(seen.weights, weights_of(net)):
            raise Wrong("it changes the model's weights.", "Freeze, but remove and train nothing.")


def _judge_frozen(rank: int, net: _Patchwork, frozen: frozenset[str]) -> None:
    for role, why in (
        ("uncalled", "forward never calls their layer"),
        ("discarded", "forward calls their layer, but drops its output"),
    ):
        if missed := net.named(role) - frozen:
            raise Wrong(
                "some unused parameters are not frozen.",
                f"On rank {rank}, {listed(sorted(missed))} still wait for a gradient: {why}.",
            )
    if thawed := net.named("frozen") - frozen:
        raise Wrong("it thaws parameters that were frozen.", f"See {listed(sorted(thawed))}.")
    if used := net.named("dormant", "last") & frozen:
        raise Wrong(
            "it freezes parameters that are in use.",
            f"On rank {rank}, the output depends on {listed(sorted(used))}. A gradient that "
            "happens to be zero is not a missing one.",
        )
