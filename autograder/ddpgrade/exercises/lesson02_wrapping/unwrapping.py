"""Getting a model's own state back out of DDP."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.exercises.lesson02_wrapping.models import (
    randomized,
    small_network,
    snapshot,
)
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.words import brief


def _states(answer: Answer, cases: list[tuple[nn.Module, bool]]) -> list[Any]:
    models = [DistributedDataParallel(model) if wrapped else model for model, wrapped in cases]
    # One rank asks alone, as it would before saving, so a collective in the answer shows up.
    if dist.get_rank() != 0:
        return []
    states = [answer(model) for model in models]
    return [dict(state) if isinstance(state, Mapping) else type(state).__name__ for state in states]


def _explain_state(error: LaunchError) -> Wrong | None:
    if "has no attribute 'module'" in str(error):
        return Wrong("it fails on a model that isn't wrapped.", *str(error).splitlines())
    if error.kind == "deadlock":
        return Wrong(
            "it communicates, so one rank can't call it alone.", *str(error).splitlines()[:-1]
        )
    return None


@exercise(
    hints=[
        "Rather than mend the keys afterwards, ask the right object for its state dict.",
        "Having an attribute called module doesn't make a model a wrapper: anyone may give a "
        "layer that name. What does make it one?",
        "Test with isinstance(model, DDP). If so, the model that you want is model.module.",
    ],
)
def plain_state_dict(trial: Trial) -> None:
    width = trial.randint(3, 6)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        module=nn.Linear(width, width), head_module=nn.Linear(width, 1)
    )
    usual, awkward = small_network(trial, width), randomized(trial, nn.Sequential(layers))
    cases = [(usual, True), (usual, False), (awkward, True), (awkward, False)]
    states = trial.run(_states, cases, explain=_explain_state).results[0]
    for (model, wrapped), state in zip(cases, states, strict=True):
        given = "Given a wrapped model" if wrapped else "Given a plain model"
        given += " with layers called module and head_module" if model is awkward else ""
        if isinstance(state, str):
            what = "None" if state == "NoneType" else f"an object of type {state}"
            raise Wrong("it must return a state dict.", f"{given}, it returned {what}.")
        expected = snapshot(model)
        if state.keys() != expected.keys():
            raise Wrong(
                _mistake_in_keys(set(state), model, wrapped, model is awkward),
                f"{given}, it returned the keys {list(state)}.",
                f"The model's own are {list(expected)}.",
            )
        for name, value in state.items():
            if not isinstance(value, torch.Tensor) or not torch.equal(value, expected[name]):
                raise Wrong(
                    "the keys are right, but not the values.",
                    f"{given}, {name} is {brief(value)}, and doesn't equal the model's.",
                )


def _mistake_in_keys(keys: set[str], model: nn.Module, wrapped: bool, awkward: bool) -> str:
    if keys == {f"module.{name}" for name in model.state_dict()}:
        return "the keys still have the wrapper's prefix."
    if keys == dict(model.named_parameters()).keys():
        return "the buffers are missing."
    if not awkward:
        return "the keys aren't the model's own."
    if wrapped:
        return "it removes more than the wrapper's prefix."
    return "it takes a plain model for a wrapper."
