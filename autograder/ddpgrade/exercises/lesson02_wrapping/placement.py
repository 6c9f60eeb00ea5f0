"""Which GPU a rank takes, and how its model gets there and into DDP."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.exercises.lesson02_wrapping.models import (
    State,
    first_change,
    gradients,
    small_network,
    snapshot,
)
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.words import counted, listed
from ddplab import Run
from ddplab.gpus import simulated_gpu, where


def _cluster(trial: Trial) -> dict[str, Any]:
    """A GPU for each rank. Nodes of one GPU would let `cuda:0` pass, so those become one node."""
    nodes = trial.nodes if trial.nodes < trial.world_size else 1
    return {"nodes": nodes, "simulated_gpus": trial.world_size // nodes}


def _on_cluster(run: Run) -> str:
    gpus = counted(run.simulated_gpus or 0, "simulated GPU")
    return f"On {run.nodes} nodes with {gpus} each" if run.nodes > 1 else f"On a node with {gpus}"


def _pick(answer: Answer) -> tuple[Any, int]:
    return answer(), torch.cuda.current_device()


def _global_rank(*evidence: str) -> Wrong:
    return Wrong(
        "it numbers the GPU by the global rank.",
        *evidence,
        "Ranks go on counting from node to node. Do GPUs?",
    )


def _explain_pick(error: LaunchError) -> Wrong | None:
    text, lines = str(error), str(error).splitlines()
    if "invalid device ordinal" in text:
        if all(f"no cuda:{rank}." in error.tracebacks.get(rank, "") for rank in error.ranks):
            return _global_rank(*lines)
        return Wrong("it asks for a GPU that the node doesn't have.", *lines)
    if "with a specified index" in text:
        return Wrong(
            "it gives set_device a device with no index.",
            *lines,
            'Plain "cuda" means the current GPU, so it can\'t say which one to make current.',
        )
    if "Invalid device string" in text or "must be int, not str" in text:
        return Wrong(
            "PyTorch can't read that as a device.",
            *lines,
            'It takes 1 or "cuda:1", but not "1". Environment variables are strings.',
        )
    return None


@exercise(
    world_sizes=(3, 4),
    hints=[
        "Every node numbers its GPUs from 0. Which of a process's numbers does that too?",
        "LOCAL_RANK is in os.environ, as a string. Making a torch.device only names a GPU: it "
        "takes another call to make that GPU current.",
        'Build torch.device("cuda", index) from the local rank as an int, pass it to '
        "torch.cuda.set_device, and return it.",
    ],
)
def pick_device(trial: Trial) -> None:
    run = trial.run(_pick, explain=_explain_pick, **_cluster(trial))
    devices, current = zip(*run.results, strict=True)
    expect_type(devices, torch.device, "a torch.device", "torch.device(...) makes one.")
    seen = f"{_on_cluster(run)}, the ranks returned {listed(map(str, devices))}."
    if any(device.type != "cuda" for device in devices):
        raise Wrong("it returns a device that isn't a GPU.", seen)
    indices = [device.index for device in devices]
    if None in indices:
        raise Wrong(
            "the device has no index.",
            seen,
            'Plain "cuda" means whichever GPU is current when it is used. Say which one.',
        )
    gpus = trial.world_size // run.nodes
    if max(indices) >= gpus:
        if indices == list(range(trial.world_size)):
            raise _global_rank(seen)
        raise Wrong("it names a GPU that the node doesn't have.", seen)
    # Any pairing of a node's ranks with its GPUs works on a real cluster, so any is accepted.
    if any(
        len(set(indices[first : first + gpus])) < gpus for first in range(0, len(indices), gpus)
    ):
        mistake = "ranks on one node share a GPU." if any(indices) else "every rank takes GPU 0."
        raise Wrong(mistake, seen, "Which number tells the ranks of one node apart?")
    for rank, requests in enumerate(run.gpu_requests):
        if current[rank] == indices[rank]:
            continue
        called = any(request.action == "set_device" for request in requests)
        raise Wrong(
            "it makes one GPU current and returns another."
            if called
            else "it names the right GPU, but never makes it current with set_device.",
            f"{_on_cluster(run)}, rank {rank} returned {devices[rank]}, and its current GPU was "
            f'then cuda:{current[rank]}. Anything sent to plain "cuda" would land there.',
        )


@dataclass(frozen=True)
class _Wrapped:
    """What a rank found out about the wrapper that its answer returned."""

    holds_model: bool
    gpu: int | None
    place: str
    state: State
    gradients: State


def _wrap(
    answer: Answer, models: list[nn.Module], batches: list[torch.Tensor], gpus: int
) -> _Wrapped | str | None:
    """Anything but a wrapper comes back as the name of its type, or None."""
    model, device = mine(models), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", dist.get_rank() % gpus)
        torch.cuda.set_device(device)
    wrapper = answer(model, device)
    if not isinstance(wrapper, DistributedDataParallel):
        return None if wrapper is None else type(wrapper).__name__
    state = snapshot(wrapper.module)
    if wrapper.module is model:
        wrapper(mine(batches)).square().mean().backward()
    return _Wrapped(
        wrapper.module is model, simulated_gpu(wrapper), where(wrapper), state, gradients(model)
    )


def _explain_wrap(error: LaunchError) -> Wrong | None:
    text, lines = str(error), str(error).splitlines()
    on_gpus = error.run.simulated_gpus is not None
    if "device_ids and output_device arguments" in text:
        if on_gpus:
            return Wrong("the model is still on the CPU when DDP gets it.", *lines)
        return Wrong(
            "it passes device_ids for a model on the CPU.",
            "The CPU takes no device_ids: it can only name a GPU. When `device` is the CPU, leave "
            "it out or pass None.",
        )
    if "has no len()" in text or "a single element" in text:
        return Wrong("device_ids must be a list of one device.", *lines)
    if "invalid device ordinal" in text or "but device_ids names" in text:
        return Wrong("it names another GPU than `device`.", *lines)
    if not on_gpus and any(word in text for word in ("CUDA", "NVIDIA", "accelerator")):
        return Wrong("it asks for a GPU when `device` is the CPU.", *lines)
    if not on_gpus and "Expected a cuda device" in text:
        return Wrong("it treats the CPU as a GPU.", *lines)
    return None


@exercise(
    world_sizes=(3, 4),
    hints=[
        "There are two steps, and their order matters. Where must the parameters be when DDP "
        "first sees them?",
        "Move, then wrap. If you pass device_ids, it has to be None for a model on the CPU; "
        'device.type is "cpu" or "cuda".',
        "Call model.to(device) and return DDP of that. Either leave device_ids out, or make it "
        "a list that holds the device when that is a GPU.",
    ],
)
def wrap_model(trial: Trial) -> None:
    width = trial.randint(3, 6)
    models = [small_network(trial, width) for _ in range(trial.world_size)]
    batches = [trial.randn(size, width) for size in trial.uneven_sizes(4)]
    run = trial.run(_wrap, models, batches, 0, explain=_explain_wrap)
    _judge_replicas(run, snapshot(models[0]))
    cluster = _cluster(trial)
    gpus = cluster["simulated_gpus"]
    run = trial.run(_wrap, models, batches, gpus, explain=_explain_wrap, **cluster)
    _judge_replicas(run, snapshot(models[0]))
    for rank, (found, requests) in enumerate(zip(run.results, run.gpu_requests, strict=True)):
        given = f"{_on_cluster(run)}, rank {rank} was given cuda:{rank % gpus}"
        if found.gpu != rank % gpus:
            raise Wrong(
                "the model is never moved."
                if found.place == "cpu"
                else "the model isn't on `device`.",
                f"{given}, and its model ended on {found.place}.",
            )
        if any(request.action == "wrap" and request.gpu != found.gpu for request in requests):
            raise Wrong(
                "it wraps the model before moving it.",
                f"{given}, and its model got there only after DDP had been built around it.",
                "On real GPUs, DDP would be left watching for gradients in the old place.",
            )


def _judge_replicas(run: Run, start: State) -> None:
    for rank, found in enumerate(run.results):
        if found is None:
            raise Wrong("it returns nothing.", f"Rank {rank} returned None, not the wrapper.")
        if found == "DataParallel":
            raise Wrong(
                "nn.DataParallel is not DDP.",
                "It works inside one process, and never talks to the other ranks.",
            )
        if isinstance(found, str):
            raise Wrong(
                "it must return the DDP wrapper.",
                f"Rank {rank} returned an object of type {found}. DDP(model) makes a new "
                "object, and only calls through that one are synchronised.",
            )
        if not found.holds_model:
            raise Wrong(
                "the wrapper doesn't hold the model that was passed in.",
                f"On rank {rank}, its .module is something else: a copy, or another wrapper.",
            )
    first = run.results[0]
    if name := first_change(start, first.state):
        raise Wrong("it changes the model's values.", f"Rank 0's {name} is not what it was.")
    for rank, found in enumerate(run.results):
        if name := first_change(start, found.state):
            raise Wrong(
                "the replicas don't start equal.",
                f"Rank {rank}'s {name} differs from rank 0's. DDP sees to that by itself, unless "
                "an option turns it off.",
            )
        for name, gradient in first.gradients.items():
            if not close(found.gradients.get(name, []), gradient):
                raise Wrong(
                    "the wrapper doesn't average gradients over all ranks.",
                    f"After a backward pass, ranks 0 and {rank} hold different ones for {name}.",
                )
