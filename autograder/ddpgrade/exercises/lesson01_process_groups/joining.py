"""Finding one's place in the cluster, and joining the group."""

import torch
import torch.distributed as dist

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, Mismatch, raised, refused
from ddpgrade.kit.expect import expect, expect_type

NO_GROUP = Crash(
    raised("has not been initialized"),
    "it asks a process group that doesn't exist yet.",
    "Read the environment.",
    show="nothing",
)
BAD_JOINS = [
    Crash(raised("NCCL"), "it asks for NCCL on a machine without a GPU.", show="all"),
    Crash(refused("no-store"), "it replaces the meeting address that the launcher chose."),
    Crash(Mismatch.RANK, "two processes claim the same rank.", show="all"),
    Crash(Mismatch.WORLD_SIZE, "it joins a group of the wrong size.", show="all"),
]


@exercise(
    world_sizes=(3, 6),
    hints=[
        "Everything you need is in `os.environ`, where every value is a string.",
        "With 3 ranks on each node, ranks 0 to 2 are on node 0 and ranks 3 to 5 on node 1. "
        "Which operation turns rank 4 and 3 ranks per node into node 1?",
        "The local rank has a variable of its own. The node is the rank divided by "
        "`LOCAL_WORLD_SIZE`, rounded down.",
    ],
)
def find_place(trial: Trial) -> None:
    places = trial.call(nodes=trial.nodes, init=False, crashes=[NO_GROUP])
    expect_type(places, tuple, "a tuple (node, local_rank)")
    cluster = f"With {trial.world_size} ranks on {trial.nodes} nodes"
    expected = [divmod(rank, trial.world_size // trial.nodes) for rank in trial.ranks]
    for rank, place in enumerate(places):
        if [type(part) for part in place] != [int, int]:
            raise Wrong(
                "both parts of the pair must be ints.",
                f"Rank {rank} returned {place!r}. Environment variables are strings, and / "
                "makes a float.",
            )
    for rank, (place, (node, local_rank)) in enumerate(zip(places, expected, strict=True)):
        if place == (node, local_rank):
            continue
        seen = f"{cluster}, rank {rank} returned {place}; its place is {(node, local_rank)}."
        if places == [pair[::-1] for pair in expected]:
            raise Wrong("the two numbers are the wrong way round.", seen)
        if place[1] != local_rank:
            raise Wrong("the local rank is wrong.", seen, "It starts again from 0 on each node.")
        raise Wrong("the node is wrong.", seen, "How many ranks come before each new node?")


def _join(answer: Answer, number: int) -> int | None:
    """The sum of the ranks' numbers, by an all_reduce afterwards; None if there is no group."""
    answer()
    if not dist.is_initialized():
        return None
    total = torch.tensor([number])
    dist.all_reduce(total)
    return int(total)


@exercise(
    world_sizes=(2, 3, 4),
    hints=[
        "One call to `dist.init_process_group` does it. Which of its arguments can it find "
        "by itself?",
        "By default (`env://`) it reads `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`. "
        "The launcher has set those, so don't pass them or set them by hand.",
        "That leaves the backend. Name the one that needs no GPU, or choose by "
        "`torch.cuda.is_available()`.",
    ],
)
def init_group(trial: Trial) -> None:
    nodes = trial.nodes if trial.world_size > 3 else 1
    numbers = PerRank(trial.randint(1, 2**40) for _ in trial.ranks)
    totals = trial.run(_join, numbers, nodes=nodes, init=False, crashes=BAD_JOINS).results
    if None in totals:
        raise Wrong(
            "there is no group when it returns.",
            f"On rank {totals.index(None)}, dist.is_initialized() was False afterwards. "
            "Join the group, and leave it open for the caller.",
        )
    connected = totals == [sum(numbers)] * trial.world_size
    expect(
        connected, "the group doesn't connect the ranks.", "An all_reduce left some of them out."
    )
