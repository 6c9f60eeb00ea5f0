"""Finding one's place in the cluster, and joining the group."""

import os
from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.checking.evidence import require_type
from ddpgrade.checking.exercise import exercise
from ddpgrade.checking.trial import Answer, Trial
from ddpgrade.checking.verdict import Wrong
from ddpgrade.exercises.process_groups import LESSON
from ddplab import LaunchError


def _call(answer: Answer) -> Any:
    return answer()


@exercise(
    "find_place",
    LESSON,
    world_sizes=(3, 6),
    hints=[
        "Everything you need is in os.environ, where every value is a string.",
        "With 3 ranks on each node, ranks 0 to 2 are on node 0 and ranks 3 to 5 on node 1. "
        "Which operation takes 4 and 3 to 1?",
        "The local rank has a variable of its own. The node is the rank divided by "
        "LOCAL_WORLD_SIZE, rounded down.",
    ],
)
def find_place(trial: Trial) -> None:
    def needs_group(error: LaunchError) -> Wrong | None:
        if "has not been initialized" not in str(error):
            return None
        return Wrong("it asks a process group that doesn't exist yet.", "Read the environment.")

    per_node = trial.world_size // trial.nodes
    places = trial.run(_call, nodes=trial.nodes, init=False, explain=needs_group).results
    require_type(places, tuple, "a tuple (node, local_rank)")
    cluster = f"With {trial.world_size} ranks on {trial.nodes} nodes"
    expected = [divmod(rank, per_node) for rank in range(trial.world_size)]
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


def _join(answer: Answer) -> str | None:
    """What is amiss with the group that `answer` leaves, if anything."""
    size = int(os.environ["WORLD_SIZE"])
    answer()
    if not dist.is_initialized():
        return "absent"
    count = torch.ones(1)
    dist.all_reduce(count)
    return None if count.item() == size else "unconnected"


def _explain_join(error: LaunchError) -> Wrong | None:
    text, lines = str(error), str(error).splitlines()
    if "NCCL" in text:
        return Wrong("it asks for NCCL on a machine without a GPU.", *lines)
    if "no store is listening" in text:
        return Wrong("it replaces the meeting address that the launcher chose.", *lines)
    if "wrong rank or world size" in text:
        if all(
            row.doing.endswith(f" of {error.run.world_size}") for row in error.diagnosis.evidence
        ):
            return Wrong("two processes claim the same rank.", *lines)
        return Wrong("it joins a group of the wrong size.", *lines)
    return None


@exercise(
    "init_group",
    LESSON,
    world_sizes=(2, 3, 4),
    hints=[
        "One call to dist.init_process_group does it. Which of its arguments can it find "
        "by itself?",
        "Left to its default, env://, it reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. "
        "Anything that you pass or set by hand can only disagree with the launcher.",
        "That leaves the backend. Name the one that needs no GPU, or choose by "
        "torch.cuda.is_available().",
    ],
)
def init_group(trial: Trial) -> None:
    nodes = trial.nodes if trial.world_size > 3 else 1
    faults = trial.run(_join, nodes=nodes, init=False, explain=_explain_join).results
    if "absent" in faults:
        raise Wrong(
            "there is no group when it returns.",
            f"On rank {faults.index('absent')}, dist.is_initialized() was False afterwards. "
            "Join the group, and leave it open for the caller.",
        )
    if any(faults):
        raise Wrong("the group doesn't connect the ranks.", "An all_reduce reached no one else.")
