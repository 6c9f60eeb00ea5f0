"""A disk for each pretended node, and a slow download that notes who called it."""

import contextlib
import os
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddpgrade.kit import Wrong
from ddpgrade.kit.words import listed, name_ranks

_CONNECT_SECONDS, _DOWNLOAD_SECONDS = 0.1, 0.15


@dataclass(frozen=True)
class Disks:
    """`node_of` is by rank. The nodes in `stocked` have the file from an earlier job."""

    folder: Path
    content: bytes
    node_of: Sequence[int]
    stocked: Collection[int]

    def path(self, node: int) -> Path:
        return self.folder / f"node-{node}" / "data.pt"

    def ranks(self, node: int) -> list[int]:
        return [rank for rank, own in enumerate(self.node_of) if own == node]

    def __str__(self) -> str:
        nodes = sorted(set(self.node_of))
        layout = "; ".join(f"node {node} had {name_ranks(self.ranks(node))}" for node in nodes)
        stocked = listed(f"node {node}" for node in self.stocked) if self.stocked else "no node"
        return f"{layout.capitalize()}. At the start, {stocked} had the file."


@contextlib.contextmanager
def disks(content: bytes, node_of: Sequence[int], stocked: Collection[int]) -> Iterator[Disks]:
    with tempfile.TemporaryDirectory(prefix="ddplab-", ignore_cleanup_errors=True) as folder:
        made = Disks(Path(folder).absolute(), content, node_of, stocked)
        for node in set(node_of):
            made.path(node).parent.mkdir()
            if node in stocked:
                made.path(node).write_bytes(content)
        yield made


class Download:
    """Made in a rank. The file exists, half written, long before it is complete."""

    def __init__(self, content: bytes) -> None:
        self.calls = 0
        self._content = content
        self._sleep = sleep = time.sleep
        # So that an answer can't sit the download out with a sleep of its own. Polling works.
        time.sleep = lambda seconds: sleep(min(float(seconds), 0.01))

    def __call__(self, path: str | os.PathLike[str]) -> None:
        self.calls += 1
        half = len(self._content) // 2
        # Else the first rank to look would make the file at once, and the rest would not download.
        self._sleep(_CONNECT_SECONDS)
        with open(path, "wb", buffering=0) as file:
            file.write(self._content[:half])
            self._sleep(_DOWNLOAD_SECONDS)
            file.write(self._content[half:])


def judge_downloads(cluster: Disks, calls: Sequence[int]) -> None:
    """`calls` is by rank."""
    for node in sorted(set(cluster.node_of)):
        callers = [rank for rank in cluster.ranks(node) if calls[rank]]
        count = sum(calls[rank] for rank in callers)
        if count and node in cluster.stocked:
            raise Wrong(
                "it downloads a file that is already there.",
                str(cluster),
                f"Yet {name_ranks(callers)} called download.",
            )
        if count > 1:
            raise Wrong(
                "a node downloads more than once.",
                str(cluster),
                f"On node {node}, download was called {count} times, by {name_ranks(callers)}.",
            )
