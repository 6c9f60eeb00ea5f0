"""The ranks' output as plain text."""

from collections.abc import Sequence


def labelled(output: Sequence[Sequence[str]]) -> list[str]:
    """Every rank's lines behind its label, rank 0 first."""
    width = len(str(len(output) - 1))
    return [
        f"[rank {rank:>{width}}] {line}".rstrip()
        for rank, lines in enumerate(output)
        for line in lines
    ]
