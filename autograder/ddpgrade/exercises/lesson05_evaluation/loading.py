"""Loading weights that were saved from GPU 0, without every rank going there."""

import os
import tempfile
from typing import Any, NamedTuple

import torch
from torch import nn

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.aliases import rebind
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.words import brief
from ddplab.gpus import where
from ddplab.instrument.patching import patched

State = dict[str, torch.Tensor]

SAVED_FROM = "cuda:0"


class LoadedModel(NamedTuple):
    """What the answer returned on one rank, and where it put the tensors."""

    other: str | None  # a description of it, unless it is the model that the answer was given
    wrapped: bool
    state: State
    modes: set[bool]  # each layer's `training`
    given_device: str
    file_devices: set[str]
    model_devices: set[str]


def _network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout())


def _destination(map_location: Any) -> Any:
    """Where real GPUs would put this file's tensors. Simulated ones don't know their origin."""
    if isinstance(map_location, dict):
        return map_location.get(SAVED_FROM, SAVED_FROM)
    if callable(map_location):
        return SAVED_FROM if map_location(torch.UntypedStorage(), SAVED_FROM) is None else "cpu"
    return SAVED_FROM if map_location is None else map_location


def _load(answer: Answer, state: State, width: int, on_gpu: bool) -> LoadedModel:
    path = os.path.join(tempfile.gettempdir(), f"weights-{os.environ['RANK']}.pt")
    torch.save(state, path)
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(gpu)
    device, load, loaded = gpu if on_gpu else torch.device("cpu"), torch.load, []

    def watched(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        found = load(f, _destination(map_location), *args, **kwargs)
        loaded.extend(found.values())
        return found

    model = _network(width)
    with patched("torch:load", lambda _: rebind(load, watched)):
        returned = answer(model, path, device)
    rebind(watched, load)
    tensors = (*model.parameters(), *model.buffers())
    # With assign=True a parameter is a new tensor on the loaded one's memory, and so its GPU.
    by_memory = {tensor.data_ptr(): where(tensor) for tensor in loaded}
    places = {
        by_memory.get(t.data_ptr(), "cpu") if where(t) == "cpu" else where(t) for t in tensors
    }
    other = "another module" if isinstance(returned, nn.Module) else brief(returned)
    return LoadedModel(
        None if returned is model else other,
        isinstance(returned, nn.parallel.DistributedDataParallel),
        model.state_dict(),
        {layer.training for layer in model.modules()},
        where(torch.ones(1).to(device)),
        set(map(where, loaded)),
        places,
    )


@exercise(
    hints=[
        "Two sets of tensors each end up on a device: the file's, and the model's. Which call "
        "chooses the device for each?",
        "`torch.load` puts the file's tensors where they were saved from, unless `map_location` "
        "says otherwise. `load_state_dict` only copies values, and leaves the model where it is.",
        "Load with `map_location` set to the CPU or to `device`, and pass the result to "
        "`load_state_dict`. Then move the model to `device`, call `eval()`, and return it.",
    ],
)
def load_replica(trial: Trial) -> None:
    width = trial.randint(2, 6)
    state = {
        name: trial.randn(*tensor.shape).abs() if tensor.is_floating_point() else tensor + 5
        for name, tensor in _network(width).state_dict().items()
    }
    nodes = trial.nodes if trial.nodes < trial.world_size else 1
    cases = [(state, width, on_gpu) for on_gpu in (True, False)]
    by_case = trial.run_each(_load, cases, nodes=nodes, simulated_gpus=trial.world_size // nodes)
    for replicas in by_case:
        for rank, replica in enumerate(replicas):
            _judge(state, rank, replica)
    if calls := [call for calls in trial.trace for call in calls]:
        seen = f"Rank {calls[0].rank} made a {calls[0].op}, so no rank could call it alone."
        raise Wrong("it communicates.", seen)


def _judge(state: State, rank: int, replica: LoadedModel) -> None:
    given = f"Rank {rank} was given {replica.given_device}"
    if replica.wrapped:
        raise Wrong("it wraps the model in DDP.", "Evaluation has no gradients to average.")
    if replica.other is not None:
        raise Wrong("it must return the model.", f"Rank {rank} returned {replica.other}.")
    if others := sorted(replica.file_devices - {"cpu", replica.given_device}):
        raise Wrong(
            "the file lands on a GPU that isn't this rank's device.",
            f"{given}, and torch.load put the tensors on {others[0]}.",
            f"The file was saved from {SAVED_FROM}. Where does a load go, unless it is told?",
        )
    if replica.model_devices != {replica.given_device}:
        raise Wrong(
            "the model is not on the device.",
            f"{given}, and its model is on {' and '.join(sorted(replica.model_devices))}.",
            "load_state_dict copies values into the model. It doesn't move it.",
        )
    for name, saved in state.items():
        same = name in replica.state and close(replica.state[name], saved)
        seen = f"On rank {rank}, {name!r} is not what was saved."
        expect(same, "the model doesn't have the file's values.", seen)
    if replica.modes != {False}:
        raise Wrong("the model is in training mode.", "A state dict doesn't hold the model's mode.")
