"""The repair of a model with parameters that never get a gradient."""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.exercises.lesson06_debugging.hangs import FEATURES, random_batch
from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.training import gradient_of, weights_of
from ddpgrade.kit.words import listed

ROLES = ("frozen", "dormant", "last", "halved", "discarded", "uncalled", "tied")
UNUSED = {
    "uncalled": "forward never calls their layer",
    "discarded": "forward calls their layer, but drops its output",
    "halved": "forward uses only their layer's weight",
    "tied": "their layer shares its weight with another, and is never called",
}


class Patchwork(nn.Module):
    """A model with layers of these names, of which `forward` touches the first five."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.order = names[:5]
        for name in sorted(names):
            self.add_module(name, nn.Linear(FEATURES, FEATURES))

    def forward(self, inputs: torch.Tensor) -> Any:
        first, second, last, halved, discarded = map(self.get_submodule, self.order)
        hidden = second(first(inputs)) @ halved.weight
        discarded(hidden)
        return last(hidden)


class Wrapper(NamedTuple):
    """The state of the DDP model that one rank returned."""

    searches: bool
    frozen: set[str]
    with_gradients: list[str]
    weights: torch.Tensor
    training: bool
    gradient: torch.Tensor | None  # of a later step; None if DDP refused to take one


def _wrap(answer: Answer, net: Patchwork, inputs: torch.Tensor) -> Wrapper | str:
    """The wrapper's state, or the name of what came back in its place."""
    model = answer(net, inputs)
    if not isinstance(model, DDP):
        return "None" if model is None else f"a {type(model).__name__}"
    named = list(model.module.named_parameters(remove_duplicate=False))
    frozen = {name for name, p in named if not p.requires_grad}
    stale = [name for name, p in named if p.grad is not None and p.grad.any()]
    state = frozen, stale, weights_of(model), model.module.training
    return Wrapper(model.find_unused_parameters, *state, _later_gradient(model, inputs))


def _later_gradient(model: DDP, inputs: torch.Tensor) -> torch.Tensor | None:
    """Only training shows which parameters DDP is waiting for."""
    try:
        for _ in range(3):
            model.zero_grad()
            model(inputs).sum().backward()
    except RuntimeError as error:
        if "Expected to have finished reduction" in str(error):
            return None
        if "does not require grad" not in str(error):  # as when all that is used is frozen
            raise
    return gradient_of(model)


@exercise(
    hints=[
        "You needn't read the model's code. Autograd can tell you which parameters the output "
        "depends on.",
        "Before wrapping, run the plain model on `inputs`, and call `backward()` on the sum of "
        "its output. What is in `.grad` of a parameter that took no part?",
        "Call `requires_grad_(False)` on each parameter whose `.grad` is `None`. Then clear the "
        "trial's gradients, and wrap last.",
    ],
)
def freeze_and_wrap(trial: Trial) -> None:
    # A layer's name doesn't give its role away.
    names = [f"layer{10 + number}" for number in trial.randperm(90)[: len(ROLES)]]
    layers = dict(zip(ROLES, names, strict=True))
    net = trial.seeded(Patchwork(names), shrink=3)
    net.get_submodule(layers["frozen"]).requires_grad_(False)
    net.get_submodule(layers["tied"]).weight = net.get_parameter(f"{layers['dormant']}.weight")
    # Behind a layer that starts at zero, the gradient is zero at first, but it is a gradient.
    nn.init.zeros_(net.get_parameter(f"{layers['last']}.weight"))
    inputs = PerRank(random_batch(trial)[0] for _ in trial.ranks)
    wrappers = trial.run(_wrap, net, inputs).results
    alone = copy.deepcopy(net)
    (alone(torch.cat(inputs)).sum() / trial.world_size).backward()
    for rank, wrapper in enumerate(wrappers):
        if isinstance(wrapper, str):
            raise Wrong("it must return the model in DDP.", f"Rank {rank} returned {wrapper}.")
        if wrapper.searches:
            advice = "That works, but costs time, and here the answer never changes."
            raise Wrong("it has DDP search for unused parameters in every step.", advice)
        _judge_frozen(rank, layers, wrapper.frozen)
        if stale := wrapper.with_gradients:
            seen = f"On rank {rank}, {listed(stale)} would carry them into the first step."
            raise Wrong("it leaves gradients behind.", seen)
        if not torch.equal(wrapper.weights, weights_of(net)):
            raise Wrong("it changes the model's weights.", "Freeze, but remove and train nothing.")
        seen = "It came in training mode, and must be ready to train."
        expect(wrapper.training, "it leaves the model in eval mode.", seen)
        if wrapper.gradient is None:
            raise Wrong(
                "DDP still waits for the unused parameters.",
                "Training raised 'Expected to have finished reduction'. DDP makes its list of "
                "parameters once, when it is built.",
            )
        seen = f"After a backward pass, rank {rank}'s gradient is not the mean of all ranks'."
        expect(
            close(wrapper.gradient, gradient_of(alone)),
            "the model doesn't train as it should.",
            seen,
        )


def _judge_frozen(rank: int, layers: dict[str, str], frozen: set[str]) -> None:
    def named(*roles: str) -> set[str]:
        return {f"{layers[role]}.{part}" for role in roles for part in ("weight", "bias")}

    in_use = named("dormant", "last") | {f"{layers[role]}.weight" for role in ("halved", "tied")}
    for role, why in UNUSED.items():
        if missed := named(role) - in_use - frozen:
            seen = f"On rank {rank}, {listed(sorted(missed))} still wait for a gradient: {why}."
            raise Wrong("some unused parameters are not frozen.", seen)
    if thawed := named("frozen") - frozen:
        raise Wrong("it thaws parameters that were frozen.", f"See {listed(sorted(thawed))}.")
    if used := in_use & frozen:
        seen = f"On rank {rank}, the output depends on {listed(sorted(used))}."
        if used == in_use - named("last"):
            seen += " A gradient that happens to be zero is not a missing one."
        elif used == {f"{layers[role]}.weight" for role in ("dormant", "tied")}:
            seen += " These are one tensor, which two layers share."
        raise Wrong("it freezes parameters that are in use.", seen)
