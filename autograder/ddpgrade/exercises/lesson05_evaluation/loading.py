"""Loading weights that were saved from GPU 0, without every rank going there."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import brief
from ddplab.gpus import where

State = dict[str, torch.Tensor]

_SAVED_FROM = "cuda:0"


@dataclass(frozen=True)
class _Loaded:
    """What one call of the answer did."""

    device: str
    loaded_onto: set[str]
    result: Any
    wrapped: bool
    places: set[str]


def _network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout())


def _destination(map_location: Any) -> Any:
    """Where real GPUs would put this file's tensors. Simulated ones don't know their origin."""
    if isinstance(map_location, dict):
        return map_location.get(_SAVED_FROM, _SAVED_FROM)
    if callable(map_location):
        return _SAVED_FROM if map_location(torch.UntypedStorage(), _SAVED_FROM) is None else "cpu"
    return _SAVED_FROM if map_location is None else map_location


def _load_once(answer: Answer, model: nn.Module, path: str, device: torch.device) -> _Loaded:
    load = torch.load
    loaded: list[torch.Tensor] = []

    def watched(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        state = load(f, _destination(map_location), *args, **kwargs)
        loaded.extend(state.values())
        return state

    with mock.patch.object(torch, "load", watched):
        result = answer(model, path, device)
    places = set()
    if isinstance(result, nn.Module):
        # With assign=True a parameter is a new tensor on the loaded one's memory, and so its GPU.
        by_memory = {tensor.data_ptr(): where(tensor) for tensor in loaded}
        for tensor in (*result.parameters(), *result.buffers()):
            place = where(tensor)
            places.add(by_memory.get(tensor.data_ptr(), place) if place == "cpu" else place)
    wrapped = isinstance(result, DistributedDataParallel)
    return _Loaded(
        where(torch.ones(1).to(device)), set(map(where, loaded)), result, wrapped, places
    )


def _load_on_each_device(answer: Answer, state: State, width: int) -> list[_Loaded]:
    path = os.path.join(tempfile.gettempdir(), f"weights-{dist.get_rank()}.pt")
    torch.save(state, path)
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(gpu)
    return [_load_once(answer, _network(width), path, to) for to in (gpu, torch.device("cpu"))]


@exercise(
    hints=[
        "Two sets of tensors each need a place: the file's, and the model's. Which call decides "
        "for each?",
        "torch.load puts the file's tensors where they were saved from, unless map_location "
        "says otherwise. load_state_dict only copies values, and leaves the model where it is.",
        "Load with map_location set to the CPU or to device, and pass the result to "
        "load_state_dict. Then move the model to device, call eval(), and return it.",
    ],
)
def load_replica(trial: Trial) -> None:
    width = trial.randint(2, 6)
    state = {
        name: trial.randn(*tensor.shape).abs() if tensor.is_floating_point() else tensor + 5
        for name, tensor in _network(width).state_dict().items()
    }
    nodes = trial.nodes if trial.nodes < trial.world_size else 1
    run = trial.run(
        _load_on_each_device, state, width, nodes=nodes, simulated_gpus=trial.world_size // nodes
    )
    for outcomes in zip(*run.results, strict=True):
        _judge(state, outcomes)
    if calls := [call for calls in run.trace for call in calls]:
        raise Wrong(
            "it communicates.",
            f"Rank {calls[0].rank} made a {calls[0].op}, so no rank could call it alone.",
        )


def _judge(state: State, outcomes: Sequence[_Loaded]) -> None:
    for rank, outcome in enumerate(outcomes):
        model, given = outcome.result, f"Rank {rank} was given {outcome.device}"
        if outcome.wrapped:
            raise Wrong("it wraps the model in DDP.", "Evaluation has no gradients to average.")
        if not isinstance(model, nn.Module):
            raise Wrong("it must return the model.", f"Rank {rank} returned {brief(model)}.")
        if others := sorted(outcome.loaded_onto - {"cpu", outcome.device}):
            raise Wrong(
                "the file lands on a GPU that isn't this rank's device.",
                f"{given}, and torch.load put the tensors on {others[0]}.",
                f"The file was saved from {_SAVED_FROM}. Where does a load go, unless it is told?",
            )
        if outcome.places != {outcome.device}:
            raise Wrong(
                "the model is not on the device.",
                f"{given}, and its model is on {' and '.join(sorted(outcome.places))}.",
                "load_state_dict copies values into the model. It doesn't move it.",
            )
        own = model.state_dict()
        for name, saved in state.items():
            if name not in own or not close(own[name], saved):
                raise Wrong(
                    "the model doesn't have the file's values.",
                    f"On rank {rank}, {name!r} is not what was saved.",
                )
        if any(layer.training for layer in model.modules()):
            raise Wrong(
                "the model is in training mode.", "A state dict doesn't hold the model's mode."
            )
