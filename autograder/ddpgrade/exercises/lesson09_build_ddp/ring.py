"""An all-reduce made of sends and recvs, judged by its result and by its traffic."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ddpgrade.exercises.lesson09_build_ddp.network import Network, Transfer
from ddpgrade.kit import Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close
from ddpgrade.kit.words import brief, counted
from ddplab import Run
from ddplab.trace.events import POINT_TO_POINT


def _probe(
    answer: Callable[[Tensor], object], tensors: list[Tensor]
) -> tuple[Tensor, Tensor | None, list[Transfer]]:
    network, tensor = Network(), mine(tensors)
    returned = answer(tensor)
    return tensor, returned if isinstance(returned, Tensor) else None, network.transfers


def _require_neighbours(run: Run) -> None:
    for rank, calls in enumerate(run.trace):
        after, before = ((rank + offset) % run.world_size for offset in (1, -1))
        for call in calls:
            if call.op not in POINT_TO_POINT:
                raise Wrong(
                    "it uses a collective.",
                    f"Rank {rank} called {call.op}. Only send, recv, isend and irecv are allowed.",
                )
            if call.op == "send" and call.peer != after:
                raise Wrong(
                    "the messages don't follow the ring.",
                    f"Of {run.world_size} ranks, rank {rank} sent to rank {call.peer}. It may only "
                    f"send to rank {after}, and receive from rank {before}.",
                )


def _require_waits(run: Run) -> None:
    for rank, (_, _, transfers) in enumerate(run.results):
        for transfer in transfers:
            if transfer.waited is None:
                raise Wrong(
                    "it drops a handle without waiting for it.",
                    f"Rank {rank} returned with an i{transfer.op} that it never waited for. Until "
                    "wait() returns, nothing says that the message has been delivered.",
                )
            if transfer.touched:
                raise Wrong(
                    "it changes a tensor that is still on its way.",
                    f"Rank {rank} wrote to the tensor of an i{transfer.op} before its wait(). What "
                    "arrives would depend on the speed of the network.",
                )


def _require_sum(run: Run, tensors: list[Tensor], case: str) -> None:
    total = torch.stack(tensors).sum(0)
    for rank, (got, returned, _) in enumerate(run.results):
        if close(got, total):
            continue
        if returned is not None and close(returned, total):
            raise Wrong(
                "it returns the sum, and doesn't leave it in the tensor.",
                "Like dist.all_reduce, it must work in place. Slices are views; cat and pad copy.",
            )
        if got.shape != total.shape:
            raise Wrong("the tensor's shape has changed.", f"{case}, it became {brief(got)}.")
        right = torch.isclose(got, total, rtol=1e-4, atol=1e-5)
        at = int((~right).nonzero()[0])
        seen = (
            f"{case}, rank {rank} has the sum in {int(right.sum())} of them. At index {at} it has "
            f"{brief(got[at].item())}, and the sum is {brief(total[at].item())}."
        )
        if got.isnan().any():
            advice = "In this check, an irecv's tensor holds nan until its wait() returns."
            raise Wrong("it uses a chunk before it has arrived.", seen, advice)
        if close(got * run.world_size, total):
            raise Wrong("it leaves the mean, not the sum.", seen)
        leftover = len(total) % run.world_size
        if leftover and not right[-leftover:].any() and right[:-leftover].all():
            advice = "Every element must belong to a chunk, even if the chunks then differ in size."
            raise Wrong("the last elements are left out.", seen, advice)
        if right.any():
            advice = "Each finished chunk must reach every rank, and replace what is there."
            raise Wrong("only part of the tensor holds the sum.", seen, advice)
        advice = "Follow one chunk through the picture: who sends it in each round, and who adds?"
        raise Wrong("the result is not the sum.", seen, advice)


def _require_little_traffic(run: Run, tensor: Tensor, case: str) -> None:
    chunks, longest = 2 * (run.world_size - 1), math.ceil(len(tensor) / run.world_size)
    allowed = chunks * longest * tensor.element_size()
    for rank, calls in enumerate(run.trace):
        sent = sum(call.bytes for call in calls if call.op == "send")
        if sent > allowed:
            raise Wrong(
                "the sum is right, but it sends too much.",
                f"{case}, rank {rank} sent {sent} bytes, {sent / tensor.nbytes:.2f} times the "
                f"tensor. A ring needs at most {allowed}: {chunks} chunks of {longest}.",
            )


def _try(trial: Trial, length: int, dtype: torch.dtype) -> None:
    tensors = [trial.randn(length).to(dtype) for _ in range(trial.world_size)]
    case = f"With {trial.world_size} ranks and {counted(length, 'element')}"

    def explain(error: LaunchError) -> Wrong | None:
        # The even length has passed by now, so the lengths are the likely cause.
        about_sizes = "IndexError" in str(error) or "different shapes" in str(error)
        if length % trial.world_size == 0 or not about_sizes:
            return None
        return Wrong(
            "it fails when the world size doesn't divide the length.",
            f"{case}, there must still be {trial.world_size} chunks, and the one that arrives may "
            "differ in size from the one that leaves.",
            *str(error).splitlines(),
        )

    run = trial.run(_probe, tensors, explain=explain)
    _require_neighbours(run)
    _require_waits(run)
    _require_sum(run, tensors, case)
    _require_little_traffic(run, tensors[0], case)


@exercise(
    hints=[
        "Write two loops of N - 1 rounds. In the picture, which chunk does rank r send in the "
        "first round, and which in the second? How is that related to the one it just received?",
        "A rank begins by sending chunk r. From then on, in both halves, it sends the chunk that "
        "it received in the round before, and receives the one to the left of that, modulo N.",
        "Take chunks = tensor.tensor_split(N), which are views. In each round: isend one chunk, "
        "recv into torch.empty_like(the chunk that is due), and wait. In the first half, add what "
        "came to that chunk with add_; in the second, overwrite it with copy_.",
    ],
)
def ring_all_reduce(trial: Trial) -> None:
    ranks = trial.world_size
    _try(trial, ranks * trial.randint(4, 9), torch.float32)
    _try(trial, ranks * trial.randint(4, 9) + trial.randint(1, max(ranks - 1, 1)), torch.float64)
    _try(trial, max(ranks - 1, 1), torch.float32)
