"""`load_weights`: a state dict with or without DDP's prefix, into a model with or without DDP."""

import itertools
import textwrap
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect

State = dict[str, Tensor]
Variant = Literal["", "tied weights", "float64 weights"]

_LAYER_NAMES = (("body", "head"), ("submodule", "head"), ("module", "head"), ("module",))


class PrefixCase(NamedTuple):
    """A model, and a state dict to load into it."""

    layers: tuple[str, ...]
    wrapped: bool
    prefixed: bool
    values: State  # under the plain model's own keys
    flaw: str = ""  # why the state doesn't fit the model
    variant: Variant = ""

    @property
    def state(self) -> State:
        return {"module." * self.prefixed + key: value for key, value in self.values.items()}

    def __str__(self) -> str:
        return (
            f"The model was {'in DDP' if self.wrapped else 'plain'}, with layers called "
            f"{list(self.layers)}{self.variant and ' and '}{self.variant}. The state was "
            f"saved from {'a wrapper' if self.prefixed else 'a plain model'}, with keys such as "
            f"{next(iter(self.state))!r}."
        )


class LoadResult(NamedTuple):
    error: str | None
    model_afterwards: State
    state_afterwards: State
    kept_parameters: bool
    loaded_a_layer: bool  # as if the layer called `module` were the whole model


def _model(layers: tuple[str, ...], width: int, variant: Variant = "") -> nn.Module:
    norms = {name: nn.BatchNorm1d(width) for name in layers}  # they have buffers too
    if variant == "tied weights":
        norms["head"].weight = norms["body"].weight
    return nn.ModuleDict(norms).to(torch.float64 if variant == "float64 weights" else torch.float32)


def _values(trial: Trial, model: nn.Module) -> State:
    """Random ones, which use every digit of their dtype."""
    state = model.state_dict()
    for value in state.values():
        value.copy_(trial.randn(*value.shape).double() * 100 / 7)
    return state


def _same(a: State, b: State) -> bool:
    return a.keys() == b.keys() and all(
        isinstance(a[key], Tensor) and a[key].dtype == value.dtype and torch.equal(a[key], value)
        for key, value in b.items()
    )


def _cases(trial: Trial, width: int) -> list[PrefixCase]:
    cases = []
    for layers, wrapped, prefixed in itertools.product(_LAYER_NAMES, (False, True), (False, True)):
        values = _values(trial, _model(layers, width))
        cases.append(PrefixCase(layers, wrapped, prefixed, values))
    for case in cases[:4]:
        fewer = {key: value for key, value in case.values.items() if key != "head.bias"}
        no_buffer = {key: value for key, value in case.values.items() if key != "head.running_var"}
        more = {**case.values, "tail.bias": trial.randn(width)}
        other = {key.replace("head.", "tail."): value for key, value in case.values.items()}
        cases += [
            case._replace(values=fewer, flaw="had no entry for `head.bias`"),
            case._replace(values=no_buffer, flaw="had no entry for the buffer `head.running_var`"),
            case._replace(values=more, flaw="had an entry for `tail.bias`, which the model lacks"),
            case._replace(values=other, flaw="had entries for `tail` in place of those for `head`"),
        ]
    variants: list[Variant] = ["tied weights", "float64 weights"]
    for variant, case in itertools.product(variants, cases[:4]):
        values = _values(trial, _model(case.layers, width, variant))
        cases.append(case._replace(values=values, variant=variant))
    return cases


def _load(answer: Answer, plain: nn.Module, wrapped: bool, given: State, catch: bool) -> LoadResult:
    state, error = {key: value.clone() for key, value in given.items()}, None
    model = DistributedDataParallel(plain) if wrapped else plain
    parameters, prefixes = list(plain.parameters()), []
    if layer := dict(plain.named_children()).get("module"):
        layer.register_load_state_dict_pre_hook(lambda _, __, prefix, *___: prefixes.append(prefix))
    try:
        answer(model, state)
    except Exception as raised:
        if not catch:
            raise
        error = textwrap.shorten(f"{type(raised).__name__}: {raised}", 160, placeholder=" ...")
    kept = list(map(id, parameters)) == list(map(id, plain.parameters()))
    return LoadResult(error, plain.state_dict(), state, kept, "" in prefixes)


def _refusal(case: PrefixCase, load: LoadResult) -> str:
    if load.loaded_a_layer:
        return "it takes a plain model with a layer called `module` for a wrapper."
    if case.variant:
        return f"it can't load into a model with {case.variant}."
    if case.layers != _LAYER_NAMES[0]:
        return "it takes part of a layer's name for DDP's prefix."
    if case.wrapped and not case.prefixed:
        return "it can't load a plain model's state into a wrapper."
    return f"it can't load a wrapper's state into a {'wrapper' if case.wrapped else 'plain model'}."


@exercise(
    hints=[
        "First find the plain model, and always load into that. A wrapper is an instance of `DDP`, "
        "and keeps the plain model in `.module`.",
        "The state's keys alone can't tell you whether they have the prefix, since a layer called "
        "`module` looks just the same. Which other keys can you compare them with?",
        "If the state's keys are the plain model's own, load it as it is. If not, build a new dict "
        "with `key.removeprefix(...)`, and let a strict load complain about whatever is left.",
    ],
)
def load_weights(trial: Trial) -> None:
    width = trial.randint(2, 5)
    cases = _cases(trial, width)
    # Nothing is special about the first case, so an error there shows the student's line.
    args = [
        (_model(case.layers, width, case.variant), case.wrapped, case.state, case is not cases[0])
        for case in cases
    ]
    by_case = trial.run_each(_load, args)
    for rank, loads in enumerate(zip(*by_case, strict=True)):
        for case, load in zip(cases, loads, strict=True):
            if case.flaw:
                seen = f"The state {case.flaw}, and nothing was raised."
                expect(load.error, "it accepts a state that doesn't fit the model.", seen)
                continue
            if load.error:
                raise Wrong(_refusal(case, load), str(case), load.error)
            if not _same(load.model_afterwards, case.values):
                raise Wrong(
                    "it raises no error, but the model doesn't get the values.",
                    str(case),
                    f"On rank {rank}, a parameter or a buffer then had other values than the "
                    "state's, or fewer of their digits.",
                )
            if not load.kept_parameters:
                raise Wrong(
                    "it gives the model new parameters, and not new values.",
                    "DDP and the optimizer hold on to the old ones, so the new ones wouldn't be "
                    "trained. Copy into the parameters that are there.",
                )
            if not _same(load.state_afterwards, case.state):
                raise Wrong(
                    "it changes the caller's dict.",
                    str(case),
                    f"Afterwards, its first key was {next(iter(load.state_afterwards), None)!r}."
                    if load.state_afterwards.keys() != case.state.keys()
                    else "Afterwards, it had the same keys and other values.",
                )
