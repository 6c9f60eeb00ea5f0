"""An all-reduce made of sends and recvs, judged by its result and by its traffic."""

import math

import torch
from torch import Tensor

from ddpgrade.exercises.lesson09_build_ddp.network import SlowNetwork, Transfer
from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, Mismatch
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.words import brief, counted
from ddplab.trace.events import POINT_TO_POINT, Call


@exercise(
    hints=[
        "Write two loops of `N - 1` rounds. In the picture, which chunk does rank `r` send in the "
        "first round, and which in the second? How is that related to the one it just received?",
        "Rank `r` begins by sending chunk `r`. From then on, in both phases, it sends the chunk "
        "that it received in the round before, and receives the chunk whose index is one lower, "
        "modulo `N`.",
        "Take `chunks = tensor.tensor_split(N)`, which are views. In each round: `isend` one "
        "chunk, `recv` into a new tensor shaped like the chunk that you expect "
        "(`torch.empty_like`), and wait. In the first phase, add what came to that chunk with "
        "`add_`; in the second, overwrite it with `copy_`.",
    ],
)
def ring_all_reduce(trial: Trial) -> None:
    ranks = trial.world_size
    _try(trial, ranks * trial.randint(4, 9), torch.float32)
    _try(trial, ranks * trial.randint(4, 9) + trial.randint(1, max(ranks - 1, 1)), torch.float64)
    _try(trial, max(ranks - 1, 1), torch.int64)


def _random(trial: Trial, length: int, dtype: torch.dtype) -> Tensor:
    """Numbers that need all the digits of their dtype."""
    if dtype.is_floating_point:
        return torch.randn(length, dtype=dtype, generator=trial.generator)
    return torch.randint(2**58, (length,), generator=trial.generator) + 2**57


def _reduce(answer: Answer, tensor: Tensor) -> tuple[Tensor, Tensor | None, list[Transfer]]:
    network = SlowNetwork()
    returned = answer(tensor)
    return tensor, returned if isinstance(returned, Tensor) else None, network.transfers


def _about_sizes(error: LaunchError) -> bool:
    out_of_range = any(found.type == "IndexError" for found in error.diagnosis.raised.values())
    return out_of_range or error.diagnosis.mismatch is Mismatch.SHAPES


def _try(trial: Trial, length: int, dtype: torch.dtype) -> None:
    ranks, tensors = trial.world_size, PerRank(_random(trial, length, dtype) for _ in trial.ranks)
    kind = str(dtype).removeprefix("torch.")
    case = f"With {ranks} ranks and {counted(length, 'element')} of {kind}"
    uneven = Crash(  # the even length has passed by then, so the length is the likely cause
        _about_sizes,
        "it fails when the world size doesn't divide the length.",
        given=f"{case}, there must still be {ranks} chunks, and the one that arrives may differ in "
        "size from the one that leaves.",
        show="all",
    )
    mixed = Crash(
        Mismatch.DTYPES, "it receives into another dtype than it sends.", given=f"{case}:"
    )
    crashes = [mixed, uneven] if length % ranks else [mixed]
    results = trial.run(_reduce, tensors, crashes=crashes).results
    for calls in trial.trace:
        _judge_neighbours(calls, ranks)
    for rank, (_, _, transfers) in enumerate(results):
        _judge_waits(rank, transfers)
    for rank, (got, returned, _) in enumerate(results):
        _judge_sum(rank, got, returned, tensors, case)
    chunks, longest = 2 * (ranks - 1), math.ceil(length / ranks)
    allowed = chunks * longest * dtype.itemsize
    for rank, calls in enumerate(trial.trace):
        if (sent := sum(call.bytes for call in calls if call.op == "send")) > allowed:
            raise Wrong(
                "the sum is right, but it sends too much.",
                f"{case}, rank {rank} sent {sent} bytes, {sent / tensors[0].nbytes:.2f} times the "
                f"tensor. A ring needs at most {allowed}: {chunks} chunks of {longest}.",
            )


def _judge_neighbours(calls: list[Call], ranks: int) -> None:
    for call in calls:
        seen = f"Rank {call.rank} called {call.op}. Only send, recv, isend and irecv are allowed."
        expect(call.op in POINT_TO_POINT, "it uses a collective.", seen)
        after, before = (call.rank + 1) % ranks, (call.rank - 1) % ranks
        if call.op == "send" and call.peer != after:
            seen = f"Of {ranks} ranks, rank {call.rank} sent to rank {call.peer}."
            rule = f"It may only send to rank {after}, and receive from rank {before}."
            raise Wrong("the messages don't follow the ring.", seen, rule)


def _judge_waits(rank: int, transfers: list[Transfer]) -> None:
    for transfer in transfers:
        if transfer.waited is None:
            seen = f"Rank {rank} returned with an i{transfer.op} that it never waited for."
            why = "Until wait() returns, nothing says that the message has been delivered."
            raise Wrong("it drops a handle without waiting for it.", seen, why)
        if transfer.touched:
            seen = f"Rank {rank} wrote to the tensor of an i{transfer.op} before its wait()."
            why = "What arrives would depend on the speed of the network."
            raise Wrong("it changes a tensor that is still on its way.", seen, why)


def _judge_sum(
    rank: int, got: Tensor, returned: Tensor | None, tensors: list[Tensor], case: str
) -> None:
    total = torch.stack(tensors).sum(0)
    if got.dtype != total.dtype:
        raise Wrong("the tensor's dtype has changed.", f"{case}, it became {brief(got)}.")
    if close(got, total):
        error = (got - total).abs().max().item()
        seen = f"{case}, rank {rank}'s sum is off by up to {error:.3g}."
        exact = error < 1e-12 or got.dtype == torch.float32
        expect(exact, "the sum loses digits.", seen, "Does a chunk pass through another dtype?")
        return
    if returned is not None and close(returned, total):
        advice = "Like dist.all_reduce, it must work in place. Slices are views; cat and pad copy."
        raise Wrong("it returns the sum, and doesn't leave it in the tensor.", advice)
    if got.shape != total.shape:
        raise Wrong("the tensor's shape has changed.", f"{case}, it became {brief(got)}.")
    right = torch.isclose(got.double(), total.double(), rtol=1e-4, atol=1e-5)
    at = int((~right).nonzero()[0])
    seen = (
        f"{case}, rank {rank} has the sum in {int(right.sum())} of them. At index {at} it has "
        f"{brief(got[at].item())}, and the sum is {brief(total[at].item())}."
    )
    if got.isnan().any():
        advice = "In this check, an irecv's tensor holds nan until its wait() returns."
        raise Wrong("it uses a chunk before it has arrived.", seen, advice)
    expect(not close(got * len(tensors), total), "it leaves the mean, not the sum.", seen)
    leftover = len(total) % len(tensors)
    if leftover and not right[-leftover:].any() and right[:-leftover].all():
        advice = "Every element must belong to a chunk, even if the chunks then differ in size."
        raise Wrong("the last elements are left out.", seen, advice)
    if right.any():
        advice = "Each finished chunk must reach every rank, and replace what is there."
        raise Wrong("only part of the tensor holds the sum.", seen, advice)
    advice = "Follow one chunk through the picture: who sends it in each round, and who adds?"
    raise Wrong("the result is not the sum.", seen, advice)
