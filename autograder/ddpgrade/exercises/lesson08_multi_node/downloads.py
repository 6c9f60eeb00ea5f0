"""Getting a file onto every node's own disk, once."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, hangs
from ddpgrade.kit.pacing import let_the_others_run, shorten_sleeps
from ddpgrade.kit.words import listed, name_ranks


@dataclass(frozen=True)
class Disks:
    """A folder for each node. Those in `stocked` have the file from an earlier job."""

    folder: Path
    content: bytes
    node_of: Sequence[int]  # by rank
    stocked: Sequence[int]

    def path(self, node: int) -> Path:
        return self.folder / f"node-{node}" / "data.pt"

    def read(self, node: int) -> bytes:
        return self.path(node).read_bytes() if self.path(node).is_file() else b""

    def ranks(self, node: int) -> list[int]:
        return [rank for rank, own in enumerate(self.node_of) if own == node]

    def __str__(self) -> str:
        nodes = sorted(set(self.node_of))
        layout = "; ".join(f"node {node} had {name_ranks(self.ranks(node))}" for node in nodes)
        stocked = listed(f"node {node}" for node in self.stocked) if self.stocked else "no node"
        return f"{layout.capitalize()}. At the start, {stocked} had the file."


@contextlib.contextmanager
def temporary_disks(content: bytes, node_of: list[int], stocked: list[int]) -> Iterator[Disks]:
    with tempfile.TemporaryDirectory(prefix="ddplab-", ignore_cleanup_errors=True) as folder:
        disks = Disks(Path(folder).absolute(), content, node_of, stocked)
        for node in set(node_of):
            disks.path(node).parent.mkdir()
        for node in stocked:
            disks.path(node).write_bytes(content)
        yield disks


class SlowDownload:
    """A rank's slow `download` function, which counts its calls and writes the file in halves."""

    def __init__(self, content: bytes) -> None:
        self.calls = 0
        self._content = content
        shorten_sleeps()

    def __call__(self, path: str | os.PathLike[str]) -> None:
        self.calls += 1
        half = len(self._content) // 2
        # Else the first rank to look would make the file at once, and the rest would not download.
        let_the_others_run()
        with open(path, "wb", buffering=0) as file:
            file.write(self._content[:half])
            let_the_others_run()
            file.write(self._content[half:])


def expect_no_spare_download(disks: Disks, calls_by_rank: Sequence[int]) -> None:
    for node in sorted(set(disks.node_of)):
        callers = [rank for rank in disks.ranks(node) if calls_by_rank[rank]]
        count = sum(calls_by_rank[rank] for rank in callers)
        if count and node in disks.stocked:
            seen = f"Yet {name_ranks(callers)} called download."
            raise Wrong("it downloads a file that is already there.", str(disks), seen)
        if count > 1:
            seen = f"On node {node}, download was called {count} times, by {name_ranks(callers)}."
            raise Wrong("a node downloads more than once.", str(disks), seen)


def _fetch(answer: Answer, disks: Disks) -> tuple[int, bytes]:
    """How often this rank downloaded, and what its node's file held afterwards."""
    node = disks.node_of[dist.get_rank()]
    os.environ.update(  # by hand, since `launch` makes only nodes of equal size
        GROUP_RANK=str(node),
        GROUP_WORLD_SIZE=str(len(set(disks.node_of))),
        LOCAL_RANK=str(disks.ranks(node).index(dist.get_rank())),
        LOCAL_WORLD_SIZE=str(len(disks.ranks(node))),
    )
    download = SlowDownload(disks.content)
    dist.barrier()  # so that ranks which all look for the file look at the same time
    answer(disks.path(node), download)
    return download.calls, disks.read(node)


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
    halves = [2 * rank // trial.world_size for rank in trial.ranks]
    # With halves alone, an answer that counts on two ranks to a node would pass at 3 and 4.
    lopsided = [int(0 < rank == trial.ranks[-1]) for rank in trial.ranks]
    content = trial.randn(64).numpy().tobytes()
    for node_of, stocked in [(lopsided, []), *((halves, [node]) for node in sorted(set(halves)))]:
        with temporary_disks(content, node_of, stocked) as disks:
            mistake = "some ranks wait in a collective that others skip."
            advice = "Can the ranks differ on the condition that leads to that line?"
            skips = Crash(hangs, mistake, advice, show="all", given=str(disks))
            calls, found = zip(*trial.run(_fetch, disks, crashes=[skips]).results, strict=True)
            expect_no_spare_download(disks, calls)
            for rank, node in enumerate(node_of):
                if not found[rank] == disks.read(node) == content:
                    raise _missing_file(disks, rank, calls)


def _missing_file(disks: Disks, rank: int, calls_by_rank: Sequence[int]) -> Wrong:
    node, callers = disks.node_of[rank], [r for r, count in enumerate(calls_by_rank) if count]
    if disks.read(node) == disks.content:
        seen = f"When it returned on rank {rank}, the download was still under way."
        advice = "A download takes as long as it takes, and the file exists from its first byte."
        return Wrong("a rank goes on before its node's file is complete.", str(disks), seen, advice)
    if node in disks.stocked:
        seen = f"Afterwards, node {node}'s was missing or held something else."
        return Wrong("it spoils a file that was already there.", str(disks), seen)
    if not callers:
        advice = "Is your condition ever true? The values of os.environ are strings."
        return Wrong("nobody downloads the file.", str(disks), f"No rank called download. {advice}")
    if not set(callers) & set(disks.ranks(node)):
        seen = f"Only {name_ranks(callers)} called download, and node {node} has its own disk."
        return Wrong("a node is left without the file.", str(disks), seen)
    seen = f"Node {node} called download, but its file is missing or holds something else."
    return Wrong("the download doesn't end up at `path`.", seen)
