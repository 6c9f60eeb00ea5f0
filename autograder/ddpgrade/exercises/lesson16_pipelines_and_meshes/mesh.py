"""`mesh_groups`: a working process group for this rank's column, and one for its row."""

from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, Mismatch, hangs
from ddpgrade.kit.expect import expect, unless_wrong
from ddpgrade.kit.forbidden import FORBIDDEN, forbid
from ddpgrade.kit.words import brief

_NOT_ALL = (
    "the ranks don't all create the same groups.",
    "Every rank calls `new_group` for every row and every column, in the same order.",
)
_CRASHES = [FORBIDDEN, Crash(Mismatch.MEMBERS, *_NOT_ALL), Crash(hangs, *_NOT_ALL)]


def _fault(groups: Any) -> Wrong | None:
    if isinstance(groups, tuple | list) and len(groups) == 2:
        if all(isinstance(group, dist.ProcessGroup) for group in groups):
            return None
        if any(group is dist.GroupMember.NON_GROUP_MEMBER for group in groups):
            return Wrong(
                "it returns a group that this rank isn't in.", "Keep the two that have it."
            )
    return Wrong("it must return a pair of process groups.", f"It returned {brief(groups)}.")


def _use(answer: Answer, replicas: int, stages: int, values: list[int]) -> list[tuple] | Wrong:
    """Each group's members, and the sum of their values by an all-reduce on it."""
    forbid("torch.distributed.device_mesh:DeviceMesh")
    fault = _fault(groups := answer(replicas, stages))
    dist.all_reduce(faults := torch.tensor(int(fault is not None)))
    if faults:  # a rank with sound groups would wait in them for the others
        return fault or []
    found = []
    for group in groups:
        dist.all_reduce(total := torch.tensor(values[dist.get_rank()]), group=group)
        found.append((dist.get_process_group_ranks(group), total.item()))
    return found


def _use_each(answer: Answer, shapes: list[tuple[int, int]], values: list[int]) -> list:
    return [_use(answer, *shape, values) for shape in shapes]


@exercise(
    hints=[
        "Write the lists of ranks first. With 2 replicas of 3 stages, the rows are [0, 1, 2] and "
        "[3, 4, 5], and the columns are [0, 3], [1, 4] and [2, 5].",
        "Call `dist.new_group` for all five lists on every rank, with no `if` around the call. "
        "Choose this rank's two groups afterwards.",
        "`divmod(dist.get_rank(), stages)` gives this rank's replica and stage. Its data group is "
        "the column of that stage, and its pipeline group the row of that replica.",
    ],
    world_sizes=(3, 6),
)
def mesh_groups(trial: Trial) -> None:
    size = trial.world_size
    shapes = [(size // stages, stages) for stages in range(2, size) if size % stages == 0]
    shapes = shapes[-1:] or [(1, size), (size, 1)]
    values = [trial.randint(1, 10**6) for _ in trial.ranks]
    results = trial.run(_use_each, shapes, values, crashes=_CRASHES).results
    for (replicas, stages), by_rank in zip(shapes, zip(*results, strict=True), strict=True):
        for rank, found in enumerate(unless_wrong(by_rank)):
            column = [other for other in trial.ranks if other % stages == rank % stages]
            row = [other for other in trial.ranks if other // stages == rank // stages]
            (data, _), (pipeline, _) = found
            seen = (
                f"With replicas={replicas} and stages={stages}, rank {rank} got {data} and "
                f"{pipeline}. Its data group is {column}, and its pipeline group {row}."
            )
            expect((data, pipeline) != (row, column), "its two groups are swapped.", seen)
            expect(data == column, "the data group has the wrong ranks.", seen)
            expect(pipeline == row, "the pipeline group has the wrong ranks.", seen)
            for members, total in found:
                works = total == sum(values[member] for member in members)
                expect(works, "an all-reduce on its group gives the wrong sum.", seen)
