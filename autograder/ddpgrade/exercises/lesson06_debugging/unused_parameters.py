"""The repair of a model with parameters that never get a gradient."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.exercises.lesson06_debugging.hangs import FEATURES, random_batch
from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.training import weights_of
from ddpgrade.kit.words import listed

ROLES = ("frozen", "dormant", "last", "discarded", "uncalled")
STILL_WAITS = Crash(
    raised("Expected to have finished reduction"),
    "DDP still waits for the unused parameters.",
    "Training raised 'Expected to have finished reduction'. DDP makes its list of parameters "
    "once, when it is built.",
    show="nothing",
)


class Patchwork(nn.Module):
    """A model with a layer for each of `ROLES`, under a name that doesn't give the role away."""

    def __init__(self, numbers: list[int]) -> None:
        super().__init__()
        self.names = {role: f"layer{10 + n}" for role, n in zip(ROLES, numbers, strict=True)}
        for name in sorted(self.names.values()):
            self.add_module(name, nn.Linear(FEATURES, FEATURES))

    def layer(self, role: str) -> nn.Module:
        return self.get_submodule(self.names[role])

    def named(self, *roles: str) -> set[str]:
        return {f"{self.names[role]}.{part}" for role in roles for part in ("weight", "bias")}

    def forward(self, inputs: torch.Tensor) -> Any:
        hidden = self.layer("dormant")(self.layer("frozen")(inputs))
        self.layer("discarded")(hidden)
        return self.layer("last")(hidden)


class Wrapper(NamedTuple):
    """The state of the DDP model that one rank returned."""

    searches: bool
    frozen: set[str]
    with_gradients: list[str]
    weights: torch.Tensor


def _wrap(answer: Answer, net: Patchwork, inputs: torch.Tensor) -> Wrapper | str:
    """The wrapper's state, or the name of what came back in its place."""
    model = answer(net, inputs)
    if not isinstance(model, DDP):
        return "None" if model is None else f"a {type(model).__name__}"
    named = list(model.module.named_parameters())
    frozen = {name for name, p in named if not p.requires_grad}
    stale = [name for name, p in named if p.grad is not None and p.grad.any()]
    wrapper = Wrapper(model.find_unused_parameters, frozen, stale, weights_of(model))
    if frozen == net.named("frozen", "discarded", "uncalled"):
        for _ in range(3):  # only training shows which parameters DDP is waiting for
            model(inputs).sum().backward()
    return wrapper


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
    net = trial.seeded(Patchwork(trial.randperm(90)[: len(ROLES)]), shrink=3)
    net.layer("frozen").requires_grad_(False)
    # Behind a layer that starts at zero, the gradient is zero at first, but it is a gradient.
    nn.init.zeros_(net.layer("last").get_parameter("weight"))
    inputs = PerRank(random_batch(trial)[0] for _ in trial.ranks)
    for rank, wrapper in enumerate(trial.run(_wrap, net, inputs, crashes=[STILL_WAITS]).results):
        if isinstance(wrapper, str):
            raise Wrong("it must return the model in DDP.", f"Rank {rank} returned {wrapper}.")
        if wrapper.searches:
            advice = "That works, but costs time, and here the answer never changes."
            raise Wrong("it has DDP search for unused parameters in every step.", advice)
        _judge_frozen(rank, net, wrapper.frozen)
        if stale := wrapper.with_gradients:
            seen = f"On rank {rank}, {listed(stale)} would carry them into the first step."
            raise Wrong("it leaves gradients behind.", seen)
        if not torch.equal(wrapper.weights, weights_of(net)):
            raise Wrong("it changes the model's weights.", "Freeze, but remove and train nothing.")


def _judge_frozen(rank: int, net: Patchwork, frozen: set[str]) -> None:
    for role, why in (
        ("uncalled", "forward never calls their layer"),
        ("discarded", "forward calls their layer, but drops its output"),
    ):
        if missed := net.named(role) - frozen:
            seen = f"On rank {rank}, {listed(sorted(missed))} still wait for a gradient: {why}."
            raise Wrong("some unused parameters are not frozen.", seen)
    if thawed := net.named("frozen") - frozen:
        raise Wrong("it thaws parameters that were frozen.", f"See {listed(sorted(thawed))}.")
    if used := net.named("dormant", "last") & frozen:
        raise Wrong(
            "it freezes parameters that are in use.",
            f"On rank {rank}, the output depends on {listed(sorted(used))}. A gradient that "
            "happens to be zero is not a missing one.",
        )
