"""Getting a file onto every node's own disk, once."""

import os
from functools import partial

import torch.distributed as dist

from ddpgrade.exercises.lesson08_multi_node.disks import Disks, Download, disks, judge_downloads
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError, hangs
from ddpgrade.kit.words import name_ranks


def _fetch(answer: Answer, cluster: Disks) -> tuple[int, bytes | None]:
    rank = dist.get_rank()
    node = cluster.node_of[rank]
    # `launch` makes only nodes of equal size.
    os.environ.update(
        GROUP_RANK=str(node),
        GROUP_WORLD_SIZE=str(len(set(cluster.node_of))),
        LOCAL_RANK=str(cluster.ranks(node).index(rank)),
        LOCAL_WORLD_SIZE=str(len(cluster.ranks(node))),
    )
    path, download = cluster.path(node), Download(cluster.content)
    dist.barrier()  # so that ranks which all look for the file look at the same time
    answer(path, download)
    found = path.read_bytes() if path.exists() else None
    return download.calls, found


def _explain(cluster: Disks, error: LaunchError) -> Wrong | None:
    if hangs(error):
        return Wrong(
            "some ranks wait in a collective that others skip.",
            str(cluster),
            *str(error).splitlines(),
            "Can the ranks differ on the condition that leads to that line?",
        )
    return None


@exercise(
    world_sizes=(3, 4),
    hints=[
        "Two questions: which one rank of each node does the work, and how do the others know "
        "that it has finished? That the file exists doesn't tell them.",
        "Every node has exactly one local rank 0. Whether the file is there differs from node to "
        "node, so no collective may depend on it.",
        "If the local rank, as an int, is 0 and the path doesn't exist, download. Then every "
        "rank, outside that `if`, goes through a barrier.",
    ],
)
def fetch_once(trial: Trial) -> None:
    ranks = range(trial.world_size)
    halves = [2 * rank // len(ranks) for rank in ranks]
    # With halves alone, an answer that counts on two ranks to a node would pass at 3 and 4.
    lopsided = [int(0 < rank == ranks[-1]) for rank in ranks]
    content = trial.randn(64).numpy().tobytes()
    for node_of, stocked in [(lopsided, []), *((halves, [node]) for node in sorted(set(halves)))]:
        with disks(content, node_of, stocked) as cluster:
            run = trial.run(_fetch, cluster, explain=partial(_explain, cluster))
            calls, found = zip(*run.results, strict=True)
            judge_downloads(cluster, calls)
            _judge_files(cluster, calls, found)


def _judge_files(cluster: Disks, calls: tuple[int, ...], found: tuple[bytes | None, ...]) -> None:
    callers = [rank for rank, count in enumerate(calls) if count]
    for rank, node in enumerate(cluster.node_of):
        if found[rank] == cluster.content:
            continue
        path = cluster.path(node)
        if path.exists() and path.read_bytes() == cluster.content:
            raise Wrong(
                "a rank goes on before its node's file is complete.",
                str(cluster),
                f"When it returned on rank {rank}, the download was still under way.",
                "A download takes as long as it takes, and the file exists from its first byte.",
            )
        if not callers:
            raise Wrong(
                "nobody downloads the file.",
                str(cluster),
                "No rank called download. Is your condition ever true? The values of os.environ "
                "are strings.",
            )
        if not set(callers) & set(cluster.ranks(node)):
            raise Wrong(
                "a node is left without the file.",
                str(cluster),
                f"Only {name_ranks(callers)} called download, and node {node} has its own disk.",
            )
        raise Wrong(
            "the download doesn't end up at `path`.",
            f"Node {node} called download, but its file is missing or holds something else.",
        )
