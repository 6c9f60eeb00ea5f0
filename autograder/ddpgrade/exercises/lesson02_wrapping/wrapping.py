"""Choosing a rank's GPU, wrapping a model in DDP, and getting the model's own state back."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.exercises.lesson02_wrapping import models
from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, raised, refused
from ddpgrade.kit.expect import close, expect, expect_type, unless_wrong
from ddpgrade.kit.words import brief, counted, listed
from ddplab import Run
from ddplab.gpus import simulated_gpu, where
from ddplab.trace.events import Refusal


def _gpu_cluster(trial: Trial) -> dict[str, Any]:
    """Launch options for a GPU each. Nodes of one GPU would let `cuda:0` pass, so none has one."""
    nodes = trial.nodes if trial.nodes < trial.world_size else 1
    return {"nodes": nodes, "simulated_gpus": trial.world_size // nodes}


def _on_cluster(run: Run) -> str:
    gpus = counted(run.simulated_gpus or 0, "simulated GPU")
    return f"On {run.nodes} nodes with {gpus} each" if run.nodes > 1 else f"On a node with {gpus}"


def _asked_by_global_rank(error: LaunchError) -> bool:
    refusals = {rank: found.refusal for rank, found in error.diagnosis.raised.items()}
    return all(refusal == Refusal("no-such-gpu", rank) for rank, refusal in refusals.items())


def _on_cpu(error: LaunchError) -> bool:
    return error.run.simulated_gpus is None


GLOBAL_RANK = "it numbers the GPU by the global rank."
GLOBAL_RANK_ADVICE = "Ranks go on counting from node to node. Do GPUs?"
BAD_DEVICES = [
    Crash([raised(), _asked_by_global_rank], GLOBAL_RANK, GLOBAL_RANK_ADVICE, show="all"),
    Crash(refused("no-such-gpu"), "it asks for a GPU that the node doesn't have.", show="all"),
    Crash(
        raised("with a specified index"),
        "it gives set_device a device with no index.",
        'Plain "cuda" means the current GPU, so it can\'t say which one to make current.',
    ),
    Crash(
        raised("Invalid device string", "must be int, not str"),
        "PyTorch can't read that as a device.",
        'It takes 1 or "cuda:1", but not "1". Environment variables are strings.',
    ),
]


def _pick(answer: Answer) -> tuple[Any, int]:
    return answer(), torch.cuda.current_device()


@exercise(
    world_sizes=(3, 4),
    hints=[
        "Every node numbers its GPUs from 0. Which of a process's numbers also restarts at 0?",
        "`LOCAL_RANK` is in `os.environ`, as a string. A `torch.device` only names a GPU: it "
        "takes another call to make that GPU current.",
        'Build `torch.device("cuda", index)` from the local rank as an int, pass it to '
        "`torch.cuda.set_device`, and return it.",
    ],
)
def pick_device(trial: Trial) -> None:
    run = trial.run(_pick, crashes=BAD_DEVICES, **_gpu_cluster(trial))
    devices, current = zip(*run.results, strict=True)
    expect_type(devices, torch.device, "a torch.device", "torch.device(...) makes one.")
    indices, gpus = [device.index for device in devices], trial.world_size // run.nodes
    seen = f"{_on_cluster(run)}, the ranks returned {listed(map(str, devices))}."
    expect(all(d.type == "cuda" for d in devices), "it returns a device that isn't a GPU.", seen)
    if None in indices:
        advice = 'Plain "cuda" means whichever GPU is current when it is used. Say which one.'
        raise Wrong("the device has no index.", seen, advice)
    if run.nodes > 1 and indices == list(trial.ranks):
        raise Wrong(GLOBAL_RANK, seen, GLOBAL_RANK_ADVICE)
    expect(max(indices) < gpus, "it names a GPU that the node doesn't have.", seen)
    # Any pairing of a node's ranks with its GPUs works on a real cluster, so any is accepted.
    if len({(rank // gpus, index) for rank, index in enumerate(indices)}) < trial.world_size:
        mistake = "ranks on one node share a GPU." if any(indices) else "every rank takes GPU 0."
        raise Wrong(mistake, seen, "Which number tells the ranks of one node apart?")
    for rank, requests in enumerate(run.gpu_requests):
        expect(
            current[rank] == indices[rank],
            "it makes one GPU current and returns another."
            if any(request.action == "set_device" for request in requests)
            else "it names the right GPU, but never makes it current with set_device.",
            f"{_on_cluster(run)}, rank {rank} returned {devices[rank]}, and its current GPU was "
            f'then cuda:{current[rank]}. Anything sent to plain "cuda" would land there.',
        )


class WrappedModel(NamedTuple):
    """A rank's model, after its answer has wrapped it."""

    gpu: int | None
    place: str  # the same in words
    state: models.Tensors
    gradients: models.Tensors  # after one backward pass


def _wrap(answer: Answer, model: nn.Module, batch: Tensor, gpus: int) -> WrappedModel | Wrong:
    rank, device = dist.get_rank(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", rank % gpus)
        torch.cuda.set_device(device)
    wrapper = answer(model, device)
    if wrapper is None:
        return Wrong("it returns nothing.", f"Rank {rank} returned None, not the wrapper.")
    if type(wrapper) is nn.DataParallel:
        why = "It works inside one process, and never talks to the other ranks."
        return Wrong("nn.DataParallel is not DDP.", why)
    if not isinstance(wrapper, DDP):
        return Wrong(
            "it must return the DDP wrapper.",
            f"Rank {rank} returned an object of type {type(wrapper).__name__}. DDP(model) makes a "
            "new object, and only calls through that one are synchronised.",
        )
    if wrapper.module is not model:
        seen = f"On rank {rank}, its .module is something else: a copy, or another wrapper."
        return Wrong("the wrapper doesn't hold the model that was passed in.", seen)
    state = models.snapshot(model)
    models.after_backward(wrapper, batch, rank)
    return WrappedModel(simulated_gpu(wrapper), where(wrapper), state, models.gradients(model))


IDS_WITHOUT_GPU = raised("device_ids and output_device arguments")
ASKS_FOR_GPU = raised("CUDA", "NVIDIA", "accelerator")
BAD_WRAPS = [
    Crash(
        [IDS_WITHOUT_GPU, _on_cpu],
        "it passes device_ids for a model on the CPU.",
        "The CPU takes no device_ids: it can only name a GPU. When `device` is the CPU, leave "
        "it out or pass None.",
        show="nothing",
    ),
    Crash(IDS_WITHOUT_GPU, "the model is still on the CPU when DDP gets it.", show="all"),
    Crash(raised("has no len()", "a single element"), "device_ids must be a list of one device."),
    Crash(
        refused("no-such-gpu", "wrong-device-ids"),
        "it names another GPU than `device`.",
        show="all",
    ),
    Crash([ASKS_FOR_GPU, _on_cpu], "it asks for a GPU when `device` is the CPU.", show="all"),
    Crash([raised("Expected a cuda device"), _on_cpu], "it treats the CPU as a GPU."),
]


@exercise(
    world_sizes=(3, 4),
    hints=[
        "There are two steps, and their order matters. Where must the parameters be when DDP "
        "first sees them?",
        "Move, then wrap. If you pass `device_ids`, it has to be `None` for a model on the CPU; "
        '`device.type` is `"cpu"` or `"cuda"`.',
        "Call `model.to(device)` and wrap that in `DDP`. Either leave `device_ids` out, or make it "
        "a list that holds the device when that is a GPU.",
    ],
)
def wrap_model(trial: Trial) -> None:
    width = trial.randint(3, 6)
    batches = PerRank(trial.randn(size, width) for size in trial.uneven_sizes(4))
    for cluster, network in (
        ({}, models.small_network),
        (_gpu_cluster(trial), models.tied_network),
    ):
        gpus = cluster.get("simulated_gpus", 0)
        networks = PerRank(network(trial, width) for _ in trial.ranks)
        run = trial.run(_wrap, networks, batches, gpus, crashes=BAD_WRAPS, **cluster)
        _judge_replicas(unless_wrong(run.results), networks[0], batches)
    for rank, (replica, requests) in enumerate(zip(run.results, run.gpu_requests, strict=True)):
        given = f"{_on_cluster(run)}, rank {rank} was given cuda:{rank % gpus}"
        seen = f"{given}, and its model ended on {replica.place}."
        expect(replica.place != "cpu", "the model is never moved.", seen)
        expect(replica.gpu == rank % gpus, "the model isn't on `device`.", seen)
        if any(request.action == "wrap" and request.gpu != replica.gpu for request in requests):
            raise Wrong(
                "it wraps the model before moving it.",
                f"{given}, and its model got there only after DDP had been built around it.",
                "On real GPUs, DDP would be left watching for gradients in the old place.",
            )


def _judge_replicas(replicas: list[WrappedModel], model: nn.Module, batches: list[Tensor]) -> None:
    """`model` is rank 0's, as it was given."""
    start = models.snapshot(model)
    if name := models.first_change(start, replicas[0].state):
        seen = f"Rank 0's {name} has other values, or another dtype, than it came with."
        raise Wrong("it changes the model's values.", seen)
    for rank, replica in enumerate(replicas):
        if name := models.first_change(start, replica.state):
            raise Wrong(
                "the replicas don't start equal.",
                f"Rank {rank}'s {name} differs from rank 0's. DDP sees to that by itself, unless "
                "an option turns it off.",
            )
        for name, gradient in replicas[0].gradients.items():
            if not close(replica.gradients.get(name, []), gradient):
                seen = f"After a backward pass, ranks 0 and {rank} hold different ones for {name}."
                raise Wrong("the wrapper doesn't average gradients over all ranks.", seen)
    alone = [models.after_backward(copy.deepcopy(model), b, r) for r, b in enumerate(batches)]
    for name, mean in models.mean_of(list(map(models.gradients, alone))).items():
        expect(
            close(replicas[0].gradients.get(name, []), mean, 1e-3),
            "the wrapped model doesn't get the gradients that it should.",
            f"After a backward pass, that of {name} isn't the mean of what the ranks would get "
            "alone. Does it change anything about the model but its device?",
        )


def _states(
    answer: Answer, cases: list[tuple[nn.Module, bool]], caller: int
) -> list[dict[str, Any] | str]:
    """The state dicts that the answer returns on rank `caller`. Anything else is put into words."""
    given = [DDP(model) if wrapped else model for model, wrapped in cases]
    # One rank asks alone, as it would before saving, so a collective in the answer shows up.
    states = [answer(model) for model in given if dist.get_rank() == caller]
    return [dict(state) if isinstance(state, Mapping) else _described(state) for state in states]


def _described(value: Any) -> str:
    return "None" if value is None else f"an object of type {type(value).__name__}"


BAD_UNWRAPS = [
    Crash(raised("has no attribute 'module'"), "it fails on a model that isn't wrapped."),
    Crash(lambda e: e.kind == "deadlock", "it communicates, so one rank can't call it alone."),
]


@exercise(
    hints=[
        "Rather than mend the keys afterwards, ask the right object for its state dict.",
        "Having an attribute called `module` doesn't make a model a wrapper: anyone may give a "
        "layer that name. What does make it one?",
        "Test with `isinstance(model, DDP)`. If so, the model that you want is `model.module`.",
    ],
)
def plain_state_dict(trial: Trial) -> None:
    width = trial.randint(3, 6)
    layers = OrderedDict[str, Any](module=nn.Linear(width, width), head_module=nn.Linear(width, 1))
    awkward = models.randomized(trial, nn.Sequential(layers))
    nested = nn.Sequential(OrderedDict(module=models.small_network(trial, width)))
    kinds = {
        models.small_network(trial, width): "",
        awkward: " with layers called module and head_module",
        nested: " whose only layer is called module",
        models.tied_network(trial, width): " in float64, with a weight that two layers share",
    }
    cases = [(model, wrapped) for model in kinds for wrapped in (True, False)]
    caller = trial.ranks[-1] if trial.world_size % 2 else 0
    states = trial.run(_states, cases, caller, crashes=BAD_UNWRAPS).results[caller]
    for (model, wrapped), state in zip(cases, states, strict=True):
        given = f"On rank {caller}, given a {'wrapped' if wrapped else 'plain'} model{kinds[model]}"
        if isinstance(state, str):
            raise Wrong("it must return a state dict.", f"{given}, it returned {state}.")
        keys, own = list(state), model.state_dict()
        if set(keys) != set(own):
            seen = f"{given}, it returned the keys {keys}.", f"The model's own are {list(own)}."
            if set(keys) == {f"module.{name}" for name in own}:
                raise Wrong("the keys still have the wrapper's prefix.", *seen)
            if set(keys) == {name for name, _ in model.named_parameters()}:
                raise Wrong("the buffers are missing.", *seen)
            expect(model in (awkward, nested), "the keys aren't the model's own.", *seen)
            expect(not wrapped, "it removes more than the wrapper's prefix.", *seen)
            raise Wrong("it takes a plain model for a wrapper.", *seen)
        for name, value in state.items():
            if not models.identical(own[name], value):
                evidence = f"{given}, {name} is {brief(value)}, and isn't exactly the model's."
                raise Wrong("the keys are right, but not the values.", evidence)
